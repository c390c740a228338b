"""Functions and ops that a saved workflow can import, and the documented hash in plain Python."""

import struct
from dataclasses import dataclass

import pandas as pd
import torch

from headrace import ops


def plus_one(column):
    return column + 1


def hour_of(column):
    return pd.to_datetime(column).dt.hour


def year_of(column):
    return column.dt.year


def lengths(column):
    return column.map(len, na_action="ignore")


def share_of_total(column, frame):
    return column / frame["total"]


def later_rows(frame):
    return frame[frame["time"] > 2]


def is_late(frame):
    return frame["time"] > 2


@dataclass(frozen=True)
class Power(ops.TensorOp):
    exponent: int

    dtype = "int64"

    def transform(self, values):
        return values.pow_(self.exponent)


class Centre(ops.FittedTensorOp):
    def measure(self, values):
        return {"sum": values.double().sum(), "count": len(values)}

    def combine(self, parts):
        return {name: part.sum() for name, part in parts.items()}

    def transform(self, values, statistics):
        return values - statistics["sum"] / statistics["count"]


class ShareOfParity(ops.FittedTensorOp):
    def measure(self, values):
        return {"counts": torch.bincount(values % 2, minlength=2)}

    def combine(self, parts):
        return {"counts": parts["counts"].sum(0)}

    def transform(self, values, statistics):
        return statistics["counts"][values % 2] / statistics["counts"].sum()


def sum_and_sign(frame):
    return {"sum": frame["x"] + frame["time"], "x": frame["x"] > 2}


def rank_within_key(frame):
    return frame.sort_values("time", kind="stable").groupby("key", dropna=False).cumcount().to_frame("rank")


def named_size(sizes):
    return sizes.map({7: "small", 9: "large"})


def day_of(texts):
    return texts.str.strip().astype("datetime64[s]") if len(texts) else texts


def mix(bits):
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


def word(value):
    if value is None:
        return 2**63
    if isinstance(value, float):
        return int.from_bytes(struct.pack("<d", value), "little")
    if isinstance(value, int):
        return value % 2**64
    data = value.encode()
    bits, whole = mix(len(data)), len(data) // 8 * 8
    for at in range(0, whole, 8):
        bits = mix(bits ^ int.from_bytes(data[at : at + 8], "little"))
    return bits ^ int.from_bytes(data[whole:], "little")


def bucket(value, count):
    return (mix(word(value)) >> 1) % count


def crossed(first, second, count):
    return bucket(bucket(first, 2**63 - 1) ^ word(second), count)
