"""A shuffle of all the rows: an exchange whose key is a hash of each row's number."""

import hashlib
from functools import partial

from torch import Tensor

from headrace.execution.exchange import Exchange
from headrace.execution.executor import Executor
from headrace.execution.passes import SourceColumns
from headrace.execution.row_keys import ROW_KEY, WithRowKey, in_row_key_order
from headrace.io.source import Source
from headrace.kernels.hashing import Keys
from headrace.table.keys import buckets

# SplitMix64's step, which the hash behind `buckets` is made for.
_STEP = 0x9E3779B97F4A7C15 - (1 << 64)
_DRAWS = 1 << 62


def shuffled(executor: Executor, columns: SourceColumns, seed: int) -> Source:
    """The rows in an order that depends only on their number and on `seed`."""
    start = int.from_bytes(hashlib.sha256(str(seed).encode()).digest()[:8], signed=True)
    drawn = WithRowKey(columns.source, columns.schema, partial(_draws, start))
    label = f"shuffle(seed={seed})"
    exchange = Exchange(label, [ROW_KEY.name], 1, False, columns.schema, in_row_key_order, takes_parts=False)
    return executor.exchange(exchange, SourceColumns(drawn, drawn.schema.names, columns.kept))


def _draws(start: int, rows: Tensor) -> Tensor:
    return buckets(Keys(rows * _STEP + start), _DRAWS)
