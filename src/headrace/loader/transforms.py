"""Functions from batch to batch, for a loader's `transforms`. They run on the batch's device."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headrace.errors import HeadraceError, whole_number
from headrace.kernels.buffers import upload
from headrace.loader.batch import Batch
from headrace.loader.ragged import Ragged, Side, check_sides
from headrace.runtime.device import CPU
from headrace.schema import Schema


@dataclass(frozen=True)
class Pad:
    """Turn ragged columns into tensors of shape [rows, length].

    Args:
        length: Shorter rows are padded to it, and longer ones are cut.
        columns: By default, every ragged column.
        side: Where the padding goes.
        truncate: The end that a longer row loses. By default, `side`.
        value: The padding.
    """

    length: int
    _: KW_ONLY
    columns: Sequence[str] | None = None
    side: Side = "right"
    truncate: Side | None = None
    value: float = 0

    def __post_init__(self) -> None:
        whole_number("Pad's length", self.length, minimum=1)
        check_sides(self.side, self.truncate)
        if isinstance(self.columns, str):
            object.__setattr__(self, "columns", [self.columns])

    def __call__(self, batch: Batch) -> Batch:
        names = self.columns
        if names is None:
            flat = {column.name for column in batch.schema if not column.is_list}
            names = [name for name in batch if name not in flat and isinstance(batch[name], Ragged)]
        schema = batch.schema
        if self.value:  # It may not be an id, so the cardinality cannot be trusted afterwards.
            schema = Schema(
                replace(each, cardinality=None) if each.name in names else each for each in schema
            )
        return batch.with_columns({name: self._padded(name, batch[name]) for name in names}, schema=schema)

    def _padded(self, name: str, column: Tensor | Ragged) -> Tensor:
        if isinstance(column, Tensor):
            if column.dim() == 1:
                raise HeadraceError(
                    f"Column {name!r} is not a list, so it cannot be padded. Leave it out of Pad."
                )
            offsets = torch.arange(len(column) + 1, device=column.device) * column.shape[1]
            column = Ragged(column.flatten(0, 1), offsets)
        return column.to_padded(self.length, side=self.side, truncate=self.truncate, value=self.value)


class Lookup:
    """Add the pretrained vector of each id in `column`, as the column `name` (by default `<column>_vectors`).

    Row i of `vectors` belongs to id i. An array or tensor is copied to the batch's device once. The path
    of a `.npy` file, or a memory-mapped array, is read row by row and may be larger than memory.
    """

    def __init__(self, column: str, vectors: Any, *, name: str | None = None) -> None:
        self.column, self.name = column, name or f"{column}_vectors"
        if isinstance(vectors, str | os.PathLike):
            try:
                vectors = np.load(vectors, mmap_mode="r", allow_pickle=False)
            except (OSError, ValueError, EOFError) as error:
                raise HeadraceError(
                    f"{vectors} cannot be read as a .npy file of vectors: {error}."
                ) from error
        self._vectors = vectors.detach() if isinstance(vectors, Tensor) else np.asanyarray(vectors)
        if self._vectors.ndim != 2 or (
            isinstance(self._vectors, np.ndarray) and self._vectors.dtype.kind not in "fiu"
        ):
            raise HeadraceError(f"The vectors for column {column!r} must be numbers of shape [ids, width].")
        self._on_device: dict[torch.device, Tensor] = {}

    def __call__(self, batch: Batch) -> Batch:
        column = batch[self.column]
        ids = column.values if isinstance(column, Ragged) else column
        self._check(ids, batch.schema[self.column].cardinality if self.column in batch.schema else None)
        if isinstance(self._vectors, np.memmap):
            found = upload(self._vectors[ids.cpu().numpy()], ids.device)
        else:
            if ids.device not in self._on_device:
                table = self._vectors if isinstance(self._vectors, Tensor) else upload(self._vectors, CPU)
                self._on_device[ids.device] = table.to(ids.device)
            found = self._on_device[ids.device][ids.long()]
        return batch.with_columns(
            {self.name: Ragged(found, column.offsets) if isinstance(column, Ragged) else found}
        )

    def _check(self, ids: Tensor, cardinality: int | None) -> None:
        if ids.is_floating_point() or ids.dtype == torch.bool:
            raise HeadraceError(
                f"Column {self.column!r} is {ids.dtype}, not ids. Apply ops.Categorify to it."
            )
        # Looking at the ids waits for the GPU, so a cardinality that fits is taken on trust.
        if ids.numel() == 0 or (cardinality is not None and cardinality <= len(self._vectors)):
            return
        lowest, highest = torch.stack(torch.aminmax(ids.long())).tolist()
        if lowest < 0 or highest >= len(self._vectors):
            raise HeadraceError(
                f"Column {self.column!r} has the id {lowest if lowest < 0 else highest}, but there are only "
                f"{len(self._vectors)} vectors. Give one row for every id, the reserved ones included."
            )
