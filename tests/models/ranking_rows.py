"""Four rows with every kind of feature."""

import pyarrow as pa
import torch

import headrace as hr
from headrace.loader.batching import Batcher
from headrace.table import Table

ROWS = pa.table(
    {
        "tags": pa.array([[3, 4], [], [4, 0, 0], None], pa.list_(pa.int32())),
        "user": pa.array([3, 1, 2, 5], pa.int32()),
        "price": pa.array([0.3, None, -40.0, 1.9], pa.float32()),
        "seen": pa.array([[1], [2, 2, 1], [], [2]], pa.list_(pa.int64())),
        "item": pa.array([3, 3, 0, 1], pa.int64()),
        "age": pa.array([0, 1, -1, 2], pa.int16()),
    }
)
IDS = {"user": 6, "item": 4, "tags": 5, "seen": 3}
SCHEMA = hr.Schema(
    hr.ColumnSchema(
        field.name, field.type, {"categorical" if field.name in IDS else "continuous"}, IDS.get(field.name)
    )
    for field in ROWS.schema
)


def batch_on(device, rows=ROWS):
    return Batcher(SCHEMA).batch(Table.from_arrow(rows, device))


def scrambled(model):
    """No weight is left at zero, where it would hide its part of the model."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return model
