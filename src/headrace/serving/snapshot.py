"""A Snapshot: one model with the posted items and events of one moment, which answers a whole batch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from headrace.inference import Recommender


class Snapshot(NamedTuple):
    """`id` names the saved model."""

    recommender: Recommender
    id: str

    def predict(self, arrays: Mapping[str, pa.Array], **options: Any) -> pa.Table:
        return self.recommender.predict(pa.table(arrays), **options)
