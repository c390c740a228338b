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
from headrace.ops.temporal import TemporalOp
from headrace.ops.temporal.past import Given
from headrace.serving.errors import in_groups
from headrace.serving.messages import Row, RowsBody
from headrace.serving.recent_events import RecentEvents
from headrace.serving.rows import RowReader, json_values
from headrace.serving.snapshot import Snapshot
from headrace.tasks.family import ScoreOptions
from headrace.tasks.registry import family_of
from headrace.workflow import fitted_graph_of
from headrace.workflow.plan import steps_behind, values_behind
from headrace.workflow.temporal import states_for

_ROW = "headrace_row"


class RowAnswers:
    """Answers /v1/score. `names` are the raw columns that each request needs.

    With temporal ops, `recent` is their past. The rows of one request may then be each other's events, as
    they are in `predict`, but never those of another request.
    """

    def __init__(self, recommender: Recommender, reader: RowReader, recent: RecentEvents | None) -> None:
        self._fitted, self._reader, self._recent = fitted_graph_of(recommender.workflow), reader, recent
        self._of_events = [] if recent is None else recent.aggregated
        plan = self._fitted.plan_for(reader.schema.excluding_by_name(self._of_events))
        features = declared_features(recommender.model) or plan.output_schema
        self.names = plan.needs(features.names)
        scorer = family_of(recommender.model).scorer(
            recommender.workflow, recommender.model, features, ScoreOptions()
        )
        self.score_names, self._name_set = scorer.schema.names, frozenset(self.names)
        values = [plan.outputs[name] for name in features.names]
        stage_ends = [step.op for step in steps_behind(values, values_behind(values)) if step.ends_stage]
        self._can_batch = all(isinstance(op, RowOp | TemporalOp) for op in stage_ends)
        self._may_drop_rows = self._can_batch and any(isinstance(op, RowOp) for op in stage_ends)

    def score(self, model: Snapshot, bodies: Sequence[RowsBody]) -> list[dict[str, Any] | Exception]:
        def key(body: RowsBody) -> Hashable:
            return None if self._can_batch and self._is_one_moment(body.rows) else id(body)

        return in_groups(lambda group: self._score(model, group), bodies, key)

    def try_events(self, model: Snapshot, events: Sequence[Row]) -> None:
        """Raise if the model refuses any of these events."""
        assert self._recent is not None
        self._recent.try_events(events)

    def _is_one_moment(self, rows: Sequence[Row]) -> bool:
        """Then none is in the past of another."""
        times = () if self._recent is None else self._recent.times
        return all(row.get(name) == rows[0].get(name) for name in times for row in rows)

    def _check_columns(self, rows: Sequence[Row]) -> None:
        if rows and not rows[0].keys() >= self._name_set:
            given = dict.fromkeys(chain(*rows))
            for name in self.names:
                if name not in given:
                    raise unknown_column(
                        name, given, "`rows`, and the model needs it (give null for no value)"
                    )

    def _score(self, model: Snapshot, bodies: Sequence[RowsBody]) -> list[dict[str, Any]]:
        for body in bodies:
            self._check_columns(body.rows)
        rows = [row for body in bodies for row in body.rows]
        arrays = self._reader.arrays(rows, self.names)
        if self._recent is not None:
            given: Given = "queries"
            if not self._is_one_moment(bodies[0].rows):
                others = [name for name in self._of_events if name not in arrays]
                arrays |= self._reader.arrays(
                    rows, [name for name in others if any(name in row for row in rows)]
                )
                given = "new" if self._recent.are_new(arrays[self._recent.times[0]]) else "any"
            model = model._replace(states=states_for(self._fitted, given, model.states))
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
