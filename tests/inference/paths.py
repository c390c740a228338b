"""Switches between the paths that a prediction can take, so that tests can compare them."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from headrace.inference import predictor
from headrace.loader import recording, replay
from headrace.models import top_k
from headrace.models.next_item import model, transformer
from headrace.models.next_item import top_k as item_search
from headrace.ops import ids
from headrace.table import groups, ordering

_MODEL_SHORTCUTS = [
    (recording, "MAX_ROWS"),
    (model, "FEW_SESSIONS"),
    (transformer, "FEW_SESSIONS"),
    (ids, "_FEW_VALUES"),
    (item_search, "_FEW_SESSIONS"),
    (top_k, "_MAX_INSERTED_K"),
    (top_k, "_MAX_UNSEARCHED_SCORES"),
]
_OTHER_SHORTCUTS = [
    (predictor, "MAX_FRAME_ROWS"),
    (ordering, "_FEW_ROWS"),
    (groups, "_FEW_ROWS"),
    (transformer, "_MAX_COPIES"),
]
_WAITING = {"nonzero", "_local_scalar_dense", "_unique2", "masked_select", "repeat_interleave", "isin"}


@contextmanager
def _without(shortcuts):
    with ExitStack() as stack:
        for module, limit in shortcuts:
            stack.enter_context(mock.patch.object(module, limit, -1))
        yield


def batch_path():
    """Even one row is read as a Dataset, and scored as a row of a large batch is."""
    return _without(_MODEL_SHORTCUTS + _OTHER_SHORTCUTS)


class _NoWaiting(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        assert name not in _WAITING, f"{name} would wait for a GPU"
        if name in ("index", "index_put_"):
            assert all(each is None or each.dtype != torch.bool for each in args[1])
        return function(*args, **kwargs or {})


class _Rerun:
    """Stands in for a CUDA graph on the CPU: it does the same work again, into the same outputs."""

    def __init__(self, work):
        self._work = work
        with _NoWaiting():
            self.outputs = work()

    def replay(self):
        for output, value in zip(self.outputs, self._work(), strict=True):
            output.copy_(value)


def _reruns(work, device, sibling):
    work()
    graph = _Rerun(work)
    return graph, graph.outputs


@contextmanager
def graphs_on(device):
    """Graphs are captured at once. It gives a mock that counts them."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(replay, _CALLS_BEFORE_CAPTURE=0, _DEVICE_TYPE=device.type))
        if device.type == "cpu":
            stack.enter_context(_without(_MODEL_SHORTCUTS))
        capture = _reruns if device.type == "cpu" else replay._captured
        yield stack.enter_context(mock.patch.object(replay, "_captured", side_effect=capture))
