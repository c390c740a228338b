"""The timed events of some users as flat tensors, and the columns of a batch from which they are read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import pyarrow as pa
import torch
from torch import Tensor

from headrace.errors import HeadraceError, unknown_column
from headrace.kernels.gather import offsets_from_lengths
from headrace.loader import Batch
from headrace.models.embeddings import as_ragged
from headrace.models.retrieval.histories import HistoryColumns
from headrace.ops.temporal.durations import seconds_per_unit
from headrace.schema import Schema, Tags
from headrace.table.dtypes import is_decimal, is_numeric, is_time


@dataclass(frozen=True)
class UserEvents:
    """Users' events end to end, each user's from old to new.

    Attributes:
        offsets: Where each user's events start, and where the last one's end.
        items: Each event's item id, as int64.
        times: Each event's time, as float64.
        labels: Each event's labels, as booleans of [events, labels].
        keys: A number that identifies each user. Only training reads it.
        segments: Each user's ids in the columns that describe users, as [users, columns].
    """

    offsets: Tensor
    items: Tensor
    times: Tensor
    labels: Tensor
    keys: Tensor
    segments: Tensor

    def __len__(self) -> int:
        return len(self.keys)

    @cached_property
    def rows(self) -> Tensor:
        """Each event's user."""
        return torch.repeat_interleave(self.offsets.diff(), output_size=len(self.items))

    def per_user(self, holds: Tensor) -> Tensor:
        """How many of each user's events something holds for."""
        return offsets_from_lengths(holds.long())[self.offsets].diff()

    def later_events(self) -> Tensor:
        """For each event, how many of its user's have a later time."""
        runs = self.starts_visit().cumsum(0) - 1
        return self.offsets[1:][self.rows] - runs.bincount().cumsum(0)[runs]

    def starts_visit(self) -> Tensor:
        """Whether each event is the first of a *visit*: all the events of one user at one time."""
        starts = torch.ones_like(self.items, dtype=torch.bool)
        starts[1:] = (self.times.diff() != 0) | (self.rows.diff() != 0)
        return starts

    def where(self, kept: Tensor) -> "UserEvents":
        """The same users with only some events."""
        offsets = offsets_from_lengths(kept.long())[self.offsets]
        return self._of(offsets, kept.nonzero().view(-1), slice(None))

    def take(self, users: Tensor) -> "UserEvents":
        lengths = self.offsets.diff()[users]
        offsets = offsets_from_lengths(lengths)
        shifts = (self.offsets[users] - offsets[:-1]).repeat_interleave(lengths)
        return self._of(offsets, shifts + torch.arange(len(shifts), device=shifts.device), users)

    def blocks(self, max_users: int, max_events: int) -> Iterator["UserEvents"]:
        """Runs of users. One with too many events makes a run alone."""
        if len(self) <= max_users and len(self.items) <= max_events:
            yield self
            return
        offsets, start = self.offsets.cpu(), 0
        while start < len(self):
            fitting = int(torch.searchsorted(offsets, offsets[start] + max_events, right=True)) - 1
            stop = max(start + 1, min(start + max_users, fitting))
            first, last = int(offsets[start]), int(offsets[stop])
            yield self._of(self.offsets[start : stop + 1] - first, slice(first, last), slice(start, stop))
            start = stop

    @classmethod
    def joined(cls, parts: Sequence["UserEvents"]) -> "UserEvents":
        """The users of all parts, one after the other."""
        offsets = offsets_from_lengths(torch.cat([part.offsets.diff() for part in parts]))
        names = ("items", "times", "labels", "keys", "segments")
        return cls(offsets, *(torch.cat([getattr(part, name) for part in parts]) for name in names))

    def _of(self, offsets: Tensor, events: Tensor | slice, users: Tensor | slice) -> "UserEvents":
        per_event = self.items[events], self.times[events], self.labels[events]
        return UserEvents(offsets, *per_event, self.keys[users], self.segments[users])


@dataclass(frozen=True)
class TimedColumns:
    """The columns that a TwoStage reads. `schema` has just those."""

    schema: Schema
    history: HistoryColumns
    time: str
    labels: tuple[str, ...]
    segments: tuple[str, ...]

    @classmethod
    def of(
        cls, schema: Schema, item: str | None, time: str, labels: Sequence[str], segments: Sequence[str]
    ) -> "TimedColumns":
        history = HistoryColumns.of(schema, item)
        for argument, names in {"time": [time], "labels": labels, "segments": segments}.items():
            for name in names:
                if name not in schema:
                    raise unknown_column(name, schema.names, f"the schema, but {argument} names it")
                column = schema[name]
                if argument == "segments":
                    if column.is_list or Tags.CATEGORICAL not in column.tags or not column.cardinality:
                        raise HeadraceError(
                            f"segments names {name!r}, which has no id for each user. Encode it with "
                            "ops.Categorify or ops.QuantileBins."
                        )
                elif name == history.item or not (column.is_list and _is_number(column.value_dtype)):
                    raise HeadraceError(
                        f"{argument} names {name!r}, which is {column.dtype}. "
                        f"Give another list, with a number for each of {history.item!r}."
                    )
        read = schema.select([history.item, time, *labels, *segments])
        return cls(read, history, time, tuple(labels), tuple(segments))

    def events(self, batch: Batch, keys: Tensor | None = None) -> UserEvents:
        """Those of known items. A missing label is 0."""
        lists = self.history.lists(batch)
        items, offsets = lists.values.long(), lists.offsets.long()
        times, *labels = values = [as_ragged(batch[name]).values for name in (self.time, *self.labels)]
        if any(each.shape != items.shape for each in values):
            names = " and ".join(map(repr, (self.time, *self.labels)))
            raise HeadraceError(f"{names} must have one value for each of {self.history.item!r}.")
        segments: list[Tensor] = [batch[name] for name in self.segments]
        events = UserEvents(
            offsets,
            items,
            self._in_fitted_unit(times.double(), batch.schema),
            torch.stack([each > 0 for each in labels], 1)
            if labels
            else items.new_empty(len(items), 0).bool(),
            offsets[1:] if keys is None else keys,
            torch.stack(segments, 1).long() if segments else items.new_empty(batch.num_rows, 0),
        )
        if not events.times.isfinite().all() or ((events.times.diff() < 0) & (events.rows.diff() == 0)).any():
            raise HeadraceError(
                f"Each user's {self.time!r} must be finite and run from old to new. Leave out the events "
                "whose time is not finite, and sort the rest, as ops.Groupby does with sort_cols."
            )
        is_known = items >= self.history.first_item
        return events if is_known.all() else events.where(is_known)

    def _in_fitted_unit(self, times: Tensor, given: Schema) -> Tensor:
        """A workflow passes times on in whatever unit they came, and the model's are in that of its fit."""
        fitted = self.schema[self.time].value_dtype
        if self.time not in given or (dtype := given[self.time].value_dtype) == fitted or not len(times):
            return times
        own, wanted = seconds_per_unit(dtype), seconds_per_unit(fitted)
        if (own is None) != (wanted is None):
            raise HeadraceError(
                f"The model was trained with {self.time!r} as {fitted}, which is no match for times of "
                f"{dtype}. Give it as {fitted}."
            )
        ratio = own / wanted if own and wanted else Fraction(1)
        return times * ratio.numerator / ratio.denominator


def _is_number(dtype: pa.DataType) -> bool:
    return is_numeric(dtype) or is_decimal(dtype) or is_time(dtype) or dtype == pa.bool_()
