"""Item-kNN: the baseline that recommends the nearest neighbours of a history's items."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from headrace.errors import whole_number
from headrace.kernels.cooccurrence import SparseRows, nearest_columns
from headrace.kernels.gather import offsets_from_lengths
from headrace.loader import Ragged
from headrace.models.retrieval.baseline import Baseline, Interactions, positive_or_none
from headrace.schema import Schema

_NEIGHBOURS = 100
# The matrix by rows and by columns, with room to sort it; and the neighbours of two candidate fits.
_BYTES_PER_ENTRY, _BYTES_PER_NEIGHBOUR = 48, 16


class ItemKNN(Baseline):
    """Scores an item by its summed similarity to those items of the history that have it as a neighbour.

    Similarity is the cosine between two items' columns of users, with `shrinkage` added to its denominator.

    Args:
        schema, item, weight, exclude_seen: As for Popularity.
        neighbours: How many of the most similar others each item keeps.
        shrinkage: The larger it is, the less a similarity counts that rests on few users.

    >>> import pyarrow as pa
    >>> import headrace as hr
    >>> workflow = hr.Workflow(["item"] >> hr.ops.Categorify())
    >>> rows = workflow.fit_transform(hr.Dataset(pa.table({"item": [["tent", "gas"], ["pen", "ink"]]})))
    >>> model = ItemKNN(rows.schema, shrinkage=1)
    >>> _ = hr.Trainer(model).fit(rows)
    >>> hr.Recommender(workflow, model).predict(pa.table({"item": [["pen"]]}), top_k=1).to_pylist()
    [{'items': ['ink'], 'scores': [0.5]}]
    """

    neighbour_ids: Tensor
    """As [ids, neighbours], nearest first. It has no rows for the ids that came after the fit."""
    similarities: Tensor
    title = "Item-kNN"
    limit = (
        f"It takes {_BYTES_PER_ENTRY} bytes for each distinct pair of a user and an item, and "
        f"{_BYTES_PER_NEIGHBOUR} for each neighbour of an item. Use the two-tower model (--model two-tower), "
        "or train on fewer events"
    )

    def __init__(
        self,
        schema: Schema,
        *,
        item: str | None = None,
        weight: str | None = None,
        neighbours: int | None = None,
        shrinkage: float | None = None,
        exclude_seen: bool = False,
    ) -> None:
        super().__init__(schema, item=item, weight=weight, exclude_seen=exclude_seen)
        self.settings = {
            "shrinkage": positive_or_none("shrinkage", shrinkage, allows_zero=True),
            "neighbours": None if neighbours is None else whole_number("neighbours", neighbours, minimum=1),
        }
        self.register_buffer("neighbour_ids", torch.zeros(0, 0, dtype=torch.int32))
        self.register_buffer("similarities", torch.zeros(0, 0))

    def default_settings(self, data: Interactions) -> dict[str, Any]:
        """The shrinkage halves the similarity of two items of mean popularity."""
        return {"shrinkage": float(data.squares.sum()) / data.items, "neighbours": _NEIGHBOURS}

    def needed_bytes(self, entries: int, items: int, settings: Mapping[str, Any]) -> int:
        return self.bytes_for(entries, len(self.popularity), min(items, settings["neighbours"]))

    @staticmethod
    def bytes_for(entries: int, ids: int, neighbours: int = _NEIGHBOURS) -> int:
        return _BYTES_PER_ENTRY * entries + _BYTES_PER_NEIGHBOUR * ids * neighbours

    def solve(self, data: Interactions, settings: Mapping[str, Any]) -> dict[str, Tensor]:
        ids, similarities = nearest_columns(
            _whole_matrix(data),
            data.squares.sqrt(),
            min(data.items, settings["neighbours"]),
            settings["shrinkage"],
            max_pairs=data.max_pairs(self.needed_bytes(data.entries, data.items, settings)),
        )
        return super().solve(data, settings) | {"neighbour_ids": ids, "similarities": similarities}

    def _scores_per_row(self, longest: int) -> int:
        return longest * self.similarities.shape[1]

    def _candidates(self, rows: SparseRows, popular: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
        """Only neighbours are scored, so a row's work does not grow with the catalogue."""
        own = rows.ids.masked_fill(rows.ids >= len(self.similarities), 0)  # No reserved id has neighbours.
        scored = ((rows.entry_rows() << 32).unsqueeze(1) + self.neighbour_ids[own]).view(-1)
        products = (rows.values.double().unsqueeze(1) * self.similarities[own]).view(-1)
        others = (torch.arange(rows.num_rows, device=own.device) << 32).unsqueeze(1) + popular
        keys, owners = torch.cat([scored, others.view(-1)]).unique(return_inverse=True)
        sums = products.new_zeros(len(keys)).index_add_(0, owners[: len(scored)], products)
        ids = keys & 0xFFFFFFFF
        scores = sums.float() + prior[ids]
        if rows.num_rows == 1:  # Padding would take a third of a single request's time here.
            return ids[None], scores[None]
        offsets = offsets_from_lengths((keys >> 32).bincount())
        return Ragged(ids, offsets).to_padded(side="left"), Ragged(scores, offsets).to_padded(side="left")


def _whole_matrix(data: Interactions) -> SparseRows:
    parts = list(data.read())
    lengths = torch.cat([part.offsets.diff() for part in parts])
    ids, values = torch.cat([part.ids for part in parts]), torch.cat([part.values for part in parts])
    return SparseRows(offsets_from_lengths(lengths), ids, values)
