"""The features and the model that the training examples share."""

from pathlib import Path

import torch
from torch import nn

import headrace as hr
from headrace import ops


def load_features(folder: Path) -> tuple[hr.Dataset, hr.Dataset]:
    """Training and validation data. The features are computed as they are loaded, with no files between."""
    train, valid = hr.Dataset(folder / "train"), hr.Dataset(folder / "valid")
    item = ["item"] >> ops.Categorify()
    price = ["price"] >> ops.LogOp() >> ops.Normalize()
    click = ["click"] >> ops.AddTags(["target"])
    workflow = hr.Workflow(item + price + click).fit(train)
    return workflow.transform(train), workflow.transform(valid)


class ClickModel(nn.Module):
    def __init__(self, schema: hr.Schema) -> None:
        super().__init__()
        self.items = nn.Embedding(schema["item"].cardinality, 8)
        self.output = nn.Linear(8 + 1, 1)

    def forward(self, batch: hr.Batch) -> torch.Tensor:
        """The loss summed over the rows. Unlike a mean, it is also right for a short or empty batch."""
        logits = self.output(torch.cat([self.items(batch["item"]), batch.stack(["price"])], 1)).squeeze(1)
        return nn.functional.binary_cross_entropy_with_logits(logits, batch["click"].float(), reduction="sum")
