"""Sessions, written once for each engine: `sessions(logs, out)` fits, groups and writes Parquet.

Items and categories become ids as in Preprocess. Each session becomes one row, with its number of events
and lists of the items, categories and times of its last 20, in order of time. Rows may be in any order.
"""

KEPT_EVENTS = 20
ENCODED = ["item", "category"]
LISTED = [*ENCODED, "time"]
