"""The vectors of all categorical columns in one table, so that a batch takes one lookup."""

from itertools import accumulate

import torch
from torch import Tensor, nn

from headrace.loader import Batch, Ragged
from headrace.schema import Schema

_PADDING_ID = 0


class FusedEmbedding(nn.Module):
    """Maps a Batch to [rows, columns, width]: flat columns first, then the mean of each list.

    Each column owns a run of the table's rows. Gradients are dense, which every optimiser accepts,
    until `table.sparse` is set; the Trainer sets it while it fits.
    """

    first_rows: Tensor

    def __init__(self, columns: Schema, width: int, *, initial_std: float) -> None:
        super().__init__()
        self.flat = [column.name for column in columns if not column.is_list]
        self.lists = [column.name for column in columns if column.is_list]
        sizes = [columns[name].cardinality or 0 for name in self.flat + self.lists]
        weight = torch.empty(sum(sizes), width).normal_(std=initial_std)
        self.table = nn.Embedding.from_pretrained(weight, freeze=False)
        self.register_buffer("first_rows", torch.tensor([0, *accumulate(sizes[:-1])]), persistent=False)

    def forward(self, batch: Batch) -> Tensor:
        flat_count, width = len(self.flat), self.table.embedding_dim
        lists = [_as_ragged(batch[name]) for name in self.lists]
        rows = [ids.values.long() + self.first_rows[flat_count + index] for index, ids in enumerate(lists)]
        if self.flat:
            rows.insert(0, (batch.stack(self.flat).long() + self.first_rows[:flat_count]).flatten())
        # One lookup gives one sparse gradient. Adding several together can make the host wait for a GPU.
        found: Tensor = self.table(torch.cat(rows))
        if not lists:
            return found.view(batch.num_rows, flat_count, width)

        vectors = list(found.split([len(part) for part in rows]))
        columns = [vectors.pop(0).view(batch.num_rows, flat_count, width)] if self.flat else []
        for ids, elements in zip(lists, vectors, strict=True):
            columns.append(_mean_of_lists(elements, ids.values != _PADDING_ID, ids.offsets).unsqueeze(1))
        return torch.cat(columns, dim=1)


def _as_ragged(lists: Tensor | Ragged) -> Ragged:
    """Padded lists, and those of a fixed length, come as a tensor of [rows, length]."""
    if isinstance(lists, Ragged):
        return lists
    rows, length = lists.shape
    return Ragged(lists.flatten(), torch.arange(rows + 1, device=lists.device) * length)


def _mean_of_lists(elements: Tensor, counted: Tensor, offsets: Tensor) -> Tensor:
    """The mean of each row's counted elements, or zeros if it has none."""
    rows = len(offsets) - 1
    # With output_size, the host need not ask the device how many elements there are.
    owners = torch.repeat_interleave(offsets.diff(), output_size=len(elements))
    weights = counted.to(elements.dtype).unsqueeze(1)
    sums = elements.new_zeros(rows, elements.shape[1]).index_add(0, owners, elements * weights)
    counts = weights.new_zeros(rows, 1).index_add(0, owners, weights)
    return sums / counts.clamp(min=1)
