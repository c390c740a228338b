"""The best items to follow each session, in their original ids."""

from collections.abc import Sequence

import pyarrow as pa
import torch
from torch import Tensor

from headrace.kernels.gather import offsets_from_lengths
from headrace.loader import Batch
from headrace.models import NextItem
from headrace.models.catalogue import Catalogue
from headrace.schema import ColumnSchema, Schema
from headrace.table import Coded, Column, Lists, Numbers
from headrace.table.arrow import flat_from_arrow
from headrace.tasks.next_item import evaluation_rows
from headrace.workflow import Workflow


class TopItems:
    """A Scorer for a NextItem. A list is shorter than `top_k` only if too few items are left to give."""

    def __init__(self, workflow: Workflow, model: NextItem, *, top_k: int, exclude_seen: bool | None) -> None:
        self._model, self._k, self._exclude_seen = model, top_k, exclude_seen
        self._catalogue = Catalogue(workflow, model.item)
        self.schema = Schema(
            [
                ColumnSchema("items", pa.list_(self._catalogue.dtype)),
                ColumnSchema("scores", pa.list_(pa.float32())),
            ]
        )

    def batch_rows(self, device: torch.device, memory_limit: int | None) -> int:
        return evaluation_rows(self._model, device, memory_limit)

    def score(self, batch: Batch) -> tuple[Tensor, ...]:
        return self._model.top_k(batch, self._k, exclude_seen=self._exclude_seen)

    def columns(self, scores: Sequence[Tensor]) -> dict[str, Column]:
        ids, values = scores
        is_item = ids >= self._catalogue.first_id
        offsets = offsets_from_lengths(is_item.sum(1))
        # The same items are recommended again and again, so each is decoded once.
        distinct, codes = ids[is_item].unique(return_inverse=True)
        items = Coded(codes.int(), flat_from_arrow(self._catalogue.items_of(distinct), ids.device))
        return {
            "items": Lists(offsets, items),
            "scores": Lists(offsets, Numbers(pa.float32(), values[is_item])),
        }
