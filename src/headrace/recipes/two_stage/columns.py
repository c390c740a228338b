"""The raw columns that a two-stage model reads, and the workflow that makes one row of them for each user."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from headrace import ops
from headrace.dataset import Dataset
from headrace.errors import HeadraceError, unknown_column
from headrace.ops.expressions import col
from headrace.ops.vocabulary import IdLayout
from headrace.recipes.arguments import as_spelled, option
from headrace.recipes.item_table import RawItemTable
from headrace.recipes.retrieval.events import UserEventColumns
from headrace.recipes.roles import ColumnRole, Role, assign_roles
from headrace.recipes.splits import Split
from headrace.schema import Tags, is_list_type
from headrace.tasks.ranking import count_positives
from headrace.workflow import Workflow

_MAX_SEGMENTS, _BINS = 1000, 5


@dataclass(frozen=True)
class UserSegments:
    """The columns of a table of users that divide them into segments, under names that no event has."""

    rows: pa.Table
    categorical: list[str]
    continuous: list[str]
    roles: list[ColumnRole]

    @classmethod
    def of(cls, table: RawItemTable, given: Mapping[str, Role], events: Dataset) -> "UserSegments":
        user, rows = table.item, table.rows
        users = Workflow([user] >> ops.Groupby(user)).transform(events).select([user])
        if (
            not Workflow([user] >> ops.JoinExternal(rows.select([user]), user, "inner"))
            .transform(users)
            .num_rows
        ):
            raise HeadraceError(
                f"No {user!r} of {table.origin} occurs in the events. Give both the same ids."
            )
        roles = [
            replace(each, role=Role.IGNORE, reason="a list, which makes no segments")
            if is_list_type(each.dtype) and each.role != Role.IGNORE
            else each
            for each in assign_roles(table.features, given, rows.drop_columns(user))
        ]
        used = {each.name: f"{user}.{each.name}" for each in roles if each.role != Role.IGNORE}
        categorical, continuous = (
            [used[each.name] for each in roles if each.role == role]
            for role in (Role.CATEGORICAL, Role.CONTINUOUS)
        )
        return cls(rows.select([user, *used]).rename_columns(used), categorical, continuous, roles)

    @property
    def names(self) -> list[str]:
        return [*self.categorical, *self.continuous]


@dataclass(frozen=True)
class TwoStageColumns:
    """The raw columns of the events."""

    user: str
    item: str
    time: str
    labels: Sequence[str] = ()

    def __post_init__(self) -> None:
        for argument, name in vars(self._plain).items():
            if name in self.labels:
                raise HeadraceError(
                    f"{name!r} is given to both {option(argument)} and {option('label')}. Keep one."
                )

    @property
    def names(self) -> list[str]:
        return [self.user, self.item, self.time, *self.labels]

    def spelled_as_in(self, raw: Split) -> "TwoStageColumns":
        schema = raw.dataset.schema
        labels = list(
            dict.fromkeys(
                part for name in self.labels for part in ([name] if name in schema else name.split(","))
            )
        )
        user, item, time, *labels = as_spelled([*self._plain.names, *labels], schema.names)
        for name in labels:
            if name not in schema:
                raise unknown_column(name, schema.names, f"{raw.origin}, but {option('label')} names it")
        spelled = TwoStageColumns(user, item, time, labels)
        spelled._plain.check(raw)
        return spelled

    def complete_events(self, part: Split) -> Dataset:
        """These columns of the events that have a user, an item and a time. Each label must be 0 or 1."""
        self.check_values(part)
        return self._plain.complete_events(part, self.labels)

    def check_values(self, part: Split) -> None:
        for label in self.labels:
            count_positives(part.dataset, label, part.origin, part.first_row)

    def check_labels(self, events: Dataset, origin: str) -> None:
        for label in self.labels:
            if not count_positives(events, label, origin, 0):
                raise HeadraceError(
                    f"The label {label!r} is 0 in every event of {origin}, so there is nothing to learn. "
                    f"Leave it out of {option('label')}."
                )

    def targets(self, part: Split) -> Dataset:
        """The events that the model is to foresee: with labels, those that have the first."""
        events = self.complete_events(part)
        for label in self.labels[:1]:
            events = Workflow(self.names >> ops.Filter(col(label).cast("float32") > 0)).transform(events)
        return events

    def workflow(self, segments: UserSegments | None) -> Workflow:
        """An unfitted one."""
        items = [self.item] >> ops.Categorify() >> ops.TagAsItemID([Tags.SEQUENCE])
        events = ([self.user] >> ops.TagAsUserID()) + items + self.time
        for label in self.labels:  # A batch cannot hold a null among integers.
            events += [label] >> ops.Derive({label: col(label).cast("float32")})
        keeps = col(self.user).is_not_null() & col(self.time).is_not_null()
        keeps &= col(self.item) != IdLayout.standard(buckets=1).null_id
        lists = self.names[1:]
        grouping = ops.Groupby(self.user, sort_cols=self.time, aggs=dict.fromkeys(lists, "list"))
        users = (
            events >> ops.Filter(keeps) >> grouping >> ops.Rename({f"{name}_list": name for name in lists})
        )
        if segments is not None and segments.names:
            joined = users[self.user] >> ops.JoinExternal(segments.rows, on=self.user)
            if segments.categorical:
                users += joined[segments.categorical] >> ops.Categorify(max_size=_MAX_SEGMENTS)
            if segments.continuous:
                users += joined[segments.continuous] >> ops.QuantileBins(_BINS)
        return Workflow(users)

    @property
    def _plain(self) -> UserEventColumns:
        return UserEventColumns(self.user, self.item, self.time)
