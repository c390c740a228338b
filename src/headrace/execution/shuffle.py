"""A shuffle of all the rows: an exchange whose key is a hash of each row's number."""

import hashlib
from functools import partial

from torch import Tensor

from headrace.execution.exchange import Exchange, exchanged
from headrace.execution.passes import Pass
from headrace.execution.row_keys import ROW_KEY, WithRowKey, in_row_key_order
from headrace.formats.source import Source
from headrace.kernels.hashing import Keys
from headrace.schema import Schema
from headrace.table.keys import buckets

# SplitMix64's step, which the hash behind `buckets` is made for.
_STEP = 0x9E3779B97F4A7C15 - (1 << 64)
_DRAWS = 1 << 62


def shuffled(source: Source, scan: Pass, seed: int) -> Source:
    """The columns that `scan` reads, in an order that depends only on the number of rows and on `seed`.

    It closes `scan`, which is a pass over all of `source`.
    """
    exchange, drawn = shuffling(source, scan.schema, seed)
    with scan:
        return exchanged(exchange, drawn, scan.of_view(drawn))


def shuffling(source: Source, columns: Schema, seed: int) -> tuple[Exchange, Source]:
    """The exchange that shuffles, and the source that it takes."""
    start = int.from_bytes(hashlib.sha256(str(seed).encode()).digest()[:8], signed=True)
    drawn = WithRowKey(source, columns, partial(_draws, start))
    label = f"shuffle(seed={seed})"
    exchange = Exchange(label, [ROW_KEY.name], 1, False, columns, in_row_key_order, takes_parts=False)
    return exchange, drawn


def _draws(start: int, rows: Tensor) -> Tensor:
    return buckets(Keys(rows * _STEP + start), _DRAWS)
