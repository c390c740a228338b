"""Preprocess, written once for each engine: `preprocess(logs, out)` fits, transforms and writes Parquet.

Counts become float32: nulls filled with 0, clipped at 0, ln(x + 1), then (x - mean) / std with ddof=1.
Keys become int32 ids: 0 pads, 1 is null, 2 is unseen, and the vocabulary runs from 3 by falling count,
ties by ascending value. Headrace runs with its defaults; each peer with the fastest settings found.
"""

NULL_ID, UNSEEN_ID, FIRST_ID = 1, 2, 3
