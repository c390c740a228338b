"""The answers of a ranking model to a batch of requests, whose rows are scored in one call."""

from collections.abc import Hashable, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.errors import HeadraceError, unknown_column
from headrace.inference import Recommender
from headrace.models.features import declared_features
from headrace.ops.base import RowOp
from headrace.serving.errors import in_groups
from headrace.serving.messages import Row, RowsBody
from headrace.serving.rows import RowReader, json_values
from headrace.serving.snapshot import Snapshot
from headrace.tasks.family import ScoreOptions
from headrace.tasks.registry import family_of
from headrace.workflow import fitted_graph_of
from headrace.workflow.plan import steps_behind, values_behind

_ROW = "headrace_row"


class RowAnswers:
    """Answers /v1/score. `names` are the raw columns that the model reads."""

    def __init__(self, recommender: Recommender, reader: RowReader) -> None:
        plan = fitted_graph_of(recommender.workflow).plan_for(reader.schema)
        features = (declared_features(recommender.model) or plan.output_schema).names
        values = [plan.outputs[name] for name in features]
        stage_ends = [step.op for step in steps_behind(values, values_behind(values)) if step.ends_stage]
        self.names, self._reader = plan.needs(features), reader
        family, schema = family_of(recommender.model), plan.output_schema.select(features)
        self.score_names = family.scorer(
            recommender.workflow, recommender.model, schema, ScoreOptions()
        ).schema.names
        self._name_set = frozenset(self.names)
        self._can_batch = all(isinstance(op, RowOp) for op in stage_ends)
        self._may_drop_rows = self._can_batch and bool(stage_ends)

    def score(self, model: Snapshot, bodies: Sequence[RowsBody]) -> list[dict[str, Any] | Exception]:
        def key(body: RowsBody) -> Hashable:
            return self._names_in(body.rows) if self._can_batch else id(body)

        return in_groups(lambda group: self._score(model, group), bodies, key)

    def _names_in(self, rows: Sequence[Row]) -> frozenset[str]:
        if not rows or rows[0].keys() >= self._name_set:
            return self._name_set
        return self._name_set.intersection(chain(*rows))

    def _score(self, model: Snapshot, bodies: Sequence[RowsBody]) -> list[dict[str, Any]]:
        given, rows = self._names_in(bodies[0].rows), [row for body in bodies for row in body.rows]
        for name in self.names:
            if name not in given:
                where = "`rows`, and the model needs it (give null if it has no value)"
                raise unknown_column(name, dict.fromkeys(chain(*rows)), where)
        arrays = self._reader.arrays(rows, [name for name in self.names if name in given])
        table = self._aligned(model, arrays, len(rows)) if self._may_drop_rows else model.predict(arrays)
        columns = {
            "scores" if name == "score" else name: json_values(table[name]) for name in table.column_names
        }
        if len(bodies) == 1:
            return [{**columns, "model": model.id}]
        return [
            {**{name: values[start:stop] for name, values in columns.items()}, "model": model.id}
            for start, stop in pairwise(accumulate((len(body.rows) for body in bodies), initial=0))
        ]

    def _aligned(self, model: Snapshot, arrays: dict[str, pa.Array], rows: int) -> pa.Table:
        """With null for each row that the workflow drops, so that the others keep their places."""
        table = model.predict(arrays | {_ROW: pa.array(np.arange(rows))}, keep=[_ROW])
        origins, places = table[_ROW].to_numpy(), np.full(rows, -1)
        places[origins] = np.arange(len(origins))
        if np.count_nonzero(places >= 0) < len(origins):
            raise HeadraceError(
                "The model's workflow makes several rows of one of `rows`, which then has no single score. "
                "Give each row one value in the lists that it explodes."
            )
        return table.drop_columns(_ROW).take(pa.array(places, mask=places < 0))
