"""From a log of events to one row for each user: which raw columns are used, and the workflow."""

import logging
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import torch

from headrace import ops
from headrace.dataset import Dataset
from headrace.errors import HeadraceError, repeated_name, unknown_column
from headrace.ops.expressions import Expression, col
from headrace.ops.vocabulary import IdLayout
from headrace.recipes.arguments import as_spelled, option
from headrace.recipes.checks import check_times
from headrace.recipes.splits import Split
from headrace.recipes.user_table import UserContext
from headrace.schema import Schema, Tags
from headrace.table.dtypes import is_decimal, is_numeric, is_opaque, is_uuid
from headrace.tasks.retrieval import TARGETS
from headrace.workflow import Workflow

_log = logging.getLogger(__name__)

_OUTPUTS = ("items", "scores")


@dataclass(frozen=True)
class UserEventColumns:
    """The raw columns of a log of events that a retrieval recipe uses."""

    user: str
    item: str
    time: str | None = None
    weight: str | None = None

    def __post_init__(self) -> None:
        if name := repeated_name(self.names):
            first, second, *_ = (argument for argument, each in vars(self).items() if each == name)
            raise HeadraceError(f"{name!r} is given to both {option(first)} and {option(second)}. Keep one.")
        for name in self.names:
            if name == TARGETS or (name == self.user and name in _OUTPUTS):
                raise HeadraceError(f"The results have their own column {name!r}. Rename it in the data.")

    @property
    def names(self) -> list[str]:
        return [name for name in vars(self).values() if name is not None]

    @property
    def lists(self) -> list[str]:
        """The columns that a user's row has for each of their events."""
        return self.names[1:]

    def spelled_as_in(self, schema: Schema) -> "UserEventColumns":
        spelled = {role: name and as_spelled([name], schema.names)[0] for role, name in vars(self).items()}
        return UserEventColumns(**spelled)

    def check(self, part: Split) -> None:
        schema = part.dataset.schema
        for argument, name in vars(self).items():
            if name is None:
                continue
            if name not in schema:
                raise unknown_column(name, schema.names, f"{part.origin}, but {option(argument)} names it")
            dtype, wanted = schema[name].dtype, "number" if argument == "weight" else "number, date or text"
            is_wanted = argument != "weight" or is_numeric(dtype) or is_decimal(dtype)
            if (
                is_opaque(dtype)
                or (is_uuid(dtype) and argument == "time")
                or schema[name].is_list
                or not is_wanted
            ):
                raise HeadraceError(
                    f"{option(argument)} names {name!r}, which is {dtype} in {part.origin}. "
                    f"Give a column with one {wanted} for each event."
                )

    def complete_events(self, part: Split, others: Sequence[str] = ()) -> Dataset:
        """These columns and `others` of the events with a user, an item, a time, and a weight above 0."""
        self.check(part)
        raw = part.dataset.select([*self.names, *others])
        if self.time is not None:
            check_times(part, self.time)
        required = [name for name in self.names if name != self.weight]
        complete = _where(raw, reduce(operator.and_, (col(name).is_not_null() for name in required)))
        lacking = " or ".join(map(repr, required))
        if complete.num_rows == 0:
            cause = f"every row lacks {lacking}" if raw.num_rows else "it has no rows"
            raise HeadraceError(
                f"{part.origin} has no events: {cause}. Check the file and the columns' names."
            )
        if missing := raw.num_rows - complete.num_rows:
            _log.warning("%s events of %s lack %s, and are left out.", f"{missing:,}", part.origin, lacking)
        events = complete if missing else raw
        return events if self.weight is None else self._weighted(events, self.weight, part.origin)

    def histories_workflow(self, users: UserContext | None = None) -> Workflow:
        """An unfitted workflow from events to users' rows."""
        items = [self.item] >> ops.Categorify() >> ops.TagAsItemID([Tags.SEQUENCE])
        events = ([self.user] >> ops.TagAsUserID()) + items
        if self.weight is not None:
            # A batch cannot hold a null among integers.
            events += [self.weight] >> ops.Derive({self.weight: col(self.weight).cast("float32")})
        keeps = col(self.user).is_not_null() & (col(self.item) != IdLayout.standard(buckets=1).null_id)
        if self.time is not None:
            events, keeps = events + self.time, keeps & col(self.time).is_not_null()
        grouping = ops.Groupby(self.user, sort_cols=self.time, aggs=dict.fromkeys(self.lists, "list"))
        names = {f"{name}_list": name for name in self.lists}
        histories = events >> ops.Filter(keeps) >> grouping >> ops.Rename(names)
        return Workflow(histories if users is None else users.added_to(histories))

    def _weighted(self, events: Dataset, weight: str, origin: str) -> Dataset:
        value = col(weight).cast("float64")
        wrong = _where(events.select([weight]), (value < 0) | (value > torch.finfo(torch.float32).max))
        if wrong.num_rows:
            raise HeadraceError(
                f"{option('weight')} names {weight!r}, but {wrong.num_rows:,} of its values in {origin} are "
                f"negative or infinite, such as {wrong.slice(0, 1).to_arrow()[weight][0]}. "
                "Leave those events out."
            )
        counted = _where(events, col(weight).is_null() | (value > 0))
        if counted.num_rows == 0:
            raise HeadraceError(f"Every {weight!r} of {origin} is 0. Leave out {option('weight')}.")
        return events if counted.num_rows == events.num_rows else counted


def _where(rows: Dataset, condition: Expression) -> Dataset:
    kept: Dataset = Workflow(rows.schema.names >> ops.Filter(condition)).transform(rows)
    return kept
