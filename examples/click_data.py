"""Write made-up click logs for the other examples: python examples/click_data.py clicks/"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

# The files are uneven on purpose.
FILE_ROWS = {"train": [1000, 5000, 300, 2500, 700], "valid": [1501]}


def write_clicks(folder: Path) -> None:
    random = np.random.default_rng(0)
    appeal = random.normal(0, 2, 50)
    for part, file_rows in FILE_ROWS.items():
        (folder / part).mkdir(parents=True)
        for number, rows in enumerate(file_rows):
            items, prices = random.integers(0, len(appeal), rows), random.lognormal(size=rows)
            clicks = random.logistic(size=rows) < appeal[items] - np.log(prices)
            table = pa.table({"item": [f"item-{item}" for item in items], "price": prices, "click": clicks})
            pq.write_table(table, folder / part / f"part-{number}.parquet")


if __name__ == "__main__":
    write_clicks(Path(sys.argv[1]))
