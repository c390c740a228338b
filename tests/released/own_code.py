"""A user's own code. Saved samples name this module and its members, so none may be moved or renamed."""

from dataclasses import dataclass

import torch

from headrace import ops


@dataclass(frozen=True)
class ShareOfPeak(ops.FittedTensorOp):
    scale: float = 1.0

    def measure(self, values):
        return {"peak": values.max(), "signs": torch.stack([(values < 0).sum(), (values >= 0).sum()])}

    def combine(self, parts):
        return {"peak": parts["peak"].max(), "signs": parts["signs"].sum(0)}

    def transform(self, values, statistics):
        return self.scale * values / statistics["peak"] + statistics["signs"][0] / statistics["signs"].sum()


@dataclass(frozen=True)
class Remainder(ops.TensorOp):
    divisor: int

    dtype = "int16"

    def transform(self, values):
        return values % self.divisor


class Clicks(torch.nn.Module):
    def __init__(self, schema):
        super().__init__()
        self.items = torch.nn.Embedding(schema["item"].cardinality, 3)
        self.top = torch.nn.Linear(4, 1)

    def forward(self, batch):
        inputs = torch.cat([self.items(batch["item"].long()), batch["price"].float()[:, None]], dim=1)
        return self.top(inputs).squeeze(1)
