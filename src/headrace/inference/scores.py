"""Scores as a lazy Dataset, so that they stream through the same passes and writers as any column."""

from collections.abc import Sequence

import pyarrow as pa
import torch
from torch import Tensor, nn

from headrace.dataset import Dataset
from headrace.errors import HeadraceError, unknown_column
from headrace.loader import Batch
from headrace.loader.batching import Batcher
from headrace.models.scoring import logits_of, scoring_rows
from headrace.runtime.device import synchronize
from headrace.schema import ColumnSchema, Schema
from headrace.table import Numbers, Table
from headrace.workflow import Workflow
from headrace.workflow.evaluation import outputs_of

SCORE = "score"


def scored(
    raw: Dataset, workflow: Workflow, model: nn.Module, features: Schema, keep: Sequence[str]
) -> Dataset:
    """The `keep` columns of `raw`, untouched, and each row's probability. `model` is on `raw`'s device."""
    kept = raw.select(keep).schema
    if SCORE in kept:
        raise HeadraceError(
            f"The column {SCORE!r} cannot be kept: the predictions have that name. Rename it."
        )
    plan = workflow._plan_for(raw.schema)
    inputs = plan.needs(features.names)
    for name in inputs:
        if name not in raw.schema:
            raise unknown_column(name, raw.schema.names, "the data, and the model needs it")
    batcher = Batcher(plan.output_schema.select(features.names))
    step = scoring_rows(len(features), raw.device, raw.memory_limit)

    def needs(names: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(each for name in names for each in (inputs if name == SCORE else [name])))

    def score(table: Table) -> Numbers:
        batch = batcher.batch(outputs_of(plan, table, features.names))
        return Numbers(pa.float32(), _probabilities(model, batch, step, table.device))

    def compute(table: Table, names: Sequence[str]) -> Table:
        columns = {name: score(table) if name == SCORE else table[name] for name in names}
        return Table(columns, table.num_rows, table.device)

    # The weights were written on this thread's stream, and will be read on the workers'.
    synchronize(raw.device)
    return raw.derive(Schema([*kept, ColumnSchema(SCORE, pa.float32())]), needs, compute)


@torch.no_grad()  # It belongs to the thread, so it is set here, in the worker.
def _probabilities(model: nn.Module, batch: Batch, step: int, device: torch.device) -> Tensor:
    scores = torch.empty(batch.num_rows, dtype=torch.float32, device=device)
    for start in range(0, batch.num_rows, step):
        stop = min(start + step, batch.num_rows)
        torch.sigmoid(logits_of(model, batch.slice(start, stop)), out=scores[start:stop])
    return scores
