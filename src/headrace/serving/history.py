"""The events of `--history`, held in memory and found by their user."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.dataset import Dataset
from headrace.errors import unknown_column
from headrace.runtime.device import CPU
from headrace.serving.rows import RowReader, text_keys
from headrace.table.arrow import from_arrow
from headrace.table.lookup import RowIndex


def read_history(
    events: Dataset, reader: RowReader, names: Sequence[str], optional: Sequence[str]
) -> pa.Table:
    """The columns `names`, in the types of requests. Those of `optional` that it lacks are left out."""
    for name in names:
        if name not in events.schema and name not in optional:
            raise unknown_column(name, events.schema.names, "--history, and the model needs it")
    table = events.select([name for name in names if name in events.schema]).to_arrow()
    return pa.table(
        {
            name: column if reader.schema[name].is_list else reader.converted(name, column.combine_chunks())
            for name, column in zip(table.column_names, table.columns, strict=True)
        }
    )


class UserHistories:
    """A table of events with an index on its column `user`. It never changes, so threads may share it."""

    def __init__(self, events: pa.Table, user: str) -> None:
        events = events.filter(events[user].is_valid())
        users = pc.dictionary_encode(text_keys(events[user].combine_chunks()))
        codes = users.indices.to_numpy()
        self._events = events.drop_columns(user).take(np.argsort(codes, kind="stable")).combine_chunks()
        self._offsets = np.append(0, np.bincount(codes).cumsum())
        self._index = RowIndex([from_arrow(users.dictionary, CPU)])

    def of(self, users: pa.Array) -> tuple[pa.Table, np.ndarray]:
        """The events of these `text_keys`, end to end in the table's order, and how many each has."""
        found = self._index.find([from_arrow(users, CPU)]).numpy()
        starts = self._offsets[found]
        counts = np.where(found >= 0, self._offsets[found + 1] - starts, 0)
        rows = np.repeat(starts - counts.cumsum() + counts, counts) + np.arange(counts.sum())
        return self._events.take(rows), counts
