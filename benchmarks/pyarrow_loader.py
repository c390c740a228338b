"""The loader that a careful user would write by hand: the peer of Headrace's in the epoch benchmark.

A thread for each core reads a window of about a million rows into two blocks, one of floats and one of
integers, and shuffles them on the device. Batches are views. Each window ends with a short batch.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.criteo_shaped import CATEGORICAL, CONTINUOUS, LABEL
from benchmarks.machine import CORES

WINDOW_ROWS = 1_000_000


@dataclass(frozen=True)
class Blocks:
    """Columns by rows. The label is the last of the integers."""

    floats: torch.Tensor
    integers: torch.Tensor

    def label(self) -> torch.Tensor:
        return self.integers[-1]

    def stacked(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return _rows_first(self.floats), _rows_first(self.integers[:-1]), self.label()


def shuffled_batches(files: Sequence[str], batch_size: int, device: str) -> Iterator[Blocks]:
    for window in _shuffled_windows(files, device):
        yield from map(Blocks, window.floats.split(batch_size, 1), window.integers.split(batch_size, 1))


def _shuffled_windows(files: Sequence[str], device: str) -> Iterator[Blocks]:
    windows = [(file, row_groups) for file in files for row_groups in _windows_of(file)]
    with ThreadPoolExecutor(CORES) as pool:
        ahead = deque()
        for index in np.random.default_rng(0).permutation(len(windows)).tolist():
            ahead.append(pool.submit(_load_window, *windows[index], device, seed=index))
            if len(ahead) > CORES:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def _windows_of(file: str) -> list[list[int]]:
    footer = pq.read_metadata(file)
    count = min(footer.num_row_groups, max(1, round(footer.num_rows / WINDOW_ROWS)))
    return [part.tolist() for part in np.array_split(np.arange(footer.num_row_groups), count)]


def _load_window(file: str, row_groups: list[int], device: str, *, seed: int) -> Blocks:
    table = pq.ParquetFile(file, memory_map=True).read_row_groups(row_groups, use_threads=False)
    floats, integers = table.select(CONTINUOUS), table.select([*CATEGORICAL, LABEL])
    if device == "cpu":
        order = np.random.default_rng(seed).permutation(len(table))
        return Blocks(_shuffle_on_cpu(floats, np.float32, order), _shuffle_on_cpu(integers, np.int32, order))
    order = torch.randperm(len(table), generator=torch.Generator(device).manual_seed(seed), device=device)
    return Blocks(
        _shuffle_on_gpu(floats, torch.float32, order), _shuffle_on_gpu(integers, torch.int32, order)
    )


def _shuffle_on_cpu(table: pa.Table, dtype: type, order: np.ndarray) -> torch.Tensor:
    # Arrow's pool reuses its pages, where PyTorch would fault in fresh ones for every window.
    memory = pa.allocate_buffer(table.num_columns * len(table) * np.dtype(dtype).itemsize)
    block = np.frombuffer(memory, dtype).reshape(table.num_columns, len(table))
    for column, out in zip(table.columns, block, strict=True):
        # One column fits in the cache. In its default mode, take would also copy through a buffer.
        column.to_numpy().take(order, out=out, mode="clip")
    return torch.from_numpy(block)


def _shuffle_on_gpu(table: pa.Table, dtype: torch.dtype, order: torch.Tensor) -> torch.Tensor:
    block = torch.empty(table.num_columns, len(table), dtype=dtype, pin_memory=order.is_cuda)
    for column, out in zip(table.columns, block.numpy(), strict=True):
        np.concatenate([chunk.to_numpy() for chunk in column.chunks], out=out)
    # Every thread uses the default stream, which orders this copy before the consumer's work.
    return block.to(order.device, non_blocking=True).index_select(1, order)


def _rows_first(block: torch.Tensor) -> torch.Tensor:
    # On the CPU, NumPy transposes faster than PyTorch.
    return block.T.contiguous() if block.is_cuda else torch.from_numpy(np.ascontiguousarray(block.numpy().T))
