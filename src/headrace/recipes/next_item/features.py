"""The workflow from raw events to sessions, whose statistics come from training events alone."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import pyarrow as pa

from headrace import ops
from headrace.dataset import Dataset, dataset_of, lazy_table_of
from headrace.errors import HeadraceError
from headrace.ops.expressions import col
from headrace.ops.graph import Node
from headrace.recipes.features import SAMPLE_ROWS, encoded
from headrace.recipes.next_item.columns import EventColumns
from headrace.recipes.next_item.sessions import Sessions
from headrace.recipes.roles import ColumnRole, Role, assign_roles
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

    def sessions_of(self, events: Dataset) -> Sessions:
        return Sessions(self.workflow.transform(events), self.columns.lists)


def fit_features(
    events: Dataset, columns: EventColumns, training: Callable[[Sessions], Sessions]
) -> SessionFeatures:
    """Every item of `events` gets an id. All else is fitted on what `training` keeps of the sessions."""
    seen = training(raw_sessions(events, columns)).events()
    side = [*columns.features, *columns.context]
    sample = seen.select([columns.item, *side]).head(SAMPLE_ROWS)
    roles = assign_roles(events.schema.select(side), columns.roles, sample)
    for column in roles:
        if column.role == Role.IGNORE:
            raise HeadraceError(
                f"{column.name!r} ({column.dtype}) cannot be a feature: {column.reason}. Leave it out."
            )
    workflow = _sessions_workflow(columns, roles, sample, seen.num_rows).fit(seen)
    _add_catalogue(workflow, events, columns.item)
    return SessionFeatures(columns, roles, workflow, seen.num_rows)


def raw_sessions(events: Dataset, columns: EventColumns) -> Sessions:
    """The events of each session in order, with their values as they are."""
    return Sessions(Workflow(_grouped(columns.names, columns)).transform(events), columns.lists)


def _sessions_workflow(
    columns: EventColumns, roles: Sequence[ColumnRole], sample: pa.Table, rows: int
) -> Workflow:
    """An unfitted workflow for `rows` training events like `sample`."""
    nodes = [
        [columns.session] >> ops.AddTags([Tags.SESSION_ID]),
        [columns.item] >> ops.Categorify() >> ops.TagAsItemID([Tags.SEQUENCE]),
    ]
    for tag, names in ((Tags.SEQUENCE, columns.features), (Tags.CONTEXT, columns.context)):
        own = [column for column in roles if column.name in names]
        nodes += [node >> ops.AddTags([tag]) for node in encoded(own, sample, rows)]
    events: Node = reduce(operator.add, [*nodes[1:], *columns.time], nodes[0])
    # Events without a session would otherwise make one long session together.
    placed = events >> ops.Filter(col(columns.session).is_not_null())
    return Workflow(_grouped(placed, columns))


def _add_catalogue(workflow: Workflow, events: Dataset, item: str) -> None:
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
    aggs = dict.fromkeys(columns.lists, "list") | dict.fromkeys(columns.context, "first")
    grouped = events >> ops.Groupby(columns.session, sort_cols=list(columns.time) or None, aggs=aggs)
    return grouped >> ops.Rename({f"{name}_{how}": name for name, how in aggs.items()})
