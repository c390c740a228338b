"""The update of a ranking model, with one target or several."""

from dataclasses import replace
from typing import Any

import pyarrow as pa
import torch
from torch import nn

from headrace import ops
from headrace.dataset import Dataset, dataset_of, lazy_table_of
from headrace.errors import HeadraceError
from headrace.inference import Recommender
from headrace.io.views import Chained
from headrace.metrics import Metrics
from headrace.recipes.arguments import option
from headrace.recipes.past import EXAMPLES, max_examples, sample_of
from headrace.recipes.splits import Split
from headrace.recipes.update.step import Update
from headrace.reporting.results import log_line
from headrace.tasks.hyperparameters import Choices
from headrace.tasks.ranking import default_hyperparameters
from headrace.workflow import Workflow, fitted_graph_of
from headrace.workflow.advancing import advance

_EPOCHS, _RATE_SHARE = 1, 0.5
# However small an update is, it renews this share of the sample, or else the same rows would be memorised.
_MIN_RENEWED_SHARE = 0.1


def labelled_rows(old: Recommender, raw: Split) -> Split:
    return replace(raw, dataset=raw.dataset.select(old.workflow.input_schema.names))


def updated_ranking(old: Recommender, new: Update) -> Recommender:
    if new.items is not None:
        raise HeadraceError(f"The model has no table of items. Leave out {option('items')}.")
    workflows = advance(old.workflow, new.rows.dataset)
    rows = workflows.for_training.transform(new.rows.dataset)
    kept = old.parts.get(EXAMPLES)
    assert kept is None or isinstance(kept, pa.Table)
    model = new.grown(old.model, rows.schema)
    _start_as_unseen(model, old.workflow)
    metrics = train_ranker_on(model, rows, kept, new)
    result = Recommender(workflows.after, model, metrics=metrics, catalogue=old.catalogue)
    result.parts = {EXAMPLES: _renewed(kept, rows, new)}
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
