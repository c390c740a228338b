"""Rolling, written once for each engine: `features(logs, out)` reads events and writes Parquet.

Each event gets the count, sum and mean of its user's earlier amounts in three windows, and the user's
last ten items. Headrace keeps the order of the rows and fits its state. The peers need do neither.
"""

WINDOWS = {"1h": 3_600_000, "1d": 86_400_000, "7d": 7 * 86_400_000}
"""In milliseconds."""
AGGS = ["count", "sum", "mean"]
HISTORY = 10
