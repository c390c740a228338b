"""The workflow from raw events to sessions, whose statistics come from training events alone."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import pyarrow as pa

from headrace import ops
from headrace.dataset import Dataset, dataset_of, lazy_table_of
from headrace.errors import HeadraceError
from headrace.ops.expressions import Expression, col
from headrace.ops.graph import Node
from headrace.ops.vocabulary import IdLayout
from headrace.recipes.arguments import option
from headrace.recipes.checks import check_magnitudes, warn_of_surprising_roles
from headrace.recipes.features import SAMPLE_ROWS, encoded
from headrace.recipes.joined_table import JoinedTable
from headrace.recipes.next_item.columns import EventColumns
from headrace.recipes.next_item.sessions import Sessions
from headrace.recipes.roles import ColumnRole, Role, assign_roles
from headrace.recipes.splits import Split
from headrace.recipes.user_table import UserContext
from headrace.schema import Schema, Tags
from headrace.table import Table
from headrace.table.arrow import from_arrow
from headrace.workflow import Workflow


@dataclass(frozen=True)
class SessionFeatures:
    """What was decided about the raw columns, and the fitted workflow from events to sessions."""

    columns: EventColumns
    roles: list[ColumnRole]
    workflow: Workflow
    events: int
    """How many it was fitted on."""
    users: UserContext | None = None

    @property
    def inputs(self) -> list[str]:
        """The workflow's outputs that a model reads."""
        return self.columns.inputs + ([] if self.users is None else self.users.names)

    def sessions_of(self, events: Dataset) -> Sessions:
        return Sessions(self.workflow.transform(events), self.columns.lists)


def fit_features(
    training: Sessions,
    columns: EventColumns,
    inputs: Sequence[Split],
    users: JoinedTable | None,
    *,
    resumes_version_1: bool,
) -> SessionFeatures:
    """Fit on the events of the raw `training` sessions, once the values of all `inputs` are known to do."""
    seen = training.events()
    side = [*columns.features, *columns.context]
    sample = seen.select([columns.item, *side]).slice(0, SAMPLE_ROWS).to_arrow()
    roles = assign_roles(inputs[0].dataset.schema.select(side), columns.roles, sample)
    for column in roles:
        if column.role == Role.IGNORE:
            raise HeadraceError(
                f"{column.name!r} ({column.dtype}) cannot be a feature: {column.reason}. Leave it out."
            )

    def how_to_drop(name: str) -> str:
        return f"leave the column out of {option('features' if name in columns.features else 'context')}"

    for part in inputs:
        check_magnitudes(part, roles, how_to_drop)
    warn_of_surprising_roles(roles, columns.roles, inputs[0].dataset, sample)
    # A checkpoint holds the filter's text. Prediction makes up for what the first version's lets through.
    keeps = col(columns.session).is_not_null() if resumes_version_1 else _is_complete(columns)
    sessions = _sessions_graph(columns, roles, sample, seen.num_rows, keeps)
    if users is None:
        return SessionFeatures(columns, roles, Workflow(sessions).fit(seen), seen.num_rows)
    context = UserContext.of(users, columns.roles, training.dataset)
    workflow = Workflow(context.added_to(sessions)).fit(seen)
    return SessionFeatures(columns, [*roles, *context.roles], workflow, seen.num_rows, context)


def raw_sessions(events: Dataset, columns: EventColumns) -> Sessions:
    """The events of each session in order, with their values as they are."""
    return Sessions(Workflow(_grouped(columns.names, columns)).transform(events), columns.lists)


def _sessions_graph(
    columns: EventColumns, roles: Sequence[ColumnRole], sample: pa.Table, rows: int, keeps: Expression
) -> Node:
    """The graph for `rows` training events like `sample`."""
    nodes = [
        [columns.session] >> ops.AddTags([Tags.SESSION_ID]),
        [columns.item] >> ops.Categorify() >> ops.TagAsItemID([Tags.SEQUENCE]),
    ]
    for tag, names in ((Tags.SEQUENCE, columns.features), (Tags.CONTEXT, columns.context)):
        own = [column for column in roles if column.name in names]
        nodes += [node >> ops.AddTags([tag]) for node in encoded(own, sample, rows)]
    events: Node = reduce(operator.add, [*nodes[1:], *columns.time, *columns.of_user], nodes[0])
    return _grouped(events >> ops.Filter(keeps), columns)


def _is_complete(columns: EventColumns) -> Expression:
    """Whether an event has a session, an item and a time, asked once its item has become an id."""
    has_item = col(columns.item) != IdLayout.standard(buckets=1).null_id
    return reduce(
        operator.and_, (col(name).is_not_null() for name in (columns.session, *columns.time)), has_item
    )


def add_catalogue(workflow: Workflow, events: Dataset, item: str) -> None:
    """Give an id to every item of `events` that has none, and change no other statistic.

    Each item is shown once, so that no id tells how often it was held out.
    """
    items, schema = Workflow([item] >> ops.Groupby(item)).transform(events), workflow.input_schema

    def with_nulls(table: Table, names: Sequence[str]) -> Table:
        rows, device = table.num_rows, table.device
        nulls = {name: from_arrow(pa.nulls(rows, schema[name].dtype), device) for name in names}
        return Table(nulls | {item: table[item]}, rows, device).select(names)

    workflow.partial_fit(
        dataset_of(lazy_table_of(items).derive(Schema(schema), lambda _: [item], with_nulls))
    )


def _grouped(events: Node | list[str], columns: EventColumns) -> Node:
    aggs = dict.fromkeys(columns.lists, "list") | dict.fromkeys([*columns.context, *columns.of_user], "first")
    grouped = events >> ops.Groupby(columns.session, sort_cols=list(columns.time) or None, aggs=aggs)
    return grouped >> ops.Rename({f"{name}_{how}": name for name, how in aggs.items()})
