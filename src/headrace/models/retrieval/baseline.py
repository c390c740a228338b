"""What the baselines share: models that are computed from counts of events, and not learnt by gradients.

They read a history as a row of a sparse matrix of users by items. An entry, its *strength*, is log2(1 + w),
where w is the sum of the weights of the user's events with that item. One plain event thus has strength 1.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from headrace.dataset import Dataset
from headrace.errors import HeadraceError, whole_number
from headrace.kernels.cooccurrence import BYTES_PER_PAIR, SparseRows
from headrace.kernels.gather import offsets_from_lengths
from headrace.loader import Batch, Ragged
from headrace.models.features import warn_of_unread
from headrace.models.next_item.columns import check_grown, checked_schema
from headrace.models.retrieval.histories import HistoryColumns
from headrace.models.top_k import NO_ITEM, top_k_of_scores
from headrace.schema import Schema, Tags

# Popularity times the first orders the items whose score is 0, and stays below the second.
_TIE_BREAK, _MIN_SCORE = 2.0**-100, 2.0**-64
_SCORES_AT_ONCE = {"cpu": 1 << 20, "cuda": 1 << 25}
_MIN_PAIRS_AT_ONCE, _MAX_PAIRS_AT_ONCE = 1 << 12, 1 << 25
_READS = "it reads only the items and their weight"


@dataclass(frozen=True)
class Interactions:
    """The training data: `read` gives its matrix some rows at a time, and the rest sums that up.

    `sums` and `squares` are those of each item's strengths, in float64. A fit may use `budget` bytes.
    """

    read: Callable[[], Iterable[SparseRows]]
    users: int
    entries: int
    sums: Tensor
    squares: Tensor
    budget: int

    @classmethod
    def of(cls, read: Callable[[], Iterable[SparseRows]], like: Tensor, budget: int) -> "Interactions":
        """It takes one pass. `like` has an element for each id."""
        users, entries, (sums, squares) = 0, 0, like.new_zeros(2, len(like), dtype=torch.float64)
        for rows in read():
            users, entries = users + int(rows.offsets.diff().count_nonzero()), entries + len(rows.ids)
            sums.index_add_(0, rows.ids, rows.values.double())
            squares.index_add_(0, rows.ids, rows.values.double().square())
        return cls(read, users, entries, sums, squares, budget)

    @property
    def items(self) -> int:
        """How many have an event."""
        return int(self.sums.count_nonzero())

    def max_pairs(self, used: int) -> int:
        """How many pairs of events to work on at a time, beside `used` bytes."""
        return max(_MIN_PAIRS_AT_ONCE, min(_MAX_PAIRS_AT_ONCE, (self.budget - used) // BYTES_PER_PAIR))


class Baseline(nn.Module):
    """A model that `Trainer.fit` computes in closed form. A row is one user, as for TwoTower.

    Items that a history says nothing about have the score 0, and the more popular of them come first.
    """

    popularity: Tensor
    """For each id, the sum of its strengths in the training data."""
    title: ClassVar[str]
    limit: ClassVar[str]
    """What its size follows from, and the way out if it is too large."""

    def __init__(
        self,
        schema: Schema,
        *,
        item: str | None = None,
        weight: str | None = None,
        exclude_seen: bool = False,
    ) -> None:
        super().__init__()
        self.columns = HistoryColumns.of(schema, item, weight)
        unread = schema.excluding_by_name(self.schema.names).excluding_by_tag(Tags.USER)
        warn_of_unread(type(self).__name__, unread, lambda _: _READS, stacklevel=2)
        self.item, self.exclude_seen = self.columns.item, bool(exclude_seen)
        self.settings: dict[str, Any] = {}
        """The hyperparameters. The first fit chooses those that are None, and later fits keep them."""
        self.register_buffer("popularity", torch.zeros(self.columns.cardinality))

    @property
    def schema(self) -> Schema:
        return self.columns.schema

    def strengths(self, batch: Batch) -> SparseRows:
        """The batch as rows of the matrix of users by items."""
        events = self.columns.events(batch)
        counted = events.weights.nonzero().view(-1)
        keys, owners = ((events.rows << 32) + events.items)[counted].unique(return_inverse=True)
        weights = events.weights[counted].double()
        totals = weights.new_zeros(len(keys)).index_add_(0, owners, weights)
        offsets = offsets_from_lengths((keys >> 32).bincount(minlength=batch.num_rows))
        return SparseRows(offsets, (keys & 0xFFFFFFFF).int(), (totals.log1p() / math.log(2)).float())

    def top_k(
        self, batch: Batch, k: int, *, exclude_seen: bool | None = None, allowed: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The ids and scores of each row's best items, of those that the mask `allowed` has.

        A row with too few ends in ids of -1.
        """
        excludes = self.exclude_seen if exclude_seen is None else exclude_seen
        return self._search(
            self.strengths(batch), k, allowed, self.columns.lists(batch) if excludes else None
        )

    def similar_items(self, ids: Tensor, k: int, *, allowed: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """What `top_k` gives for histories of one item each, without that item."""
        offsets = torch.arange(len(ids) + 1, device=ids.device)
        rows = SparseRows(offsets, ids.int(), self.popularity.new_ones(len(ids)))
        return self._search(rows, k, allowed, Ragged(ids, offsets))

    def scores(self, rows: SparseRows) -> tuple[Tensor, Tensor]:
        """Ascending ids, as [rows, any] or as one row for all, and their scores. Any other item has 0.

        The caller bounds the memory, by the rows that it gives.
        """
        nothing = self.popularity.new_zeros(()).expand_as(self.popularity)
        return self._candidates(rows, rows.offsets.new_zeros(1), nothing)

    def grow(self, schema: Schema, *, item_table: Dataset | None = None) -> None:
        """Add the ids that `partial_fit` added, as items without events. Features of items are not used."""
        check_grown(self.schema, checked_schema(schema), "the schema")
        grown = Schema(replace(column, cardinality=schema[column.name].cardinality) for column in self.schema)
        self.columns = HistoryColumns.of(grown, self.item, self.columns.weight)
        self.popularity = nn.functional.pad(
            self.popularity, (0, self.columns.cardinality - len(self.popularity))
        )

    def default_settings(self, data: Interactions) -> dict[str, Any]:
        """The hyperparameters that follow from the data by rule."""
        return {}

    def needed_bytes(self, entries: int, items: int, settings: Mapping[str, Any]) -> int:
        """The memory for a fit to so many entries of the matrix, with so many items that have an event."""
        raise NotImplementedError

    def solve(self, data: Interactions, settings: Mapping[str, Any]) -> dict[str, Tensor]:
        """New tensors for the buffers, by their names."""
        return {"popularity": data.sums.float()}

    def saved_arguments(self) -> dict[str, Any]:
        columns = {"item": self.item, "weight": self.columns.weight}
        return columns | self.settings | {"exclude_seen": self.exclude_seen}

    @classmethod
    def from_saved(cls, schema: Schema, arguments: Mapping[str, Any]) -> Self:
        """A model that is ready for the saved state_dict."""
        return cls(schema, **arguments)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.saved_arguments().items())

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        # Their shapes follow from the training data.
        for name, buffer in self.named_buffers():
            if name != "popularity" and prefix + name in state_dict:
                setattr(self, name, buffer.new_empty(state_dict[prefix + name].shape))
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _scores_per_row(self, longest: int) -> int:
        """The most items that `_candidates` gives a row with so many entries."""
        return 0

    def _candidates(self, rows: SparseRows, popular: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
        """Ascending ids, as [rows, any] or as one row for all, and their scores as [rows, any].

        They include the ids `popular`, and each score has its item's `prior` added. The id 0 pads the left.
        """
        raise NotImplementedError

    @torch.no_grad()
    def _search(
        self, rows: SparseRows, k: int, allowed: Tensor | None, excluded: Ragged | None
    ) -> tuple[Tensor, Tensor]:
        count, device = len(self.popularity), self.popularity.device
        k = min(whole_number("k", k, minimum=1), count)
        ids = torch.full((rows.num_rows, k), NO_ITEM, device=device)
        scores = torch.full(ids.shape, -math.inf, device=device)
        if not rows.num_rows:
            return ids, scores
        if not self.popularity.any():
            raise HeadraceError(
                f"This {type(self).__name__} is not fitted. Call hr.Trainer(model).fit(rows)."
            )
        mask = torch.arange(count, device=device) >= self.columns.first_item
        mask = mask if allowed is None else mask & allowed
        # Any of a history's items may be excluded, and leave its place to the next most popular.
        lengths = (rows.offsets if excluded is None else excluded.offsets).diff().tolist()
        by_popularity = top_k_of_scores(self.popularity[None].clone(), k + max(lengths), allowed=mask)[0][0]
        by_popularity, prior = by_popularity[by_popularity >= 0], self.popularity * _TIE_BREAK
        if not len(by_popularity):
            return ids, scores
        for start, stop in self._blocks(lengths, k, 0, len(lengths)):
            popular = by_popularity[: k + max(lengths[start:stop])]
            with torch.autocast(device.type, enabled=False):
                found, values = self._candidates(rows.slice(start, stop), popular, prior)
            values.masked_fill_(~mask[found], -math.inf)
            left_out = None if excluded is None else _places_in(found, excluded, start, stop)
            places, best = top_k_of_scores(values, k, excluded=left_out)
            ids[start:stop, : best.shape[1]] = found.take_along_dim(places.clamp(min=0), 1)
            scores[start:stop, : best.shape[1]] = best
        scores.masked_fill_(scores.abs() < _MIN_SCORE, 0)
        return ids.masked_fill_(scores == -math.inf, NO_ITEM), scores

    def _blocks(self, lengths: list[int], k: int, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Runs of rows whose scores may be held at once."""
        longest, middle = max(lengths[start:stop]), (start + stop) // 2
        size = (stop - start) * (self._scores_per_row(longest) + k + longest)
        if middle == start or size <= _SCORES_AT_ONCE[self.popularity.device.type]:
            yield start, stop
        else:
            yield from self._blocks(lengths, k, start, middle)
            yield from self._blocks(lengths, k, middle, stop)


def positive_or_none(name: str, value: float | None, *, allows_zero: bool = False) -> float | None:
    """A hyperparameter as a float, or a refusal that names it."""
    if value is None:
        return None
    if not (isinstance(value, int | float) and 0 <= value < math.inf and (value or allows_zero)):
        raise HeadraceError(
            f"{name} must be a number {'of at least' if allows_zero else 'above'} 0, not {value!r}. "
            "Leave it out to have it chosen."
        )
    return float(value)


def _places_in(found: Tensor, lists: Ragged, start: int, stop: int) -> Ragged:
    """For some rows of `lists`, each id's place among its row's ascending ids `found`, or else -1."""
    offsets = lists.offsets[start : stop + 1]
    own = Ragged(lists.values[int(offsets[0]) : int(offsets[-1])].long(), offsets - offsets[0])
    wanted = own.to_padded()
    places = torch.searchsorted(found.squeeze(0), wanted).clamp_(max=found.shape[1] - 1)
    places.masked_fill_(found.take_along_dim(places, 1) != wanted, -1)
    return Ragged(places.view(-1), torch.arange(len(own) + 1, device=found.device) * wanted.shape[1])
