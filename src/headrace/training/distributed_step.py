"""One step of training on several ranks.

    forward and backward passes, which leave the dense gradients in buckets        a CUDA graph
    all-gather of the replicated tables' gradients, then all-reduce of the buckets
    the tables' update, while the buckets travel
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

from headrace.distributed.collectives import all_gather_ints, all_reduce, start_all_gather, start_all_reduce
from headrace.distributed.world import current_world
from headrace.kernels.adagrad import RowGradients
from headrace.loader import Batch
from headrace.tasks.family import Task
from headrace.tasks.hyperparameters import Hyperparameters
from headrace.training.graphs import GraphedCall, GraphedStep
from headrace.training.parallel.parallelism import Parallelism
from headrace.training.step import TrainStep

# PyTorch's fused kernels are slower on a tensor whose address is not a multiple of this many numbers.
_ALIGNMENT = 8


class _Gradients(NamedTuple):
    """What a rank's backward passes leave outside the buckets, and whether they used all that is in them."""

    tables: dict[str, RowGradients]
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
        self._table_types = {
            name: squares.dtype
            for name, squares in parallelism.table_state().items()
            if name not in self._sharded
        }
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
        update_all = GraphedCall(partial(self._update, self._summed), self.device)
        return partial(self._run_with, GraphedStep(self._backward, self.device), update_all)

    def _run_with(
        self, backward: Callable[..., _Gradients], update_all: GraphedCall | None, *batches: Batch
    ) -> None:
        if len(self._shares) > 1:  # A single head's share does not depend on its count.
            self._shares.copy_(self._divisor_and_shares(all_reduce(self._target_counts(batches)))[1])
        own = backward(*batches)

        gathers = start_gathering(own.tables, self._table_types)
        reductions = [start_all_reduce(bucket) for bucket in self._buckets]
        self._parallelism.step_tables(own.tables | {name: wait() for name, wait in gathers.items()})
        for wait in reductions:
            wait()

        # A parameter that no rank used is left out, so that AdamW does not decay it.
        used = self._summed if own.uses_all else dict(compress(self._summed.items(), self._users.tolist()))
        if update_all is not None and len(used) == len(self._dense):
            update_all()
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
        return _Gradients(self._parallelism.take_table_gradients(), gradients, len(used) == len(self._summed))

    def _update(self, gradients: Mapping[str, Tensor]) -> None:
        self._counts += self._targets
        self._update_dense(gradients, self._targets[0].clamp(min=1))

    def _norm_of(self, gradients: Mapping[str, Tensor]) -> Tensor:
        shards = {name: each for name, each in gradients.items() if name in self._sharded}
        norm = super()._norm_of({name: each for name, each in gradients.items() if name not in shards})
        return (norm.square() + all_reduce(super()._norm_of(shards).square())).sqrt() if shards else norm


class _Size(NamedTuple):
    """The size of a table's gradient. It travels as bfloat16 unless that of some rank `is_wider`."""

    uses: int
    values: int
    is_wider: int

    @classmethod
    def of(cls, gradients: RowGradients) -> "_Size":
        rows, values, _ = gradients
        return cls(len(rows), len(values), len(values) > 0 and values.dtype != torch.bfloat16)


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


def start_gathering(
    gradients: Mapping[str, RowGradients], dtypes: Mapping[str, torch.dtype]
) -> dict[str, Callable[[], RowGradients]]:
    """For each table in `dtypes`, a function that waits for the gradients of all ranks and gives them.

    The hosts know the sizes, and tell each other while the devices still compute the values.
    """
    if not dtypes:
        return {}
    own = {name: _compacted(gradients[name], dtype) for name, dtype in dtypes.items()}
    sizes = all_gather_ints([_Size.of(each) for each in own.values()]).max(0).tolist()
    return {
        name: _start_gathering_rows(own[name], _Size(*largest), dtype)
        for (name, dtype), largest in zip(dtypes.items(), sizes, strict=True)
    }


def _compacted(gradients: RowGradients, dtype: torch.dtype) -> RowGradients:
    """On the CPU, with each row once. For a GPU the host would have to wait, to learn how many those are."""
    if gradients.values.is_cuda:
        return gradients
    rows, values = gradients.expanded(dtype)
    distinct, slots = rows.unique(return_inverse=True)
    return RowGradients(
        distinct, values.new_zeros(len(distinct), values.shape[1]).index_add_(0, slots, values)
    )


def _start_gathering_rows(
    own: RowGradients, largest: _Size, dtype: torch.dtype
) -> Callable[[], RowGradients]:
    """The uses of a table on all ranks, in the order of the ranks. NCCL takes only dense tensors of one size.

    Every rank gets the same, and its update gives equal bits for equal inputs, so the copies cannot drift.
    """
    rows, values, sources = own
    if largest.uses == 0:
        return lambda: own
    uses = torch.full((2, largest.uses), -1, dtype=torch.int32, device=rows.device)
    uses[0, : len(rows)] = rows
    uses[1, : len(rows)] = torch.arange(len(rows), device=rows.device) if sources is None else sources
    uses[1] += current_world().rank * largest.values
    values = values.to(dtype if largest.is_wider else torch.bfloat16)
    if len(values) < largest.values:
        values = torch.cat([values, values.new_zeros(largest.values - len(values), values.shape[1])])
    all_uses, all_values = start_all_gather(uses), start_all_gather(values)

    def wait() -> RowGradients:
        all_rows, all_sources = all_uses().transpose(0, 1).contiguous().flatten(1)
        return RowGradients(all_rows, all_values().flatten(0, 1), all_sources)

    return wait
