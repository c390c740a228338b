"""What a fitted workflow remembers of its raw columns of ids: which values it met, and how often."""

from functools import cached_property

import pyarrow as pa
import torch
from torch import Tensor

from headrace.models.item_ids import ItemIds
from headrace.ops import Categorify
from headrace.ops.vocabulary import Vocabulary
from headrace.workflow import Workflow, fitted_graph_of
from headrace.workflow.plan import Value


class KnownIds:
    """The vocabulary behind the workflow's `output`, which encodes the raw column `name`."""

    def __init__(
        self, workflow: Workflow, output: str, name: str, op: Categorify, vocabulary: Vocabulary
    ) -> None:
        self.output, self.name, self._op, self._vocabulary = output, name, op, vocabulary
        self.ids = ItemIds(workflow, output)

    @cached_property
    def counts(self) -> Tensor:
        """For each id, its rows in the fit. All are 0 if the vocabulary was given."""
        own = self._vocabulary
        if own.is_in_memory:
            counts = own.entries.tensor("count").cpu()
        else:
            counts = torch.tensor(own.to_arrow()["count"][: len(own)].to_numpy())
        return torch.cat([counts.new_zeros(self.ids.first_id), counts])

    @property
    def expected_unseen(self) -> float | None:
        """The share of new values among fresh rows that are like those of the fit, if the counts tell."""
        rate = self._op.expected_unseen_rate(self._vocabulary)
        return rate if rate < 1 else None

    def are_new(self, values: pa.Array | pa.ChunkedArray) -> Tensor:
        """Whether each is null, or was absent from the fit or too rare there to get an id."""
        ids = self.ids.ids_of(values).long()
        return self.counts[ids] == 0 if self._has_counts else ids < self.ids.first_id

    @cached_property
    def _has_counts(self) -> bool:
        return bool(self.counts.any())


def known_ids(workflow: Workflow, only: str | None = None) -> dict[str, KnownIds]:
    """By name, the raw columns that Categorify encodes as they are, for any output or `only` that one."""
    found: dict[str, KnownIds] = {}
    for output, value in fitted_graph_of(workflow).plan_for(workflow.input_schema).outputs.items():
        encoded = value.origin
        step = encoded.step if only in (None, output) else None
        if step is not None and isinstance(step.op, Categorify) and len(step.state.dtypes) == 1:
            for source in step.inputs:
                if source.name == encoded.name and (name := raw_name(source)) and name not in found:
                    found[name] = KnownIds(workflow, output, name, step.op, step.state)
    return found


def raw_name(value: Value) -> str | None:
    """The raw column whose values it holds unchanged, if there is one."""
    return value.origin.name if value.origin.step is None else None
