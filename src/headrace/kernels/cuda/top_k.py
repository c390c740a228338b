"""The two kernels of an exact top-k search, in Triton, because the first needs the tensor cores."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_RESIDENT_WIDTH = 256
"""Up to this width, a program keeps its queries in shared memory while the items stream past."""
WIDTH_STEP = 64
# Enough programs for each multiprocessor to even out the last wave.
_PROGRAMS_PER_PROCESSOR = 4


class Tiling(NamedTuple):
    """The queries and items that a program multiplies at once, its warps, and its pipeline's depth."""

    queries: int
    items: int
    warps: int
    stages: int


def upper_bounds(
    queries: Tensor, items: Tensor, slack: Tensor, radii: Tensor, allowed: Tensor | None, block: int
) -> Tensor:
    count, width = queries.shape
    tiling = tiling_for(count, width, allowed is not None, queries.device)
    out = queries.new_empty(count, len(items) // block)
    query_tiles, item_tiles = triton.cdiv(count, tiling.queries), len(items) // tiling.items
    wanted = _PROGRAMS_PER_PROCESSOR * _properties(queries.device).multi_processor_count
    tiles_each = triton.cdiv(item_tiles, max(1, wanted // query_tiles))
    # Programs that start together differ in their queries, so they find the same items in the L2 cache.
    _upper_bounds[query_tiles, triton.cdiv(item_tiles, tiles_each)](
        *(out, queries, items, slack, radii, allowed, count, item_tiles, tiles_each),
        width=width,
        step=width if width <= MAX_RESIDENT_WIDTH else WIDTH_STEP,
        block=block,
        query_tile=tiling.queries,
        item_tile=tiling.items,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out


def block_scores(out: Tensor, queries: Tensor, vectors: Tensor, blocks: Tensor, allowed: Tensor) -> None:
    width = queries.shape[1]
    _block_scores[(blocks.numel(),)](
        *(out, queries, vectors, blocks, allowed, blocks.shape[1]),
        width=width,
        step=min(128, triton.next_power_of_2(width)),
        block=out.shape[2],
    )


def tiling_for(queries: int, width: int, is_filtered: bool, device: torch.device) -> Tiling:
    if queries <= 16:
        return Tiling(16, 64, 4, 2)
    if _properties(device).major != 9:  # Hopper alone has over 200 kB of shared memory.
        return Tiling(64, 64, 4, 2)
    if width > MAX_RESIDENT_WIDTH:
        return Tiling(128, 128, 8, 3)
    # More queries in a tile mean fewer reads of the items from the L2 cache, which sets the limit.
    return Tiling(256, 64, 8 if is_filtered else 16, 3) if queries > 128 else Tiling(128, 64, 4, 4)


@cache
def _properties(device: torch.device) -> Any:
    return torch.cuda.get_device_properties(device)


@triton.jit(do_not_specialize=["count", "item_tiles", "tiles_each"])  # type: ignore[untyped-decorator]
def _upper_bounds(
    out: tl.tensor, queries: tl.tensor, items: tl.tensor, slack: tl.tensor, radii: tl.tensor,
    allowed: tl.tensor, count: tl.tensor, item_tiles: tl.tensor, tiles_each: tl.tensor,
    width: tl.constexpr, step: tl.constexpr, block: tl.constexpr,
    query_tile: tl.constexpr, item_tile: tl.constexpr,
) -> None:  # fmt: skip
    blocks_in_tile: tl.constexpr = item_tile // block
    rows = tl.program_id(0) * query_tile + tl.arange(0, query_tile)
    is_row = rows < count
    columns = tl.arange(0, step)
    query_rows = queries + tl.where(is_row, rows, 0)[:, None] * width + columns[None, :]
    own_slack = tl.load(slack + rows, mask=is_row, other=1.0)
    out_rows = out + rows.to(tl.int64)[:, None] * (item_tiles * blocks_in_tile)
    if step == width:
        resident = tl.load(query_rows)
    first = tl.program_id(1) * tiles_each
    for tile in range(first, tl.minimum(first + tiles_each, item_tiles)):
        in_tile = tl.arange(0, item_tile)
        item_rows = (
            items
            + tl.cast(tile, tl.int64) * (item_tile * width)
            + in_tile[None, :] * width
            + columns[:, None]
        )
        if step == width:
            scores = tl.dot(resident, tl.load(item_rows))
        else:
            scores = tl.zeros((query_tile, item_tile), tl.float32)
            for start in range(0, width, step):
                scores = tl.dot(tl.load(query_rows + start), tl.load(item_rows + start), scores)
        if allowed is not None:
            scores = tl.where(tl.load(allowed + tile * item_tile + in_tile)[None, :], scores, -float("inf"))
        best = tl.max(tl.reshape(scores, (query_tile, blocks_in_tile, block)), axis=2)
        blocks = tile * blocks_in_tile + tl.arange(0, blocks_in_tile)
        bounds = best + own_slack[:, None] * tl.load(radii + blocks)[None, :]
        tl.store(out_rows + blocks[None, :], bounds.to(tl.float16), mask=is_row[:, None])


@triton.jit(do_not_specialize=["per_query"])  # type: ignore[untyped-decorator]
def _block_scores(
    out: tl.tensor, queries: tl.tensor, vectors: tl.tensor, blocks: tl.tensor, allowed: tl.tensor,
    per_query: tl.tensor, width: tl.constexpr, step: tl.constexpr, block: tl.constexpr,
) -> None:  # fmt: skip
    place = tl.program_id(0).to(tl.int64)
    items = tl.load(blocks + place) * block + tl.arange(0, block)
    is_allowed = tl.load(allowed + items)
    products = tl.zeros((block, step), tl.float32)
    for start in range(0, width, step):
        columns = start + tl.arange(0, step)
        query = tl.load(queries + place // per_query * width + columns, mask=columns < width, other=0.0)
        is_read = is_allowed[:, None] & (columns < width)[None, :]
        rows = tl.load(vectors + items[:, None] * width + columns[None, :], mask=is_read, other=0.0)
        products += rows * query[None, :]
    scores = tl.where(is_allowed, tl.sum(products, axis=1), -float("inf"))
    tl.store(out + place * block + tl.arange(0, block), scores)
