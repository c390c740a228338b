"""The ops that give each row something of its key's past, as of the row's own time."""

from headrace.ops.temporal.base import TemporalOp
from headrace.ops.temporal.history import History, SinceLast
from headrace.ops.temporal.join_as_of import JoinAsOf
from headrace.ops.temporal.rolling import Rolling

__all__ = ["History", "JoinAsOf", "Rolling", "SinceLast", "TemporalOp"]
