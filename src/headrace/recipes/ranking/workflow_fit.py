"""Fitting a ranking run's workflow on its training rows, and encoding all its rows with it."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise

from headrace.dataset import Dataset, lazy_table_of
from headrace.errors import HeadraceError, unknown_column
from headrace.inference.catalogue import Catalogue
from headrace.ops.graph import Node, as_node
from headrace.ops.temporal.past import Past
from headrace.recipes.arguments import option
from headrace.recipes.checks import check_magnitudes, warn_if_not_in_order_of_time, warn_of_surprising_roles
from headrace.recipes.features import SAMPLE_ROWS
from headrace.recipes.ranking.features import GROUP, default_nodes
from headrace.recipes.ranking.rows import RankingRows
from headrace.recipes.ranking.splits import TimeRange, time_range
from headrace.recipes.ranking.target_rates import RATE, rate_nodes
from headrace.recipes.ranking.targets import Baseline, checked_baseline
from headrace.recipes.ranking.time_features import time_features, windows_for
from headrace.recipes.roles import ColumnRole, Role, assign_roles, check_has_features, with_vectors
from headrace.recipes.splits import Splits
from headrace.reporting.results import log_line, log_table
from headrace.workflow import Workflow, fitted_graph_of
from headrace.workflow.fitting import fit_states
from headrace.workflow.graph_edits import reading_from
from headrace.workflow.plan import Plan
from headrace.workflow.stages import Stages
from headrace.workflow.workflow import with_states

# Up to here the saved state holds every event, so that a row of any past moment can be scored.
MAX_EVENTS_KEPT_WHOLE = 1_000_000


@dataclass(frozen=True)
class EncodedRows:
    """The workflow to save, its output for each part, and what was decided about each column.

    `roles` has the raw and the joined columns, and `of_past` the features that are made of earlier rows.
    """

    workflow: Workflow
    train: Dataset
    valid: Dataset
    test: Dataset
    roles: list[ColumnRole]
    of_past: list[ColumnRole]
    constant: Baseline
    catalogue: Catalogue | None

    def log(self) -> None:
        schema = self.workflow.output_schema
        ids = {
            each.name: f"{each.cardinality:,}" for each in schema if each.cardinality and each.name != GROUP
        }
        rows = [
            [each.name, str(each.dtype), each.role, each.reason, ids.get(each.name, "")]
            for each in self.roles
        ]
        listed = {each.name for each in (*self.roles, *self.of_past)}
        rows += [
            [name, "", "categorical", "bins of recurring values", ids[name]]
            for name in ids
            if name not in listed
        ]
        rows += [
            [name, "", "continuous", "target rate, out of fold", ""] for name in schema.tagged(RATE).names
        ]
        log_table([["column", "type", "role", "why", "ids"], *rows], numbers_from=4)


def encode_rows(rows: RankingRows, budget: int, *, as_version_1: bool, with_past: bool) -> EncodedRows:
    """Check everything that could fail later, then fit the default workflow on the training rows."""
    columns, train = rows.columns, rows.splits.train.dataset
    keys, given = columns.keys, columns.given
    sample = train.select(columns.in_use(train.schema).names).slice(0, SAMPLE_ROWS).to_arrow()
    own = with_vectors(assign_roles(train.schema, given, sample), given, sample)
    for part in (rows.splits.valid, rows.splits.test):
        for column in own:
            if column.role != Role.IGNORE and column.name not in part.dataset.schema:
                raise unknown_column(column.name, part.dataset.schema.names, part.origin)
    constant = checked_baseline(rows.splits, columns.targets)
    for part in rows.inputs:
        stored = [each for each in own if each.name in part.dataset.schema]
        check_magnitudes(part, stored, lambda name: f"name the column in {option('ignore')}")
    warn_of_surprising_roles(own, given, rows.data.dataset, sample)
    with_past = with_past and keys.time is not None and bool(keys.user or keys.item)
    ranges = _ranges_in_order(rows.logged, keys.time) if keys.time and with_past else {}
    if keys.time is None or len(rows.inputs) > 1:
        warn_if_not_in_order_of_time(rows.logged)

    for table in rows.tables.values():
        table.check_covers(rows.logged.train.dataset)
    joined = {name: table.joined(given, train.device) for name, table in rows.tables.items()}
    roles = [*own, *(column for each in joined.values() for column in each.roles)]
    roles = [replace(each, reason=columns.reasons.get(each.name, each.reason)) for each in roles]
    if not with_past:
        check_has_features(roles)
    source: Node | None = None
    if joins := [each.node for each in joined.values() if each.node is not None]:
        read = [each.name for each in own if each.role != Role.IGNORE or each.name == keys.group]
        source = reduce(operator.add, [as_node(read), *joins] if read else joins)
        sample = Workflow(source).transform(Dataset(sample, device="cpu")).to_arrow()
    nodes = default_nodes(
        roles, sample, rows=train.num_rows, budget=budget, group=keys.group, with_bins=not as_version_1
    )
    # A rolling mean says what a target rate would, and needs no folds.
    has_rates = not (as_version_1 or with_past)
    rates = rate_nodes(roles, sample, train.num_rows, singles=rows.sampler is None) if has_rates else []
    graph = reduce(operator.add, [*nodes, *rates])
    graph = graph if source is None else reading_from(source, graph)
    catalogue = joined["item"].catalogue if "item" in joined else None
    if with_past:
        workflow, encoded, of_past = _with_past(rows, graph, ranges)
    else:
        workflow, of_past = Workflow(graph), []
        first = workflow.fit_transform(train) if rates else workflow.fit(train).transform(train)
        encoded = [first, *(workflow.transform(part.dataset) for part in rows.splits[1:])]
    return EncodedRows(workflow, encoded[0], encoded[1], encoded[2], roles, of_past, constant, catalogue)


def _with_past(
    rows: RankingRows, graph: Node, ranges: dict[str, TimeRange]
) -> tuple[Workflow, Sequence[Dataset], list[ColumnRole]]:
    """Only the keys' past follows the held-out rows. All else is fitted on the training rows alone."""
    columns, train = rows.columns, rows.splits.train.dataset
    keys = columns.keys
    assert keys.time is not None
    windows = windows_for(ranges["train"].last - ranges["train"].first, train.schema[keys.time].dtype)
    has_ids = keys.item is not None and columns.given[keys.item] == Role.CATEGORICAL
    past = time_features(
        keys,
        columns.targets,
        windows,
        graph[keys.item] if keys.item and has_ids else None,
        has_negatives=rows.sampler is not None,
        keep_all=rows.data.dataset.num_rows <= MAX_EVENTS_KEPT_WHOLE,
    )
    made = Plan(past, train.schema, {}).output_schema.names
    if taken := sorted(set(made) & set(Plan(graph, train.schema, {}).output_schema.names)):
        raise HeadraceError(
            f"The feature {taken[0]!r} has the name of one that is made of earlier rows. Rename it, or "
            f"name it in {option('ignore')}."
        )
    saved = workflow = Workflow(graph + past)
    encoded = {"train": workflow.fit_transform(train)}
    for name in list(ranges)[1:]:
        part = getattr(rows.splits, name).dataset
        encoded[name] = workflow.transform(part)
        if name != list(ranges)[-1] or not (name == "test" and rows.is_test_given):
            saved = workflow = _with_events(workflow, part)
    of_past = [
        ColumnRole(
            each.name,
            each.dtype,
            Role.CATEGORICAL if each.cardinality else Role.CONTINUOUS,
            "of earlier rows",
        )
        for each in saved.output_schema.select(made)
    ]
    log_line(
        f"{len(of_past)} features come from earlier rows, with the windows {' and '.join(map(str, windows))}."
    )
    return saved, [encoded["train"], encoded["valid"], encoded["test"]], of_past


def _with_events(workflow: Workflow, rows: Dataset) -> Workflow:
    """A copy whose keys' past includes these rows. No other statistic learns from them."""
    fitted = fitted_graph_of(workflow)
    table = fitted.as_fitted(lazy_table_of(rows))
    pasts = {key: state for key, state in fitted.states.items() if isinstance(state, Past)}
    fixed = {key: state for key, state in fitted.states.items() if key not in pasts}
    return with_states(
        fitted, fit_states(fitted.graph, fitted.inputs_for(table.schema), Stages(table), fixed, pasts)[0]
    )


def _ranges_in_order(splits: Splits, time: str) -> dict[str, TimeRange]:
    """By the parts' names, oldest first. Each part must be the past of the next."""
    ranges = {name: time_range(part, time) for name, part in splits._asdict().items()}
    names = ["train", *sorted(("valid", "test"), key=ranges.__getitem__)]
    for earlier, later in pairwise(names):
        if ranges[later].first < ranges[earlier].last:
            origins = [getattr(splits, name).origin for name in (later, earlier)]
            raise HeadraceError(
                f"By {time!r}, some rows of {origins[0]} are older than some of {origins[1]}, so features of "
                "the past would hold the future. Give all the rows as the data, to be divided by time, or "
                "turn those features off with time_features=False (--no-time-features)."
            )
    return {name: ranges[name] for name in names}
