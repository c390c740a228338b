"""`evaluate`: open the data, measure the model and its baselines, look for drift, and show the results."""

import copy
import logging
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import pyarrow as pa

from headrace import ops
from headrace.dataset import Dataset
from headrace.distributed.ranks import all_gather_int, on_first_rank
from headrace.distributed.world import is_later_rank
from headrace.errors import HeadraceError, install_hint, unknown_column
from headrace.inference import Recommender
from headrace.models.scoring import device_of, needs_every_rank, unwrapped
from headrace.recipes.arguments import Columns, as_spelled, column_names, option
from headrace.recipes.checks import check_times
from headrace.recipes.drift import drift_of
from headrace.recipes.evaluate.baselines import fitted_to_history, training_popularity
from headrace.recipes.evaluate.events import ModelEvents
from headrace.recipes.evaluate.scores import ScoreTally, targets_of
from headrace.recipes.evaluate.slices import MODEL, Slices
from headrace.recipes.evaluate.top_k import TopKTally, user_cases, without_input_warnings
from headrace.recipes.ranking.later_rows import labelled_rows
from headrace.recipes.reading import Data, Reader, reader_for
from headrace.recipes.run import Folder
from headrace.recipes.splits import Split
from headrace.reporting.evaluation import EvaluationReport
from headrace.reporting.report import can_report
from headrace.runtime.memory import budget_for, parse_size
from headrace.table.dtypes import is_opaque
from headrace.tasks.ranking import count_positives
from headrace.tasks.registry import family_of
from headrace.workflow import Workflow, fitted_graph_of
from headrace.workflow.temporal import lookbacks, recent_states
from headrace.workflow.workflow import with_states

_log = logging.getLogger(__name__)


def evaluate(
    recommender: Recommender, data: Data, *, report: Folder | None = None, **options: Any
) -> dict[str, Any]:
    """`Recommender.evaluate`. `options` are those of `evaluation_of`."""
    if report is not None:
        check_report(report)
    found = evaluation_of(recommender, data, **options)
    found.log()
    if report is not None:
        write_report(found, report)
    return found.results


def evaluation_of(
    recommender: Recommender,
    data: Data,
    *,
    history: Data = None,
    by: Columns = None,
    preset: str | None = None,
    memory_limit: int | str | None = None,
    **text_options: Any,
) -> EvaluationReport:
    """It works on the model's device. Under torchrun every rank must call it."""
    names, workflow, made = column_names("by", by), recommender.workflow, recommender.provenance
    device = device_of(recommender.model)
    if device is not None and needs_every_rank(recommender.model):
        # The budget decides how many calls of the model the rows take, and the ranks must make the same.
        limit = None if memory_limit is None else parse_size("memory_limit", memory_limit)
        memory_limit = min(all_gather_int(budget_for(device, limit).smallest))
    with (
        without_input_warnings(),
        reader_for(
            [data, history],
            text_options,
            named=[*names, *workflow.input_schema.names],
            preset=preset or (made.arguments.get("preset") if made else None),
            device=device,
            memory_limit=memory_limit,
            scheduler=None,
        ) as reader,
    ):
        reader = reader.for_fitted(workflow, made)
        later = _opened(reader, recommender, "data", data)
        past = None if history is None else _opened(reader, recommender, "history", history)
        columns = [name for each in (later, past) if each for name in each.dataset.schema.names]
        reader.check_dtypes(columns, later.origin)
        measure = _of_scores if family_of(recommender.model).recommends is None else _of_top_k
        results, summary = measure(recommender, later, past, names)
        results["drift"] = drift_of(recommender, later.dataset)
    title = f"{type(unwrapped(recommender.model)).__name__} on {PurePath(later.origin).name}"
    return EvaluationReport(title, summary, results)


def check_report(file: Folder) -> None:
    """Refuse now what `write_report` could not do, and a name that is likely to be another kind of file's."""
    if not can_report():
        raise HeadraceError(f"{option('report')} needs Jinja and Matplotlib. {install_hint('report')}")
    path = Path(file).expanduser()
    if path.suffix.lower() not in (".html", ".htm") or not path.parent.is_dir():
        raise HeadraceError(
            f"{option('report')} is {file}, but it must name an .html file in a folder that exists."
        )


def write_report(found: EvaluationReport, file: Folder) -> None:
    def write() -> None:
        page = found.html()
        try:
            Path(file).expanduser().write_text(page, "utf-8", errors="backslashreplace")
        except OSError as error:
            raise HeadraceError(
                f"Could not write {file}: {error.strerror}. Name another place with {option('report')}."
            ) from error

    on_first_rank(write)


def _opened(reader: Reader, recommender: Recommender, argument: str, data: Data) -> Split:
    part = reader.open_split(argument, data, like=recommender.workflow.input_schema)
    if not part.dataset.num_rows:
        raise HeadraceError(f"{part.origin} has no rows. Give data with at least one.")
    own, wanted = part.dataset.schema.names, recommender.workflow.input_schema.names
    # A column may be in another letter case.
    spelled = {
        each: name for name, each in zip(wanted, as_spelled(wanted, own), strict=True) if each not in wanted
    }
    if not spelled:
        return part
    return replace(part, dataset=Workflow(own >> ops.Rename(spelled)).transform(part.dataset))


def _slices_of(recommender: Recommender, data: Split, names: list[str]) -> Slices:
    """A column is looked for in the data, and then in the model's table of items."""
    own, catalogue, found = data.dataset.schema, recommender.catalogue, {}
    of_items = catalogue.rows.column_names if catalogue and catalogue.item in own else []
    for name in as_spelled(names, [*own.names, *of_items]):
        if name not in own and name not in of_items:
            where = f"{data.origin}{' or the table of items' * bool(of_items)}, but {option('by')} names it"
            raise unknown_column(name, dict.fromkeys([*own.names, *of_items]), where)
        rows = data.dataset if name in own or catalogue is None else Dataset(catalogue.rows, columns=[name])
        if pa.types.is_nested(dtype := rows.schema[name].dtype) or is_opaque(dtype):
            raise HeadraceError(
                f"{option('by')} names {name!r}, which is {dtype}. Name a column with one value in each row."
            )
        found[name] = rows
    return Slices(found, catalogue, [name for name in found if name not in own])


def _of_scores(
    recommender: Recommender, data: Split, history: Split | None, by: list[str]
) -> tuple[dict[str, Any], str]:
    if history is not None:
        recommender = _with_history(recommender, history)
    made = recommender.provenance.arguments if recommender.provenance else {}
    rows = labelled_rows(recommender, data, made.get("seed", 0))
    tally = ScoreTally(recommender, rows, _slices_of(recommender, rows, by))
    tally.add_all()
    results = tally.results()
    targets = " and ".join(map(repr, targets_of(recommender).names))
    drawn = f" and sampled negatives, {made['negatives']:,} for each" if "negatives" in made else ""
    return results, (
        f"The model predicts {targets} for the rows of {data.origin}{drawn}. "
        "The constant gives every row their mean."
    )


def _with_history(recommender: Recommender, history: Split) -> Recommender:
    """A copy whose temporal ops also know those events of `history` that are later than their own."""
    fitted = fitted_graph_of(recommender.workflow)
    if not (read := {name for each in lookbacks(fitted) for name in each.columns}):
        raise HeadraceError(
            f"No feature of the model looks at earlier rows, so it has no use for {option('history')}. "
            "Leave it out."
        )
    events = history.dataset.select([name for name in history.dataset.schema.names if name in read])
    informed = copy.copy(recommender)
    informed.workflow = with_states(fitted, recent_states(fitted, events.to_arrow(), are_new=False))
    return informed


def _of_top_k(
    recommender: Recommender, data: Split, history: Split | None, by: list[str]
) -> tuple[dict[str, Any], str]:
    layout, slices = ModelEvents.of(recommender), _slices_of(recommender, data, by)
    ordered = history or data
    layout.check(data, is_history=history is None)
    layout.check(ordered, is_history=True)
    if layout.label is not None:
        count_positives(data.dataset, layout.label, data.origin)
    for name in layout.times:
        check_times(ordered, name)
    if history is None:
        baselines = training_popularity(recommender, layout, data)
        summary = (
            f"Without {option('history')}, the last event of each {layout.user or 'session'} in "
            f"{data.origin} is predicted from the earlier ones. Popularity is that of the training data."
        )
    else:
        if layout.user is None:
            raise HeadraceError(
                f"Each row holds a whole session, history and all. Leave out {option('history')}."
            )
        if (shared := data.files & history.files) and not is_later_rank():
            _log.warning("%s is part of both the data and %s.", min(map(str, shared)), option("history"))
        baselines = fitted_to_history(recommender, layout, history)
        summary = (
            f"The items of each {layout.user} in {data.origin} are predicted from {history.origin}, "
            "to which the baselines are fitted."
        )
    read = {*layout.inputs.names, *slices.raw_names}
    events = data.dataset.select([name for name in data.dataset.schema.names if name in read])
    tally = TopKTally({MODEL: recommender, **baselines}, layout, slices, events.device)
    tally.add_all(user_cases(layout, events, None if history is None else history.dataset))
    results = tally.results()
    if "standard_errors" not in results:
        raise HeadraceError(
            f"No event of {data.origin} has both {layout.user!r} and {layout.item!r}, and counts as a target."
            " Check the file."
            if history
            else f"No user or session of {data.origin} has two events, so there is nothing to "
            f"predict from. Give the earlier events with {option('history')}."
        )
    if history and tally.later_histories and not is_later_rank():
        _log.warning(
            "For %s users, %s has events that are later than some of theirs in %s. The metrics may be better "
            "than the model will be in use.",
            f"{tally.later_histories:,}",
            history.origin,
            data.origin,
        )
    return results, summary
