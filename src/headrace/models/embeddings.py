"""The vectors of all categorical columns in one table, so that a batch takes one lookup."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor, nn

from headrace.distributed.row_shards import RowShard
from headrace.errors import HeadraceError
from headrace.kernels.adagrad import MAX_ROWS, RowGradients
from headrace.kernels.pooling import Bags, look_up_rows, pool_rows
from headrace.loader import Batch, Ragged
from headrace.models.embedding_table import grow_shard, new_rows, replace_rows
from headrace.models.layers import can_bypass, working_dtype
from headrace.schema import Schema

Pooling = Literal["mean", "sum"]

PADDING_ID = 0
_INITIAL_STD = 0.03


@dataclass(frozen=True)
class TableShape:
    """Each column owns a run of the table's rows: the flat columns first, and then the lists.

    A row is an id's vector of `width` numbers. If `has_weights`, its weight in a regression follows.
    """

    flat: tuple[str, ...]
    lists: tuple[str, ...]
    sizes: tuple[int, ...]
    width: int
    has_weights: bool

    @classmethod
    def of(cls, columns: Schema, width: int, *, has_weights: bool) -> "TableShape":
        flat = tuple(column.name for column in columns if not column.is_list)
        lists = tuple(column.name for column in columns if column.is_list)
        sizes = tuple(columns[name].cardinality or 0 for name in flat + lists)
        return cls(flat, lists, sizes, width, has_weights)

    @property
    def row_length(self) -> int:
        return self.width + self.has_weights

    @property
    def runs(self) -> dict[str, range]:
        stops = accumulate(self.sizes)
        names = self.flat + self.lists
        return {
            name: range(stop - size, stop) for name, size, stop in zip(names, self.sizes, stops, strict=True)
        }

    def check_grows_to(self, grown: "TableShape") -> None:
        for name, size, new_size in zip(self.runs, self.sizes, grown.sizes, strict=True):
            if new_size < size:
                raise HeadraceError(
                    f"{name!r} has {new_size} ids, but the model has {size}. A model can only grow: "
                    "extend the workflow that it was built from with partial_fit."
                )


class FusedEmbedding(nn.Module):
    """Maps a Batch to [rows, columns, row length]: flat columns first, then each list, pooled.

    Gradients are dense, which every optimiser accepts, until `table.sparse` is set; the Trainer sets it
    while it fits. `table` is called once for each batch, with the rows of all columns in one int64 tensor.

    On a GPU one kernel looks up and pools lists in place of that call, unless the table has hooks or needs
    its `grad`. It does not while there is a list of `row_gradients`, to which each backward pass adds.
    If `follows_autocast` is set, that kernel rounds its result to bfloat16 under autocast.
    A sharded table has no such kernel, and `table` is called with the rows that all ranks ask of this one.
    """

    first_rows: Tensor
    row_gradients: list[RowGradients] | None = None
    follows_autocast = False
    shard: RowShard | None = None

    def __init__(self, shape: TableShape, pooling: Pooling) -> None:
        super().__init__()
        self.shape, self.pooling = shape, pooling
        weight = new_rows(self, sum(shape.sizes), shape.row_length)
        self.table: nn.Embedding = nn.Embedding.from_pretrained(weight, freeze=False)
        self.register_buffer("first_rows", _first_rows(shape), persistent=False)

    @property
    def holder(self) -> nn.Module:
        return self.table

    @property
    def is_collective(self) -> bool:
        return self.shard is not None

    def initialise(self, rows: Tensor, first: int) -> Tensor:
        rows.normal_(std=_INITIAL_STD)
        rows[:, self.shape.width :] = 0
        return rows

    def forward(self, batch: Batch) -> Tensor:
        flat, flat_count = self.shape.flat, len(self.shape.flat)
        lists = [as_ragged(batch[name]) for name in self.shape.lists]
        if lists and self.first_rows.is_cuda and (pooled := self._pooled_by_kernel(batch, lists)) is not None:
            return pooled
        rows = [ids.values.long() + self.first_rows[flat_count + index] for index, ids in enumerate(lists)]
        if flat:
            rows.insert(0, (batch.stack(flat).long() + self.first_rows[:flat_count]).flatten())
        # One lookup gives one sparse gradient. Adding several together can make the host wait for a GPU.
        found = self._look_up(torch.cat(rows) if len(rows) > 1 else rows[0])
        flat_shape = (batch.num_rows, flat_count, self.shape.row_length)
        if not lists:
            return found.view(flat_shape)
        singles, elements = found.split(
            [batch.num_rows * flat_count, found.shape[0] - batch.num_rows * flat_count]
        )
        return torch.cat([singles.view(flat_shape), _pooled(elements, lists, self.pooling)], dim=1)

    def rows_of(self, column: int, ids: Tensor) -> Tensor:
        """A further lookup, of int64 ids in the run of one column."""
        rows = ids + self.first_rows[column]
        # Adding a second sparse gradient to a small table's waits for the device, which a CUDA graph cannot.
        if self.row_gradients is not None and self._can_bypass_table():
            return look_up_rows(self.table.weight, rows, self.row_gradients.append)
        return self._look_up(rows)

    def _look_up(self, rows: Tensor) -> Tensor:
        found: Tensor = self.table(rows) if self.shard is None else self.shard.look_up(self.table, rows)
        return found

    def _can_bypass_table(self) -> bool:
        return self.shard is None and can_bypass(self.table, nn.Embedding)

    def _pooled_by_kernel(self, batch: Batch, lists: list[Ragged]) -> Tensor | None:
        if not self._can_bypass_table():
            return None
        weight, gradients = self.table.weight, self.row_gradients
        learns = weight.requires_grad and torch.is_grad_enabled()
        if weight.dtype != torch.float32 or len(weight) > MAX_ROWS or (learns and gradients is None):
            return None
        values, offsets = [ids.values for ids in lists], [ids.offsets for ids in lists]
        rounds = self.follows_autocast and working_dtype(weight) == torch.bfloat16
        return pool_rows(
            weight,
            Bags(batch.stack(self.shape.flat), values, offsets, self.first_rows),
            mean=self.pooling == "mean",
            dtype=torch.bfloat16 if rounds else torch.float32,
            report=gradients.append if learns and gradients is not None else None,
        )

    @torch.no_grad()
    def grow(self, shape: TableShape) -> None:
        """Make room for each column's new ids, which start as all ids did. The old ones keep their rows."""
        old, old_runs = self.table.weight, self.shape.runs
        self.shape.check_grows_to(shape)
        if shape == self.shape:
            return
        moves = [(old_runs[name], run.start) for name, run in shape.runs.items()]
        if self.shard is not None:
            grow_shard(self, sum(shape.sizes), moves)
        else:
            weight = old.new_empty(sum(shape.sizes), shape.row_length)
            if not weight.is_meta:
                self.initialise(weight, 0)
            for run, start in moves:
                weight[start : start + len(run)] = old[run.start : run.stop]
            replace_rows(self, weight)
        self.shape, self.first_rows = shape, _first_rows(shape).to(self.first_rows.device)


def as_ragged(lists: Tensor | Ragged) -> Ragged:
    """Padded lists, and those of a fixed length, come as a tensor of [rows, length]."""
    if isinstance(lists, Ragged):
        return lists
    rows, length = lists.shape
    return Ragged(lists.flatten(), torch.arange(rows + 1, device=lists.device) * length)


def _first_rows(shape: TableShape) -> Tensor:
    return torch.tensor([run.start for run in shape.runs.values()])


def _pooled(elements: Tensor, lists: list[Ragged], pooling: Pooling) -> Tensor:
    """[rows, lists, row length] from the vectors of all the lists' values. An empty list gives zeros."""
    rows, device = lists[0].offsets.shape[0] - 1, elements.device
    # Each value's row. Values beyond the last offset fall into one more row, which is dropped.
    owners = [
        torch.searchsorted(ids.offsets[1:], torch.arange(ids.values.shape[0], device=device), right=True)
        + index * (rows + 1)
        for index, ids in enumerate(lists)
    ]
    bags, bag_count = torch.cat(owners), len(lists) * (rows + 1)
    counted = (torch.cat([ids.values for ids in lists]) != PADDING_ID).to(elements.dtype).unsqueeze(1)
    sums = elements.new_zeros(bag_count, elements.shape[1]).index_add_(0, bags, elements * counted)
    if pooling == "mean":
        sums = sums / counted.new_zeros(bag_count, 1).index_add_(0, bags, counted).clamp_(min=1)
    return sums.view(len(lists), rows + 1, elements.shape[1])[:, :rows].transpose(0, 1)
