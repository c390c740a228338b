"""Co-occurrences: the dot products between the columns of a sparse matrix, such as one of users by items.

Sums are made in float64, so the order of the rows all but never changes a float32 result. The work is the
sum of the rows' squared lengths. A GPU lists those pairs with PyTorch, a bounded number at a time.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.kernels.cpu import cooccurrence as cpu
from headrace.kernels.gather import offsets_from_lengths
from headrace.runtime.threads import core_count, on_all_cores

BYTES_PER_PAIR = 128
"""What a GPU holds for each of the `max_pairs` that it lists at a time."""


class SparseRows(NamedTuple):
    """A matrix in compressed sparse rows: int64 offsets, int32 column ids and positive float32 values."""

    offsets: Tensor
    ids: Tensor
    values: Tensor

    @property
    def num_rows(self) -> int:
        return len(self.offsets) - 1

    def entry_rows(self) -> Tensor:
        return torch.repeat_interleave(self.offsets.diff(), output_size=len(self.ids))

    def slice(self, start: int, stop: int) -> "SparseRows":
        offsets = self.offsets[start : stop + 1]
        first, last = int(offsets[0]), int(offsets[-1])
        return SparseRows(offsets - first, self.ids[first:last], self.values[first:last])

    def transposed(self, columns: int) -> "SparseRows":
        order = self.ids.argsort(stable=True)
        offsets = offsets_from_lengths(self.ids.bincount(minlength=columns))
        return SparseRows(offsets, self.entry_rows().int()[order], self.values[order])


def add_products(out: Tensor, matrix: SparseRows, *, max_pairs: int) -> None:
    """Add the matrix's transpose times itself to the square, float64 `out`."""
    columns = matrix.transposed(len(out))
    if out.is_cuda:
        add_listed_products(out, matrix, columns, max_pairs)
        return
    arrays, cores = (out.numpy(), _arrays(matrix), _arrays(columns)), core_count()
    on_all_cores(lambda first: cpu.add_products(*arrays, first, cores), range(cores))


def nearest_columns(
    matrix: SparseRows, norms: Tensor, k: int, shrinkage: float, *, max_pairs: int
) -> tuple[Tensor, Tensor]:
    """For each column, the int32 ids and similarities of the k most similar others, as [columns, k].

    A similarity is the dot product over the product of the float64 `norms` plus `shrinkage`. Of equal ones
    the lower id comes first. A column that shares a row with fewer than k others ends in zeros.
    """
    ids, similarities = matrix.ids.new_zeros(len(norms), k), matrix.values.new_zeros(len(norms), k)
    columns = matrix.transposed(len(norms))
    if ids.is_cuda:
        nearest_listed_columns(ids, similarities, matrix, columns, norms, shrinkage, max_pairs)
    else:
        arrays = ids.numpy(), similarities.numpy(), _arrays(matrix), _arrays(columns), norms.numpy()
        cores = core_count()
        on_all_cores(lambda first: cpu.nearest_columns(*arrays, shrinkage, first, cores), range(cores))
    return ids, similarities


def add_listed_products(out: Tensor, matrix: SparseRows, columns: SparseRows, max_pairs: int) -> None:
    """The GPU's `add_products`, which runs on any device."""
    for keys, products, _ in _listed_pairs(matrix, columns, max_pairs):
        out.view(-1).index_add_(0, keys, products)


def nearest_listed_columns(
    ids: Tensor,
    similarities: Tensor,
    matrix: SparseRows,
    columns: SparseRows,
    norms: Tensor,
    shrinkage: float,
    max_pairs: int,
) -> None:
    """The GPU's `nearest_columns`, which runs on any device."""
    count, k = ids.shape
    keys, sums = matrix.offsets.new_empty(0), norms.new_empty(0)
    for new_keys, products, finished in _listed_pairs(matrix, columns, max_pairs):
        keys, owners = torch.cat([keys, new_keys]).unique(return_inverse=True)
        sums = sums.new_zeros(len(keys)).index_add_(0, owners, torch.cat([sums, products]))
        done = int((keys < finished * count).sum())
        own, others = keys[:done] // count, keys[:done] % count
        found = (sums[:done] / (norms[own] * norms[others] + shrinkage)).float() * (own != others)
        # The bits of positive floats have their order.
        order = ((own << 32) - found.view(torch.int32)).argsort(stable=True)
        places = torch.arange(done, device=own.device) - torch.searchsorted(own, own)
        kept = ((places < k) & (found[order] > 0)).nonzero().view(-1)
        ids[own[kept], places[kept]] = others[order[kept]].int()
        similarities[own[kept], places[kept]] = found[order[kept]]
        keys, sums = keys[done:], sums[done:]


def _listed_pairs(
    matrix: SparseRows, columns: SparseRows, max_pairs: int
) -> Iterator[tuple[Tensor, Tensor, int]]:
    """Runs of the pairs of entries that share a row, in order of their first column.

    Each run has the pairs' places in the square matrix, their products, and how many columns are finished.
    """
    device, entries, lengths = matrix.ids.device, len(matrix.ids), matrix.offsets.diff()
    before = offsets_from_lengths(lengths[columns.ids])
    cuts = torch.searchsorted(before, torch.arange(0, int(before[-1]), max_pairs, device=device))
    for start, stop in pairwise(sorted({*cuts.tolist(), entries})):
        rows = columns.ids[start:stop]
        own = (
            torch.searchsorted(columns.offsets, torch.arange(start, stop + 1, device=device), right=True) - 1
        )
        firsts = torch.repeat_interleave(lengths[rows])
        seconds = (matrix.offsets[rows] - before[start:stop] + before[start])[firsts]
        seconds += torch.arange(len(firsts), device=device)
        products = columns.values[start:stop].double()[firsts] * matrix.values[seconds]
        yield own[firsts] * columns.num_rows + matrix.ids[seconds], products, int(own[-1])


def _arrays(matrix: SparseRows) -> cpu.Compressed:
    return matrix.offsets.numpy(), matrix.ids.numpy(), matrix.values.numpy()
