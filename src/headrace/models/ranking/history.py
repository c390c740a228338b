"""Pooling of a user's earlier items, by attention to the candidate as in DIN (Zhou et al., 2018).

A history is a list of ids, oldest first, whose property "history_of" names the candidate's column. It has no
rows of its own in the embedding table: an item has one vector, whether it is a candidate or in a history.
"""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, pad

from headrace.errors import HeadraceError
from headrace.loader import Batch, Ragged
from headrace.models.embeddings import PADDING_ID, FusedEmbedding, as_ragged
from headrace.models.layers import WidenedLinear, joined_and_aligned
from headrace.schema import Schema, Tags

HistoryPooling = Literal["attention", "mean"]

HISTORY_OF = "history_of"
"""The property of a history that names its candidate's column."""

_HIDDEN = 32


def candidates_of(features: Schema) -> dict[str, str]:
    """Each history's candidate. A history whose candidate is no feature is an ordinary list of ids."""
    ids, candidates = features.tagged(Tags.CATEGORICAL), {}
    for column in ids:
        name = column.properties.get(HISTORY_OF)
        if not column.is_list or not isinstance(name, str) or name not in ids or ids[name].is_list:
            continue
        if column.cardinality != ids[name].cardinality:
            raise HeadraceError(
                f"{column.name!r} is the history of {name!r}, but they have {column.cardinality} and "
                f"{ids[name].cardinality} ids. Give them one vocabulary, with "
                f"[[{name!r}, {column.name!r}]] >> ops.Categorify()."
            )
        candidates[column.name] = name
    return candidates


class Histories(nn.Module):
    """Maps a Batch to the embedding's rows and then one row for each history. An empty one gives zeros.

    Nothing is padded, so the work grows with the ids in the batch and not with its longest history.
    """

    def __init__(
        self, candidates: dict[str, str], pooling: HistoryPooling, width: int, row_length: int
    ) -> None:
        super().__init__()
        self.candidates, self.width = candidates, width
        self.attention = nn.ModuleList(
            CandidateAttention(width, row_length) for _ in candidates if pooling == "attention"
        )

    def forward(self, batch: Batch, embedding: FusedEmbedding) -> Tensor:
        lists = [as_ragged(batch[name]) for name in self.candidates]
        columns = [embedding.shape.flat.index(name) for name in self.candidates.values()]
        rows = embedding(batch)
        found = [
            embedding.rows_of(column, ids.values.long()) for column, ids in zip(columns, lists, strict=True)
        ]

        pooled = []
        for index, name in enumerate(self.candidates.values()):
            ids, earlier = lists[index], found[index]
            owners, counted, counts, ages = _places(ids)
            share = (counted / counts[owners].clamp(min=1)).unsqueeze(1)
            if self.attention:
                is_candidate = ids.values == batch[name][owners]
                candidates = rows[:, columns[index]].index_select(0, owners)
                added = self.attention[index](earlier, candidates, is_candidate, ages, share)
            else:
                # An id's weights say how it does as the candidate, so they are left out.
                added = pad(earlier[:, : self.width] * share, (0, earlier.shape[1] - self.width))
            pooled.append(added.new_zeros(batch.num_rows, added.shape[1]).index_add_(0, owners, added))
        return torch.cat([rows, torch.stack(pooled, dim=1).to(rows.dtype)], dim=1)


class CandidateAttention(nn.Module):
    """Gives what each earlier item adds to its history's row: its weighted vector, and evidence of its own.

    As in DIN, a small perceptron reads the item and the candidate, and the weights need not sum to 1. It also
    reads whether the two are the same and how far back the item lies. It starts as mean pooling.
    """

    def __init__(self, width: int, row_length: int) -> None:
        super().__init__()
        self.width = width
        self.hidden = WidenedLinear(3 * row_length + 3, _HIDDEN)
        self.output = nn.Linear(_HIDDEN, 1 + row_length)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def forward(
        self, earlier: Tensor, candidates: Tensor, is_candidate: Tensor, ages: Tensor, share: Tensor
    ) -> Tensor:
        candidates = candidates.to(earlier.dtype)
        vectors = earlier[:, : self.width]
        cosines = cosine_similarity(vectors, candidates[:, : self.width], eps=1e-4)
        scalars = torch.stack([is_candidate.to(earlier.dtype), cosines, ages.log1p() / 2], dim=1)
        inputs = joined_and_aligned([earlier, candidates, earlier * candidates, scalars])
        # Under the root of the share, one telling item still counts in a long history.
        outputs = self.output(self.hidden(inputs).relu()) * share.sqrt()
        weighted = vectors * (share + outputs[:, :1])
        added: Tensor = outputs[:, 1:] + pad(weighted, (0, earlier.shape[1] - self.width))
        return added


def _places(ids: Ragged) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each value's row and whether it counts, each row's count, and how many that count follow each value.

    Padding does not count. Nor do the zeros after the last offset, which a CUDA graph's input has.
    """
    places = torch.arange(ids.values.shape[0], device=ids.values.device)
    owners = torch.searchsorted(ids.offsets[1:], places, right=True).clamp_(max=ids.offsets.shape[0] - 2)
    counted = ids.values != PADDING_ID
    so_far = pad(counted.cumsum(0), (1, 0))
    at_ends = so_far[ids.offsets]
    return owners, counted.float(), at_ends.diff(), (at_ends[1:][owners] - so_far[1:]).float()
