"""Two operators of a script's own, one of them with statistics: python custom_op.py FOLDER

Without `headrace.compat.` in its imports, this is a script for NVTabular 23.08.
"""

import os
import sys

import numpy as np
import pandas as pd

import headrace.compat.nvtabular as nvt
from headrace.compat.merlin.dag import ColumnSelector
from headrace.compat.merlin.schema import Tags
from headrace.compat.nvtabular.ops import Operator, StatOperator


class Discount(Operator):
    """How far each column lies below the price in another, as a share of that."""

    def __init__(self, full_price):
        super().__init__()
        self.full_price = full_price

    def transform(self, col_selector, df):
        for name in col_selector.names:
            df[f"{name}_discount"] = 1 - df[name] / df[self.full_price]
        return df

    def compute_selector(self, input_schema, selector, parents_selector, dependencies_selector):
        return parents_selector

    def column_mapping(self, col_selector):
        return {f"{name}_discount": [name] for name in col_selector.names}

    @property
    def dependencies(self):
        return [self.full_price]

    @property
    def output_tags(self):
        return [Tags.CONTINUOUS]


class ShareOfLargest(StatOperator):
    """Each value over the largest one of the training data."""

    def fit(self, col_selector, ddf):
        return ddf[col_selector.names].max()

    def fit_finalize(self, dask_stats):
        self.largest = {name: float(value) for name, value in dask_stats.items()}

    def clear(self):
        self.largest = {}

    def transform(self, col_selector, df):
        return pd.DataFrame({name: df[name] / self.largest[name] for name in col_selector.names})

    @property
    def output_dtype(self):
        return np.float64


os.chdir(sys.argv[1])

random = np.random.RandomState(3)
orders = pd.DataFrame({"listed": random.randint(20, 90, 100) * 1.0, "quantity": random.randint(1, 9, 100)})
orders["paid"] = orders["listed"] - random.randint(0, 15, 100)
orders["size"] = random.choice(["S", "M", "L"], 100)
orders["note"] = "not a feature"

dataset = nvt.Dataset(orders)
dataset.schema = dataset.schema.without(["note"])

discounts = ColumnSelector(["paid"]) >> Discount("listed") >> nvt.ops.Clip(max_value=0.5)
quantities = ["quantity"] >> ShareOfLargest()
widths = ["size"] >> nvt.ops.LambdaOp(lambda sizes: sizes.map({"S": 44, "M": 50, "L": 56}))
workflow = nvt.Workflow(discounts + quantities + widths).fit(dataset)
workflow.transform(dataset).to_parquet("features")
workflow.save("workflow")

print("continuous:", workflow.output_schema.select_by_tag(Tags.CONTINUOUS).column_names)
print("one order:", workflow.transform(orders.head(1)).round(4).to_dict("records"))
