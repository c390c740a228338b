"""The module that takes a FusedEmbedding's place in a sharded model, with one TorchRec table for each column.

Nothing else in training calls TorchRec. FBGEMM's row-wise Adagrad sums the mean of a row's squared gradients,
where ours sums their total. Multiplying the gradients by the root of the row's length, and dividing the
learning rate by it, makes the two the same.
"""

import math
from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.metadata import distributions
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import pad

from headrace.errors import HeadraceError
from headrace.loader import Batch
from headrace.models.embeddings import PADDING_ID, Pooling, TableShape, as_ragged
from headrace.training.optimisers import INITIAL_SQUARES

# FBGEMM takes only rows whose length is a multiple of this. The numbers that fill them up stay zero.
_ROW_MULTIPLE = 4


def run_name(table: str, column: str) -> str:
    """The name of a column's rows of the tensor `table`."""
    return f"{table}/{column}"


class ShardedEmbedding(nn.Module):
    """Looks up ids as a FusedEmbedding does, in tables that are divided among the ranks.

    It has no parameters, and its `state_dict` holds this rank's columns as `table.weight/<column>`.
    TorchRec's module is not a child. It stays on its device, and its state is not made of plain tensors.
    """

    is_collective = True

    def __init__(self, shape: TableShape, pooling: Pooling, device: torch.device, *, learns: bool) -> None:
        super().__init__()
        self._learns = learns
        self.shape, self.pooling, self.device = shape, pooling, device
        self.owners = place_columns(shape, dist.get_world_size())
        self.tables = ShardedTables(shape, self.owners, device)

    def forward(self, batch: Batch) -> Tensor:
        return self.with_single_ids(batch, ())[0]

    def with_single_ids(
        self, batch: Batch, wanted: Sequence[tuple[int, Tensor]]
    ) -> tuple[Tensor, list[Tensor]]:
        """Also the row of each id in `wanted`, which pairs the number of a flat column with some of its ids.

        They are looked up as further examples that have one id each. One lookup makes one update of the
        table, as it does when the table is whole.
        """
        rows, flat_count = batch.num_rows, len(self.shape.flat)
        ids = [batch.stack(self.shape.flat).T.flatten().long()]
        lengths = [torch.ones(flat_count, rows, dtype=torch.int32, device=self.device)]
        for name in self.shape.lists:
            lists = as_ragged(batch[name])
            counted = lists.values != PADDING_ID
            ids.append(lists.values[counted].long())
            lengths.append(pad(counted.cumsum(0), (1, 0))[lists.offsets].diff().int().unsqueeze(0))
        counts, all_lengths = [rows] * flat_count + [len(part) for part in ids[1:]], torch.cat(lengths)
        if wanted:
            ids = list(torch.cat(ids).split(counts))
            for column, more in wanted:
                ids[column] = torch.cat([ids[column], more])
                all_lengths = pad(all_lengths, (0, len(more)))
                all_lengths[column, all_lengths.shape[1] - len(more) :] = 1
            counts = [len(part) for part in ids]
        learns = self._learns and torch.is_grad_enabled()
        with torch.autocast(self.device.type, enabled=False), torch.set_grad_enabled(learns):
            sums = self.tables.sums(torch.cat(ids), all_lengths.flatten(), counts, all_lengths.shape[1])
        if self.shape.lists and self.pooling == "mean":
            sums = sums / all_lengths.T.clamp(min=1).unsqueeze(2)
        own, *others = sums.split([rows, *(len(more) for _, more in wanted)])
        return own, [part[:, column] for part, (column, _) in zip(others, wanted, strict=True)]

    @torch.no_grad()
    def grow(self, shape: TableShape) -> None:
        """A collective. Columns stay on their ranks."""
        self.shape.check_grows_to(shape)
        if shape == self.shape:
            return
        grown = ShardedTables(shape, self.owners, self.device)
        for name, old in self.tables.rows.items():
            shape.initialise(grown.rows[name])[: len(old)] = old
        self.shape, self.tables = shape, grown

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, rows in self.tables.rows.items():
            destination[run_name(f"{prefix}table.weight", name)] = rows

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Takes this rank's columns from its own state, or from that of a model that is not sharded."""
        table = f"{prefix}table.weight"
        whole, shape = state_dict.get(table), (sum(self.shape.sizes), self.shape.row_length)
        if whole is not None and whole.shape != shape:
            error_msgs.append(f"size mismatch for {table}: {list(whole.shape)} and not {list(shape)}.")
            return
        for name, rows in self.tables.rows.items():
            run = self.shape.runs[name]
            saved = state_dict.get(run_name(table, name)) if whole is None else whole[run.start : run.stop]
            if saved is None:
                missing_keys.append(run_name(table, name))
            else:
                rows.copy_(saved)


def place_columns(shape: TableShape, ranks: int) -> dict[str, int]:
    """Each column's rank. Ranks get about equally many, to share the lookups, and then equally many rows."""
    max_columns = math.ceil(len(shape.sizes) / ranks)
    sizes_on: list[list[int]] = [[] for _ in range(ranks)]
    owners = {}
    for name, run in sorted(shape.runs.items(), key=lambda column: -len(column[1])):
        with_room = [rank for rank in range(ranks) if len(sizes_on[rank]) < max_columns]
        owners[name] = min(with_room, key=lambda rank: sum(sizes_on[rank]))
        sizes_on[owners[name]].append(len(run))
    return owners


class ShardedTables:
    """TorchRec's tables and their fused optimiser. The backward pass of a lookup updates the rows.

    Building it and looking up are collectives.
    """

    rows: dict[str, Tensor]
    """For each of this rank's columns, a live view of [ids, row length]."""
    squares: dict[str, Tensor]
    """Likewise Adagrad's accumulators, of [ids]."""

    def __init__(self, shape: TableShape, owners: Mapping[str, int], device: torch.device) -> None:
        self._shape = shape
        self._padded_length = math.ceil(shape.row_length / _ROW_MULTIPLE) * _ROW_MULTIPLE
        # A column's name may hold any character, and a module's may not.
        tables = {name: f"table_{index}" for index, name in enumerate(shape.runs)}
        self._keys = list(tables.values())
        sizes = dict(zip(self._keys, shape.sizes, strict=True))
        ranks = {table: owners[name] for name, table in tables.items()}
        self._parallel = _distributed_bags(sizes, ranks, self._padded_length, device)
        self._jagged = _torchrec().KeyedJaggedTensor

        weights = self._parallel.state_dict()
        accumulators = self._parallel.fused_optimizer.state_dict()["state"]
        self.rows, self.squares = {}, {}
        for name, table in tables.items():
            if owners[name] == dist.get_rank():
                key = f"embedding_bags.{table}.weight"
                self.rows[name] = _only_shard(weights[key]).zero_()[:, : shape.row_length]
                self.squares[name] = _only_shard(accumulators[key][f"{table}.momentum1"])
        self.reset_optimizer()

    def sums(self, ids: Tensor, lengths: Tensor, counts: list[int], rows: int) -> Tensor:
        """[rows, columns, row length]. `ids` and `lengths` go column by column, with `counts` ids in each."""
        features = self._jagged(
            keys=self._keys, values=ids, lengths=lengths, stride=rows, length_per_key=counts
        )
        by_key = self._parallel(features).wait().to_dict()
        sums = torch.stack([by_key[key] for key in self._keys], dim=1)
        if sums.requires_grad:
            sums.register_hook(self._scaled)
        return sums[:, :, : self._shape.row_length]

    def set_rate(self, rate: float) -> None:
        optimizer = self._parallel.fused_optimizer
        for group in optimizer.param_groups:
            group["lr"] = rate / math.sqrt(self._padded_length)
        optimizer.step()  # It only hands the rate to the kernels.

    def reset_optimizer(self) -> None:
        for squares in self.squares.values():
            squares.fill_(INITIAL_SQUARES)

    def _scaled(self, gradient: Tensor) -> Tensor:
        # TorchRec averages gradients over the ranks unless told otherwise, and the rule needs their sum.
        is_averaged = _torchrec("distributed.comm_ops").get_gradient_division()
        return gradient * (math.sqrt(self._padded_length) * (dist.get_world_size() if is_averaged else 1))


def require_torchrec() -> None:
    # FBGEMM does not pin the PyTorch that it was built for, and loading it beside another may crash.
    for found in chain.from_iterable(distributions(name=name) for name in ("fbgemm_gpu", "fbgemm_gpu_cpu")):
        if found.version.startswith("1.") and not found.version.startswith(f"{_fbgemm_release()}."):
            raise HeadraceError(f"FBGEMM {found.version} is not for PyTorch {torch.__version__}. {_fix()}")
    _torchrec("distributed")


def _distributed_bags(
    sizes: Mapping[str, int], ranks: Mapping[str, int], length: int, device: torch.device
) -> Any:
    torchrec, planning = _torchrec(), _torchrec("distributed.sharding_plan")
    configs = [
        torchrec.EmbeddingBagConfig(
            name=table, feature_names=[table], num_embeddings=size, embedding_dim=length
        )
        for table, size in sizes.items()
    ]
    bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    adagrad = import_module("fbgemm_gpu.split_embedding_configs").EmbOptimType.EXACT_ROWWISE_ADAGRAD
    sharder = _torchrec("distributed.embeddingbag").EmbeddingBagCollectionSharder(
        fused_params={"optimizer": adagrad, "learning_rate": 0.0, "eps": 0.0}
    )
    plan = planning.construct_module_sharding_plan(
        bags,
        {table: planning.table_wise(rank, compute_kernel="fused") for table, rank in ranks.items()},
        sharder=sharder,
        device_type=device.type,
    )
    return _torchrec("distributed.model_parallel").DistributedModelParallel(
        bags,
        device=device,
        plan=_torchrec("distributed.types").ShardingPlan({"": plan}),
        sharders=[sharder],
        init_data_parallel=False,
    )


def _only_shard(sharded: Any) -> Tensor:
    (shard,) = sharded.local_shards()
    tensor: Tensor = shard.tensor.detach()
    return tensor


def _torchrec(module: str = "") -> Any:
    try:
        return import_module(f"torchrec.{module}" if module else "torchrec")
    except (ImportError, OSError) as error:
        raise HeadraceError(
            f"Sharding tables needs TorchRec, which cannot be imported ({error}). {_fix()}"
        ) from error


def _fix() -> str:
    return f"Install headrace[torchrec], with FBGEMM and TorchRec {_fbgemm_release()}."


def _fbgemm_release() -> str:
    """The two are released together: 1.8 with PyTorch 2.13, and so on."""
    return f"1.{int(torch.__version__.split('.')[1]) - 5}"
