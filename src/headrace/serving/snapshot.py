"""A Snapshot: one model with the posted items and events of one moment, which answers a whole batch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from headrace.inference import Recommender
from headrace.inference.recommender import predict_arrays
from headrace.workflow.plan import States


class Snapshot(NamedTuple):
    """`id` names the saved model. `states` replace those of its workflow's temporal ops."""

    recommender: Recommender
    id: str
    states: States | None = None

    def predict(self, arrays: Mapping[str, pa.Array], **options: Any) -> pa.Table:
        rows = len(next(iter(arrays.values())))
        return predict_arrays(self.recommender, arrays, rows, states=self.states, **options)
