"""One step of training on several ranks.

    forward and backward passes, which leave the dense gradients in buckets        a CUDA graph
    all-gather of the replicated tables' gradients, then all-reduce of the buckets
    the tables' update, while the buckets travel                                   a CUDA graph
    clipping, AdamW and the moving average                                         a CUDA graph

No graph holds a collective. So each rank captures, replays or launches a step as its own batch allows, and
all still make the same collectives in the same order.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.distributed.collectives import all_reduce, start_all_reduce
from headrace.kernels.adagrad import RowGradients
from headrace.loader import Batch
from headrace.tasks.family import Task
from headrace.tasks.hyperparameters import Hyperparameters
from headrace.training.graphs import GraphedCalls, GraphedStep
from headrace.training.parallel.parallelism import Parallelism
from headrace.training.step import TrainStep
from headrace.training.table_gather import OwnGradients, TableGather

# PyTorch's fused kernels are slower on a tensor whose address is not a multiple of this many numbers.
_ALIGNMENT = 8


class _Gradients(NamedTuple):
    """What a rank's backward passes leave outside the buckets, and whether they used all that is in them."""

    tables: dict[str, OwnGradients]
    table_shards: dict[str, RowGradients]
    dense_shards: dict[str, Tensor]
    uses_all: bool


class DistributedStep(TrainStep):
    """The TrainStep of one rank among several, which sums gradients over the ranks.

    Under NCCL the host waits for the device only on a rank that left a parameter unused.
    """

    def __init__(
        self, task: Task, parallelism: Parallelism, hyperparameters: Hyperparameters, device: torch.device
    ) -> None:
        super().__init__(task, parallelism, hyperparameters, device)
        self._sharded = parallelism.sharded_rows().keys()
        tables = parallelism.table_state().items()
        self._gather = TableGather({name: each.dtype for name, each in tables if name not in self._sharded})
        replicated = {name: each for name, each in self._dense.items() if name not in self._sharded}
        # Each head's targets and each parameter's users travel with the gradients, in no further collective.
        counters = self._head_weights, self._head_weights.new_empty(len(replicated))
        self._buckets, (self._targets, self._users, *views) = _bucketed([*counters, *replicated.values()])
        self._summed = dict(zip(replicated, views, strict=True))
        self._shares = self._head_weights.clone()

    def __call__(self, *batches: Batch) -> None:
        self._run_with(self._backward, None, *batches)

    def graphed(self) -> Callable[..., None]:
        if not self._is_capturable:
            return self
        return partial(self._run_with, GraphedStep(self._backward, self.device), GraphedCalls(self.device))

    def _run_with(
        self, backward: Callable[..., _Gradients], graphs: GraphedCalls | None, *batches: Batch
    ) -> None:
        if len(self._shares) > 1:  # A single head's share does not depend on its count.
            self._shares.copy_(self._divisor_and_shares(all_reduce(self._target_counts(batches)))[1])
        own = backward(*batches)

        wait_for_tables = self._gather.start(own.tables)
        reductions = [start_all_reduce(bucket) for bucket in self._buckets]
        tables = wait_for_tables()
        if graphs is not None and tables.messages and self.device.type == "cuda":
            graphs.run(tables.place, lambda: self._parallelism.step_tables(tables.gradients()))
        else:
            self._parallelism.step_tables(tables.gradients() | own.table_shards)
        for wait in reductions:
            wait()

        # A parameter that no rank used is left out, so that AdamW does not decay it.
        used = self._summed if own.uses_all else dict(compress(self._summed.items(), self._users.tolist()))
        if graphs is not None and len(used) == len(self._dense):
            graphs.run("dense", partial(self._update, self._summed))
        else:
            self._update(used | own.dense_shards)

    def _backward(self, *batches: Batch) -> _Gradients:
        self._targets.copy_(self._target_counts(batches))
        gradients = self._dense_gradients(batches, self._shares)
        self._users.fill_(1)
        for index, (name, view) in enumerate(self._summed.items()):
            if name not in gradients:
                view.zero_()
                self._users[index].zero_()
        if used := [name for name in self._summed if name in gradients]:
            torch._foreach_copy_([self._summed[name] for name in used], list(map(gradients.pop, used)))
        tables = self._parallelism.take_table_gradients()
        shards = {name: each for name, each in tables.items() if name in self._sharded}
        return _Gradients(self._gather.prepared(tables), shards, gradients, len(used) == len(self._summed))

    def _update(self, gradients: Mapping[str, Tensor]) -> None:
        self._counts += self._targets
        self._update_dense(gradients, self._targets[0].clamp(min=1))

    def _norm_of(self, gradients: Mapping[str, Tensor]) -> Tensor:
        shards = {name: each for name, each in gradients.items() if name in self._sharded}
        norm = super()._norm_of({name: each for name, each in gradients.items() if name not in shards})
        return (norm.square() + all_reduce(super()._norm_of(shards).square())).sqrt() if shards else norm


def _bucketed(tensors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """A flat bucket for each type, and for each tensor a view of its bucket with the same layout."""
    starts, lengths = [], defaultdict[torch.dtype, int](int)
    for tensor in tensors:
        starts.append(lengths[tensor.dtype])
        lengths[tensor.dtype] += -(-tensor.numel() // _ALIGNMENT) * _ALIGNMENT
    buckets = {dtype: tensors[0].new_zeros(length, dtype=dtype) for dtype, length in lengths.items()}
    return list(buckets.values()), [
        buckets[each.dtype].as_strided(each.shape, torch.empty_like(each, device="meta").stride(), start)
        for each, start in zip(tensors, starts, strict=True)
    ]
