"""Page views grouped into sessions, with a folder of splits for each day: python sessions_by_day.py FOLDER

Without `headrace.compat.` in its imports, this is a script for NVTabular 23.08 and Transformers4Rec.
"""

import os
import sys

import numpy as np
import pandas as pd

import headrace.compat.nvtabular as nvt
from headrace.compat.merlin.dag import ColumnSelector
from headrace.compat.merlin.schema import Tags
from headrace.compat.transformers4rec.utils.data_utils import save_time_based_splits

LONGEST, SHORTEST = 4, 2
os.chdir(sys.argv[1])

random = np.random.RandomState(2)
views = pd.DataFrame({"session": random.randint(0, 60, 200), "item": random.geometric(0.2, 200)})
views["seconds"] = 1_700_000_000 + views["session"] * 4000 + random.permutation(200)
views["price"] = (5 + views["item"] * 1.5).astype("float32")

items = ["item"] >> nvt.ops.Categorify() >> nvt.ops.TagAsItemID()
prices = ["price"] >> nvt.ops.LogOp() >> nvt.ops.Normalize(out_dtype=np.float32)
moments = ColumnSelector(["seconds"]) >> nvt.ops.LambdaOp(lambda seconds: pd.to_datetime(seconds, unit="s"))
hours = moments >> (lambda moment: np.sin(moment.dt.hour * np.pi / 12)) >> nvt.ops.Rename(name="hour")

sessions = items + prices + hours + ["session", "seconds"] >> nvt.ops.Groupby(
    groupby_cols=["session"],
    sort_cols=["seconds"],
    aggs={"item": ["list", "count"], "price": ["list"], "hour": ["list"], "seconds": ["first"]},
    name_sep="-",
)
lists = sessions["item-list", "price-list", "hour-list"] >> nvt.ops.ListSlice(-LONGEST)
# This function looks at other rows, so it is given all the sessions at once, and warns of that.
days = (
    sessions["seconds-first"]
    >> nvt.ops.LambdaOp(lambda seconds: (seconds - seconds.min()) // 86_400 + 1)
    >> nvt.ops.Rename(f=lambda name: "day")
)
chosen = sessions["session", "item-count"] + lists + days
long_enough = chosen >> nvt.ops.Filter(f=lambda frame: frame["item-count"] >= SHORTEST)

workflow = nvt.Workflow(long_enough)
workflow.fit_transform(nvt.Dataset(views).shuffle_by_keys(["session"])).to_parquet("sessions")
workflow.save("workflow")

written = pd.read_parquet("sessions/part_0.parquet")
save_time_based_splits(nvt.Dataset(written), "days", partition_col="day", timestamp_col="session", cpu=True)

(item,) = workflow.output_schema.select_by_tag(Tags.LIST).select_by_tag(Tags.ITEM_ID)
print("items:", item.name, item.properties["embedding_sizes"], item.value_count.max)
print("training sessions:", [len(pd.read_parquet(f"days/{day}/train.parquet")) for day in (1, 2, 3)])
