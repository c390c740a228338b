"""How a checkpoint's tensors are cut into blocks of rows, which any number of ranks can write and read.

A tensor is either replicated or sharded. `sharded_rows` has the whole length of each sharded one, of which a
rank holds `whole[rank::size]`. A block's rows are a `range` of the whole tensor's, and a scalar is one row.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.distributed.world import World

# It bounds the host memory that saving and loading take, and each file is one request to an object store.
MAX_FILE_BYTES = 64 << 20

Shapes = dict[str, list[int]]


class Block(NamedTuple):
    """The `values` of some `rows` of the tensor `name`."""

    name: str
    rows: range
    values: Tensor


def whole_shapes(tensors: Mapping[str, Tensor], sharded_rows: Mapping[str, int]) -> Shapes:
    return {
        name: [sharded_rows[name], *each.shape[1:]] if name in sharded_rows else list(each.shape)
        for name, each in tensors.items()
    }


def files_to_write(
    tensors: Mapping[str, Tensor], sharded_rows: Mapping[str, int], world: World
) -> list[list[Block]]:
    """The blocks of each of this rank's files: all of its shards, and an even share of what is replicated."""
    shards: list[Block] = []
    copies: list[Block] = []
    bytes_of_rank = [0] * world.size
    for name, tensor in tensors.items():
        values = torch.atleast_1d(tensor.detach())
        if name in sharded_rows:
            shards += _cut(Block(name, range(world.rank, sharded_rows[name], world.size), values))
            continue
        for block in _cut(Block(name, range(len(values)), values)):
            writer = bytes_of_rank.index(min(bytes_of_rank))
            bytes_of_rank[writer] += block.values.nbytes
            if writer == world.rank:
                copies.append(block)
    # Apart, so that no rank has to read another's shard for the sake of a small tensor beside it.
    return [*_packed(shards), *_packed(copies)]


@dataclass(frozen=True)
class SavedTensors:
    """A checkpoint's tensors. `files` has the rows that each file holds of them, and `read` opens a file."""

    shapes: Shapes
    files: Mapping[str, Mapping[str, range]]
    read: Callable[[str], Mapping[str, Tensor]]

    def __post_init__(self) -> None:
        missing = {name: len(all_rows(shape)) for name, shape in self.shapes.items() if 0 not in shape}
        for blocks in self.files.values():
            for name in blocks.keys() & missing.keys():
                rows, whole = blocks[name], all_rows(self.shapes[name])
                if not (rows and 0 <= rows[0] <= rows[-1] < len(whole)):
                    raise ValueError(f"{name!r} has no rows {rows}")
                missing[name] -= len(rows)
        for name, count in missing.items():
            if count:
                raise ValueError(f"its files do not hold each row of {name!r} once")

    def verify(self, world: World) -> None:
        """Read this rank's share of the files, so that damage is found before anything is changed."""
        for file in list(self.files)[world.rank :: world.size]:
            self.read(file)

    @torch.no_grad()
    def copy_into(self, tensors: Mapping[str, Tensor], sharded_rows: Mapping[str, int], world: World) -> None:
        """Fill this rank's tensors, one file at a time, from those that hold any of their rows."""
        for file, blocks in self.files.items():
            overlaps = {
                name: _overlap(rows, world if name in sharded_rows else World())
                for name, rows in blocks.items()
                if name in tensors
            }
            if wanted := {name: each for name, each in overlaps.items() if each is not None}:
                saved = self.read(file)
                for name, (source, target) in wanted.items():
                    torch.atleast_1d(tensors[name])[target].copy_(torch.atleast_1d(saved[name])[source])


def all_rows(shape: list[int]) -> range:
    return range(shape[0] if shape else 1)


def _cut(whole: Block) -> Iterator[Block]:
    name, rows, values = whole
    if values.numel():
        step = max(1, MAX_FILE_BYTES // (values.nbytes // len(values)))
        for start in range(0, len(rows), step):
            yield Block(name, rows[start : start + step], values[start : start + step])


def _packed(blocks: Iterable[Block]) -> list[list[Block]]:
    """Two blocks of one tensor never share a file, since they were cut apart for being too large for one."""
    files: list[list[Block]] = []
    room = 0
    for block in blocks:
        if block.values.nbytes > room:
            files.append([])
            room = MAX_FILE_BYTES
        files[-1].append(block)
        room -= block.values.nbytes
    return files


def _overlap(rows: range, holder: World) -> tuple[slice, slice] | None:
    """Where the `rows` that a rank holds are: among those rows, and in its shard. None if it holds none."""
    period = holder.size // math.gcd(rows.step, holder.size)
    for first, row in enumerate(rows[:period]):
        if row % holder.size == holder.rank:
            held = rows[first::period]
            in_shard = slice(row // holder.size, held[-1] // holder.size + 1, held.step // holder.size)
            return slice(first, None, period), in_shard
    return None
