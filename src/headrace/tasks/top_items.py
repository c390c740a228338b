"""The scorers that every family which recommends items shares: the best items, and the query vectors."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from headrace.errors import whole_number
from headrace.kernels.gather import offsets_from_lengths
from headrace.loader import Batch
from headrace.models.item_ids import ItemIds
from headrace.models.scoring import unwrapped
from headrace.schema import ColumnSchema, Schema
from headrace.table import Coded, Column, Lists, Numbers
from headrace.table.arrow import flat_from_arrow
from headrace.tasks.family import ItemModel, ScoreOptions, Scorer
from headrace.workflow import Workflow

DEFAULT_TOP_K = 10
VECTOR = "vector"
_BATCH_ROWS = {"cpu": 512, "cuda": 8192}


def top_items_options(model: Any, top_k: int | None, exclude_seen: bool | None) -> ScoreOptions:
    """A Family's `score_options`."""
    return ScoreOptions(
        DEFAULT_TOP_K if top_k is None else whole_number("top_k", top_k, minimum=1),
        bool(unwrapped(model).exclude_seen if exclude_seen is None else exclude_seen),
    )


class TopItems:
    """A Scorer that gives each row its best `items`, in their original ids, and their `scores`.

    A list is shorter than `top_k` only if too few items are left to give.
    """

    def __init__(self, workflow: Workflow, model: Any, features: Schema, options: ScoreOptions) -> None:
        self._model: ItemModel = unwrapped(model)  # type: ignore[assignment]
        self._k = options.top_k
        self._arguments: dict[str, Any] = {"exclude_seen": options.exclude_seen}
        self._ids = ItemIds(workflow, self._model.item)
        self.schema = item_lists_schema(self._ids)

    def among(self, allowed: Tensor) -> Self:
        """A twin that gives only the ids in a mask on the model's device. It costs next to nothing."""
        twin = copy.copy(self)
        twin._arguments = self._arguments | {"allowed": allowed}
        return twin

    def batch_rows(self, device: torch.device, memory_limit: int | None) -> int:
        """The search bounds its own memory, so this only keeps the work in the cache, or the launches few."""
        return _BATCH_ROWS[device.type]

    def score(self, batch: Batch) -> tuple[Tensor, ...]:
        return self._model.top_k(batch, self._k, **self._arguments)

    def columns(self, scores: Sequence[Tensor]) -> dict[str, Column]:
        return item_lists(self._ids, *scores)

    def arrays(self, scores: Sequence[Tensor]) -> dict[str, pa.Array]:
        """`columns` for a few rows on the CPU, straight in Arrow."""
        ids, values = scores[0].numpy(), scores[1].numpy()
        places = ids.astype(np.int64, copy=False) - self._ids.first_id
        # Only the end of a list can be missing.
        if ids.shape[1] and min(places[:, -1].tolist()) >= 0:
            offsets = np.arange(0, ids.size + 1, ids.shape[1], dtype=np.int32)
        else:
            is_item = places >= 0
            offsets = np.concatenate([[0], is_item.sum(1).cumsum()]).astype(np.int32)
            places, values = places[is_item], values[is_item]
        items, values = self._ids.items_at(places.reshape(-1)), np.ascontiguousarray(values, np.float32)
        floats = pa.Array.from_buffers(pa.float32(), len(items), [None, pa.py_buffer(values)])
        buffers = [None, pa.py_buffer(offsets)]
        return {
            column.name: pa.Array.from_buffers(column.dtype, len(ids), buffers, children=[elements])
            for column, elements in zip(self.schema, (items, floats), strict=True)
        }


def item_lists_schema(items: ItemIds) -> Schema:
    return Schema(
        [ColumnSchema("items", pa.list_(items.dtype)), ColumnSchema("scores", pa.list_(pa.float32()))]
    )


def item_lists(items: ItemIds, ids: Tensor, scores: Tensor) -> dict[str, Column]:
    """The columns of `item_lists_schema`, from the result of a top-k search."""
    is_item = ids >= items.first_id
    offsets = offsets_from_lengths(is_item.sum(1))
    # The same items are recommended again and again, so each is decoded once.
    distinct, codes = ids[is_item].unique(return_inverse=True)
    return {
        "items": Lists(offsets, Coded(codes.int(), flat_from_arrow(items.items_of(distinct), ids.device))),
        "scores": Lists(offsets, Numbers(pa.float32(), scores[is_item])),
    }


class QueryVectors:
    """A Scorer that gives each row the `vector` with which the model searches the items."""

    schema = Schema([ColumnSchema(VECTOR, pa.list_(pa.float32()))])

    def __init__(self, model: Any, top_items: Scorer) -> None:
        self._model, self._top_items = model, top_items

    def batch_rows(self, device: torch.device, memory_limit: int | None) -> int:
        return self._top_items.batch_rows(device, memory_limit)

    def score(self, batch: Batch) -> tuple[Tensor, ...]:
        return (self._model.query_vectors(batch),)

    def columns(self, scores: Sequence[Tensor]) -> dict[str, Column]:
        return {VECTOR: vector_lists(scores[0])}


def vector_lists(vectors: Tensor) -> Column:
    offsets = torch.arange(len(vectors) + 1, device=vectors.device) * vectors.shape[1]
    return Lists(offsets, Numbers(pa.float32(), vectors.detach().float().reshape(-1)))
