"""A batch's columns in the forms that other libraries take, sharing their memory where possible."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib import import_module
from importlib.metadata import distributions
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from headrace.errors import HeadraceError, whole_number
from headrace.loader.ragged import Ragged
from headrace.runtime.device import cuda_extra, device_scope
from headrace.schema import Schema, Tags

# On a GPU, XLA takes a view at any address but then refuses to compute on it.
_XLA_ALIGNMENT = 16
# FBGEMM and TorchRec 1.n come out with PyTorch 2.(n + 5).
_TORCH_AHEAD_OF_FBGEMM = 5
_PAIRS = "PyTorch 2.13 with FBGEMM and TorchRec 1.8, or 2.14 with 1.9, and so on"

BatchColumns = Mapping[str, Tensor | Ragged]


class StackableColumns(Protocol):
    """Tagged columns of one length that can be stacked into a matrix: what TorchRec's format is made from."""

    num_rows: int

    @property
    def schema(self) -> Schema: ...

    def __getitem__(self, name: str) -> Any: ...

    def stack(self, names: Sequence[str]) -> Tensor: ...


class RaggedArrays(NamedTuple):
    """A list column as two arrays of another library: row i is `values[offsets[i]:offsets[i + 1]]`."""

    values: Any
    offsets: Any


def to_merlin(columns: BatchColumns, schema: Schema) -> tuple[dict[str, Tensor], Any]:
    targets = schema.tagged(Tags.TARGET)
    features: dict[str, Tensor] = {}
    labels: dict[str, Tensor] = {}
    for name, column in columns.items():
        if isinstance(column, Ragged):
            parts = {f"{name}__values": column.values, f"{name}__offsets": column.offsets}
        else:
            parts = {name: column}
        (labels if name in targets else features).update(parts)
    return features, next(iter(labels.values())) if len(labels) == 1 else labels or None


def to_torchrec(batch: StackableColumns) -> Any:
    datasets = _torchrec("datasets.utils")
    jagged = _torchrec("sparse.jagged_tensor")
    targets = batch.schema.tagged(Tags.TARGET).names
    dense, keys = (
        [name for name in batch.schema.tagged(tag).names if name not in targets]
        for tag in (Tags.CONTINUOUS, Tags.CATEGORICAL)
    )
    if not dense and not keys:
        raise HeadraceError(
            "TorchRec needs columns tagged 'continuous' or 'categorical', and the batch has none. "
            "Apply ops.Normalize, ops.Categorify or ops.AddTags to them."
        )
    dense_features = _dense_features(batch, dense)
    values, lengths, length_per_key = _key_major(batch, keys, dense_features.device)
    sparse_features = jagged.KeyedJaggedTensor(
        keys=keys, values=values, lengths=lengths, stride=batch.num_rows, length_per_key=length_per_key
    )
    labels = batch[targets[0]] if len(targets) == 1 else batch.stack(targets)
    return datasets.Batch(dense_features=dense_features, sparse_features=sparse_features, labels=labels)


def torchrec_tables(schema: Schema, *, width: int = 16, pooling: str = "sum") -> list[Any]:
    """One TorchRec `EmbeddingBagConfig` for each key of `Batch.to_torchrec()`, named after its column.

    Flat columns come first and then lists, as in the table of `hr.models.DLRM`. `pooling` is "sum" or "mean".
    """
    configs = _torchrec("modules.embedding_configs")
    if not isinstance(schema, Schema):
        raise HeadraceError(f"Tables need a Schema, not a {type(schema).__name__}. Pass dataset.schema.")
    if pooling not in ("sum", "mean"):
        raise HeadraceError(f"pooling={pooling!r} is unknown. Use 'sum' or 'mean'.")
    columns = [column for column in schema.tagged(Tags.CATEGORICAL) if Tags.TARGET not in column.tags]
    if unknown := [column.name for column in columns if column.cardinality is None]:
        raise HeadraceError(
            f"The categorical column {unknown[0]!r} has no cardinality. Pass it through ops.Categorify, "
            "and fit the workflow before taking its output_schema."
        )
    return [
        configs.EmbeddingBagConfig(
            # PyTorch allows no dot in the name of a module.
            name=column.name.replace(".", "_"),
            feature_names=[column.name],
            num_embeddings=column.cardinality,
            embedding_dim=whole_number("width", width, minimum=1),
            pooling=configs.PoolingType[pooling.upper()],
        )
        for column in sorted(columns, key=lambda column: column.is_list)
    ]


def _dense_features(batch: StackableColumns, names: list[str]) -> Tensor:
    if ragged := [name for name in names if isinstance(batch[name], Ragged)]:
        raise HeadraceError(
            f"TorchRec's dense features cannot be ragged, as {ragged[0]!r} is. Apply hr.Pad to it."
        )
    if not any(batch.schema[name].is_list for name in names):
        return batch.stack(names).float()
    return torch.cat([batch[name].float().unsqueeze(-1).flatten(1) for name in names], 1)


def _key_major(
    batch: StackableColumns, keys: list[str], device: torch.device
) -> tuple[Tensor, Tensor, list[int]]:
    """All values of the first key, then of the second, and so on; and their lengths in the same order."""
    rows = batch.num_rows
    if not any(batch.schema[key].is_list for key in keys):
        values = batch.stack(keys).T.reshape(-1) if keys else torch.empty(0, dtype=torch.int64, device=device)
        return values, torch.ones(len(values), dtype=torch.int32, device=device), [rows] * len(keys)
    parts, lengths = [], []
    for key in keys:
        column = batch[key]
        if isinstance(column, Ragged):
            parts.append(column.values)
            lengths.append(column.lengths.int())
        else:
            parts.append(column.reshape(-1))
            lengths.append(torch.full((rows,), column.shape[1:].numel(), dtype=torch.int32, device=device))
    return torch.cat(parts), torch.cat(lengths), [len(part) for part in parts]


def to_numpy(columns: BatchColumns) -> dict[str, Any]:
    return _converted(columns, Tensor.numpy)


def to_cupy(columns: BatchColumns) -> dict[str, Any]:
    def convert(tensor: Tensor) -> Any:
        if not tensor.is_cuda:
            raise HeadraceError("CuPy needs a batch on a GPU. Load with device='cuda', or use to_numpy().")
        # Given the tensor and not its capsule, CuPy has its stream wait for PyTorch's.
        with torch.cuda.device(tensor.device):
            return cuda_extra("cupy").from_dlpack(tensor)

    return _converted(columns, convert)


def to_jax(columns: BatchColumns) -> dict[str, Any]:
    jax = _library("jax", "JAX")
    if not jax.config.jax_enable_x64:
        columns = {name: _within_32_bits(name, column) for name, column in columns.items()}

    def convert(tensor: Tensor) -> Any:
        with device_scope(tensor.device):
            return jax.dlpack.from_dlpack(tensor.clone() if tensor.data_ptr() % _XLA_ALIGNMENT else tensor)

    return _converted(columns, convert)


def _within_32_bits(name: str, column: Tensor | Ragged) -> Tensor | Ragged:
    if isinstance(column, Ragged):
        _within_32_bits(name, column.values)
        return Ragged(column.values, column.offsets.int())
    if column.dtype in (torch.int64, torch.uint64) and not torch.equal(
        column.long(), column.long().int().long()
    ):
        raise HeadraceError(
            f"JAX would cut column {name!r} to 32 bits. Turn on jax_enable_x64, or Categorify it."
        )
    return column


def _converted(columns: BatchColumns, convert: Callable[[Tensor], Any]) -> dict[str, Any]:
    return {
        name: RaggedArrays(convert(column.values), convert(column.offsets))
        if isinstance(column, Ragged)
        else convert(column)
        for name, column in columns.items()
    }


@cache
def _torchrec(module: str) -> ModuleType:
    """The one place that imports TorchRec.

    Its FBGEMM does not pin the PyTorch that it was built for, and loading it beside another may crash.
    """
    fitting = int(torch.__version__.split(".")[1]) - _TORCH_AHEAD_OF_FBGEMM
    for found in (*distributions(name="fbgemm_gpu"), *distributions(name="fbgemm_gpu_cpu")):
        # Nightly builds are numbered by their dates.
        if found.version.startswith("1.") and not found.version.startswith(f"1.{fitting}."):
            raise HeadraceError(
                f"FBGEMM {found.version} was not built for PyTorch {torch.__version__}. Install {_PAIRS}."
            )
    try:
        return import_module(f"torchrec.{module}")
    except (ImportError, OSError) as error:
        raise HeadraceError(
            f"This conversion needs TorchRec, which cannot be imported ({error}). Install {_PAIRS}."
        ) from error


def _library(module: str, name: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise HeadraceError(f"This conversion needs {name}, which cannot be imported ({error}).") from error
