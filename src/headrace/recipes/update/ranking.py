"""The update of a ranking model, with one target or several."""

from dataclasses import replace
from typing import Any

import pyarrow as pa
import torch
from torch import nn

from headrace import ops
from headrace.dataset import Dataset, dataset_of, lazy_table_of
from headrace.inference import Recommender
from headrace.io.views import Chained
from headrace.metrics import Metrics
from headrace.models import MMoE
from headrace.models.scoring import unwrapped
from headrace.ops.graph import Apply, Node
from headrace.recipes.past import EXAMPLES, max_examples, sample_of
from headrace.recipes.ranking.later_rows import observed_rows, sampler_for, with_logged_items
from headrace.recipes.ranking.workflow_fit import MAX_EVENTS_KEPT_WHOLE
from headrace.recipes.splits import Split
from headrace.recipes.update.items import with_joined_rows
from headrace.recipes.update.step import Update, check_has_columns
from headrace.reporting.results import log_line
from headrace.schema import Tags
from headrace.tasks.hyperparameters import Choices
from headrace.tasks.multi_task import summarise_targets
from headrace.tasks.ranking import count_positives, default_hyperparameters
from headrace.workflow import Workflow, fitted_graph_of
from headrace.workflow.advancing import advance
from headrace.workflow.fitted_graph import FittedGraph
from headrace.workflow.graph_edits import rewritten
from headrace.workflow.workflow import with_states

_EPOCHS, _RATE_SHARE = 1, 0.5
# However small an update is, it renews this share of the sample, or else the same rows would be memorised.
_MIN_RENEWED_SHARE = 0.1


def usable_rows(old: Recommender, raw: Split) -> Split:
    """The rows as training took them, before any negatives, once their targets are known to do."""
    rows, model = observed_rows(old, raw), unwrapped(old.model)
    inputs = old.workflow.input_schema
    check_has_columns(rows, inputs.names)
    targets = old.workflow.output_schema.tagged(Tags.TARGET).names
    # A workflow of the user's own may compute its targets. The Trainer checks those.
    if old.provenance is not None and isinstance(model, MMoE):
        summarise_targets(rows.dataset, model.targets, rows.origin)
    elif old.provenance is not None:
        count_positives(rows.dataset, targets[0], rows.origin)
    return rows


def updated_ranking(old: Recommender, new: Update) -> Recommender:
    stocked, raw = with_joined_rows(old, new), new.rows
    if (sampler := sampler_for(old, raw, new.seed)) is not None:
        stocked, raw = with_logged_items(stocked, raw, sampler), sampler.sampled(raw)
    is_long = old.provenance is not None and new.learnt + new.rows.dataset.num_rows > MAX_EVENTS_KEPT_WHOLE
    workflows = advance(_keeping_less(stocked.workflow) if is_long else stocked.workflow, raw.dataset)
    rows, kept = workflows.for_training.transform(raw.dataset), old.parts.get(EXAMPLES)
    assert kept is None or isinstance(kept, pa.Table)
    model = new.grown(old.model, rows.schema)
    rows = rows.select(
        [each.name for each in rows.schema if each.name in model.schema or Tags.TARGET in each.tags]
    )
    _start_as_unseen(model, old.workflow)
    metrics = train_ranker_on(model, rows, kept, new)
    result = Recommender(workflows.after, model, metrics=metrics, catalogue=stocked.catalogue)
    result.parts = {**stocked.parts, EXAMPLES: _renewed(kept, rows, new)}
    return result


def train_ranker_on(model: nn.Module, rows: Dataset, kept: pa.Table | None, new: Update) -> Metrics:
    """Train a grown model on the encoded `rows`, and on as many of the `kept` ones."""
    if kept is not None:
        count = min(len(kept), rows.num_rows)
        log_line(f"Replaying {count:,} earlier rows beside them.")
        earlier = _in_types_of(rows, sample_of(new.dataset(kept), count, new.seed))
        own, added = lazy_table_of(rows), lazy_table_of(new.dataset(earlier))
        rows = dataset_of(own.with_source(own.schema, lambda: Chained(own.source, added.source)))
    # The tables keep the rate of one fit on all the rows, so that a new id learns as fast as the others did.
    usual = default_hyperparameters(rows.num_rows + new.learnt, Choices(), validated=False, rows_that_fit=1)
    rate = usual.table_learning_rate
    return new.fine_tune(model, rows, epochs=_EPOCHS, rate_share=_RATE_SHARE, table_learning_rate=rate)


def _keeping_less(workflow: Workflow) -> Workflow:
    """Training on a short log saves every event. That would make each update cost more than the last."""

    def change(node: Node) -> Node:
        if not (isinstance(node, Apply) and getattr(node.op, "keep_all", False)):
            return node
        return replace(node, op=replace(node.op, keep_all=False))

    fitted = fitted_graph_of(workflow)
    graph = rewritten(fitted.graph, change)
    return with_states(
        FittedGraph(graph, fitted.inputs, fitted.states, fitted.text_settings, fitted.captured), {}
    )


def _in_types_of(rows: Dataset, kept: pa.Table) -> pa.Table:
    """A label or a weight may have come as integers on one day, and as floats on another."""
    return kept.select(rows.schema.names).cast(rows.schema.to_arrow(), safe=False)


def _renewed(kept: pa.Table | None, rows: Dataset, new: Update) -> pa.Table:
    size = max_examples(rows)
    if kept is None:
        return sample_of(rows, size, new.seed)
    given = new.rows.dataset.num_rows
    share = max(_MIN_RENEWED_SHARE, given / (given + new.learnt))
    added = sample_of(rows, max(size - len(kept), round(share * size), 1), new.seed)
    staying = sample_of(new.dataset(kept), max(1, size - len(added)), new.seed + 1)
    return pa.concat_tables([_in_types_of(rows, staying), added])


@torch.no_grad()
def _start_as_unseen(model: Any, earlier: Workflow) -> None:
    """Give each new id the row that its value had until now, so that growing alone changes no score."""
    if getattr(model, "embedding", None) is None:
        return
    outputs, table = fitted_graph_of(earlier).plan_for(earlier.input_schema).outputs, model.embedding.table
    for name, run in model.embedding.shape.runs.items():
        step, known = outputs[name].origin.step, outputs[name].schema.cardinality or 0
        if step is not None and isinstance(step.op, ops.Categorify):
            layout = step.op.id_layout(step.state)
            unseen = run.start + layout.unseen_id
            table.weight[run.start + known : run.stop] = table.weight[unseen : unseen + layout.buckets].mean(
                0
            )
