"""Popularity: the baseline that recommends the same items to everyone."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from headrace.kernels.cooccurrence import SparseRows
from headrace.models.retrieval.baseline import Baseline

_BYTES_PER_ID = 24


class Popularity(Baseline):
    """Recommends the items that the most users have had. Without repeats or weights, a score is their number.

    Args:
        schema: It has a list of item ids for each user.
        item: That list. By default the one tagged "item_id", or the only categorical list.
        weight: A list with a weight for each event.
        exclude_seen: Whether recommendations leave out what a history already has, unless told.

    >>> import pyarrow as pa
    >>> import headrace as hr
    >>> users = pa.table({"item": [["tent", "gas"], ["stove", "gas"], ["gas", "tent"]]})
    >>> workflow = hr.Workflow(["item"] >> hr.ops.Categorify())
    >>> rows = workflow.fit_transform(hr.Dataset(users))
    >>> model = Popularity(rows.schema)
    >>> _ = hr.Trainer(model).fit(rows)
    >>> hr.Recommender(workflow, model).predict(users[:1], top_k=2).to_pylist()
    [{'items': ['gas', 'tent'], 'scores': [3.0, 2.0]}]
    """

    title = "Popularity"
    limit = f"It takes {_BYTES_PER_ID} bytes for each item. Keep only the items that may be recommended"

    def needed_bytes(self, entries: int, items: int, settings: Mapping[str, Any]) -> int:
        return _BYTES_PER_ID * len(self.popularity)

    def _candidates(self, rows: SparseRows, popular: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
        ids = popular.sort().values[None]
        return ids, self.popularity[ids].repeat(rows.num_rows, 1)
