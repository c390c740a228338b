"""The kernels of an exact top-k search over blocks of consecutive items.

`upper_bounds` multiplies in low precision, and keeps only a bound on each block's best score. `block_scores`
scores a few blocks in float32. On a GPU both are Triton kernels from compute capability 8.0 on, and plain
PyTorch on older cards.
"""

import math
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from headrace.kernels.cpu import top_k as cpu

BLOCK = 32
ITEM_STEP = 1024
"""The items are padded to a multiple of this."""
# A CPU's product should stay in the cache until its maxima are taken, and a GPU's take few launches.
_SCORES_AT_ONCE = {"cpu": 1 << 19, "cuda": 1 << 27}
_FEW_QUERIES, _ONE_THREAD_VALUES = 16, 1 << 23
_NO_IDS, _NO_MASK = np.empty(0, np.int64), np.empty(0, np.bool_)


def coarse_type(device: torch.device) -> torch.dtype:
    """The type in which the device multiplies fastest. float16 rounds eight times less than bfloat16."""
    if device.type == "cuda":
        return torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def coarse_width(width: int, device: torch.device) -> int:
    """The width to which the low-precision vectors are padded with zeros."""
    if (kernels := _triton_kernels(device)) is None:
        return width
    if width <= kernels.MAX_RESIDENT_WIDTH:
        return max(16, 1 << (width - 1).bit_length())
    return int(-(-width // kernels.WIDTH_STEP) * kernels.WIDTH_STEP)


def upper_bounds(
    queries: Tensor, items: Tensor, slack: Tensor, radii: Tensor, allowed: Tensor, *, is_filtered: bool
) -> Tensor:
    """As [queries, blocks]: the best product with a block's allowed items, plus `slack[q] * radii[b]`.

    The product may be rounded to the coarse type twice, which the slack must cover. Unless `is_filtered`,
    only padding is not allowed, and whole blocks of it have a radius of minus infinity.
    """
    if kernels := _triton_kernels(queries.device):
        bounds: Tensor = kernels.upper_bounds(
            queries, items, slack, radii, allowed if is_filtered else None, BLOCK
        )
        return bounds
    maxima = queries.new_empty(len(queries), len(items) // BLOCK)
    step = max(1, _SCORES_AT_ONCE[queries.device.type] // len(queries) // ITEM_STEP) * ITEM_STEP
    for first in range(0, len(items), step):
        out, scores = (
            maxima[:, first // BLOCK : (first + step) // BLOCK],
            items[first : first + step] @ queries.T,
        )
        _block_maxima(out, scores, allowed[first : first + step])
    return maxima.float().addr_(slack, radii)


def block_scores(queries: Tensor, vectors: Tensor, blocks: Tensor, allowed: Tensor) -> Tensor:
    """As [queries, blocks, BLOCK]: each query's float32 scores of the items in its own `blocks`.

    An item that is not allowed gets minus infinity. A score does not depend on what else is scored with it.
    """
    out = queries.new_empty(*blocks.shape, BLOCK)
    if kernels := _triton_kernels(queries.device):
        kernels.block_scores(out, queries, vectors, blocks, allowed)
    elif not queries.is_cuda:
        cpu.block_scores(*(each.numpy() for each in (out, queries, vectors, blocks, allowed)))
    else:
        items = blocks.view(-1, 1) * BLOCK + torch.arange(BLOCK, device=blocks.device)
        owners = torch.arange(len(items), device=blocks.device) // blocks.shape[1]
        step = max(1, _SCORES_AT_ONCE["cuda"] // (BLOCK * vectors.shape[1]))
        for own, some, rows in zip(
            *(each.split(step) for each in (out.view(-1, BLOCK), items, owners)), strict=True
        ):
            scores = vectors[some.clamp(max=len(vectors) - 1)].mul_(queries[rows].unsqueeze(1)).sum(2)
            own.copy_(scores.masked_fill_(~allowed[some], -math.inf))
    return out


def are_few(queries: Tensor, vectors: Tensor) -> bool:
    """Whether one thread's plain loop is quicker than BLAS, and gives the digits of `block_scores`."""
    is_one_thread = vectors.numel() <= _ONE_THREAD_VALUES or torch.get_num_threads() == 1
    return queries.is_cpu and queries.shape[0] <= _FEW_QUERIES and is_one_thread


def all_scores(queries: Tensor, vectors: Tensor) -> Tensor:
    """As [queries, items], from contiguous float32."""
    if not are_few(queries, vectors):
        return queries @ vectors.T
    out = np.empty((queries.shape[0], vectors.shape[0]), np.float32)
    cpu.all_scores(out, queries.numpy(), vectors.numpy())
    return torch.from_numpy(out)


def best_of_rows(
    scores: Tensor, k: int, allowed: Tensor | None, excluded: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Tensor]:
    """On the CPU, each row's best k ids and scores, but for the `excluded` values and offsets of lists."""
    ids, best = np.empty((scores.shape[0], k), np.int64), np.empty((scores.shape[0], k), np.float32)
    lists = [each.long().contiguous().numpy() for each in excluded] if excluded else [_NO_IDS, _NO_IDS]
    mask = _NO_MASK if allowed is None else allowed.contiguous().numpy()
    cpu.best_of_rows(ids, best, scores.contiguous().numpy(), mask, *lists)
    return torch.from_numpy(ids), torch.from_numpy(best)


def _block_maxima(out: Tensor, scores: Tensor, allowed: Tensor) -> None:
    if scores.is_cuda:
        scores.masked_fill_(~allowed.unsqueeze(1), -math.inf)
        out.copy_(scores.view(-1, BLOCK, scores.shape[1]).amax(1).T)
        return
    bits = torch.int16 if scores.itemsize == 2 else torch.int32
    # A slice of `out` would be compiled for afresh whenever it happened to be contiguous.
    maxima, lowest = scores.new_empty(out.shape), scores.new_full((1,), -math.inf)
    cpu.block_maxima(
        maxima.view(bits).numpy(),
        scores.view(bits).numpy(),
        allowed.numpy(),
        BLOCK,
        lowest.view(bits).numpy(),
    )
    out.copy_(maxima)


@cache
def _triton_kernels(device: torch.device) -> ModuleType | None:
    has_tensor_cores = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return import_module("headrace.kernels.cuda.top_k") if has_tensor_cores and find_spec("triton") else None
