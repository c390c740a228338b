"""A stand-in for CUDA graphs on the CPU, which records PyTorch's operations once and replays them.

Like a graph it runs no Python in a replay, keeps every tensor where it is, changes nothing while it records,
and refuses a collective or a value read on the host. A graph would read freed memory if a tensor that it uses
were dropped, so that is refused too.
"""

import weakref
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from headrace.loader.slot import BatchSlot
from headrace.training import graphs


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten, self.used = [], [], []

    @classmethod
    def _should_skip_dynamo(cls):
        """Skipping it would import it, which takes seconds."""
        return False

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        keywords = keywords or {}
        assert operation.namespace != "c10d", operation
        assert operation is not torch.ops.aten._local_scalar_dense.default
        self.used += [weakref.ref(each) for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
        if operation.is_view or torch.Tag.inplace_view in operation.tags:
            return operation(*arguments, **keywords)
        for place, each in enumerate(operation._schema.arguments):
            if each.is_write:
                given = arguments[place] if place < len(arguments) else keywords.get(each.name)
                self.overwritten += [(part, part.clone()) for part in memory_of(given)]
        result = operation(*arguments, **keywords)
        inputs = tree_map_only(torch.Tensor, torch.Tensor.detach, (arguments, keywords))
        self.calls.append((operation, *inputs, memory_of(result)))
        return result

    @torch.no_grad()
    def replay(self):
        assert all(each() is not None for each in self.used)
        for operation, arguments, keywords, outputs in self.calls:
            for output, result in zip(outputs, memory_of(operation(*arguments, **keywords)), strict=True):
                assert output.shape == result.shape, operation
                if output.data_ptr() != result.data_ptr():
                    output.copy_(result)


def memory_of(values):
    tensors = [each.detach() for each in tree_leaves(values) if isinstance(each, torch.Tensor)]
    return [
        part for each in tensors for part in ((each._indices(), each._values()) if each.is_sparse else [each])
    ]


def filled_slot(batch, slack):
    """A recording computes, where a capture does not, so the ids must be real ones."""
    slot = BatchSlot(batch, slack)
    slot.fill(batch)
    return slot


def record(work, device, sibling):
    with RecordedGraph() as graph:
        result = work()
    graph.used = [each for each in graph.used if each() is not None]
    for tensor, before in reversed(graph.overwritten):
        tensor.copy_(before)
    return graph, result


@contextmanager
def counting_replays(device):
    """Fits within it use graphs, real ones on a GPU. It gives a list with the graph of each replay."""
    replays = []
    kind = torch.cuda.CUDAGraph if device.type == "cuda" else RecordedGraph
    replay = kind.replay
    with ExitStack() as stack:
        stack.enter_context(
            patch.object(kind, "replay", lambda graph: (replay(graph), replays.append(graph)))
        )
        if device.type == "cpu":
            stack.enter_context(patch.multiple(graphs, capture=record, BatchSlot=filled_slot))
            stack.enter_context(patch("headrace.training.step.has_graphs", lambda device: True))
        yield replays
