"""Handing spilled blocks from rank to rank, with no need for a folder that all of them see.

A rank makes a hard link to the file of another, which then lasts for as long as either needs it. Where that
fails, as it does between machines, the blocks' bytes go all to all over Gloo, a bounded piece at a time.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from headrace.distributed.ranks import all_to_all_bytes
from headrace.execution.spill import SpillBlock
from headrace.runtime.scratch import Scratch, spill_errors

Step = Callable[[Callable[[], Any]], list[Any]]

_MAX_PIECE_BYTES = 8 << 20
# What a rank sends in a round exists as read and as joined, beside what it receives in this and the last.
_SHARE_FOR_ROUND = 1 / 8


class RankFiles:
    """This rank's spill folder among those of all the ranks. Every rank makes one, and makes the same calls.

    `budget` is the smallest of the ranks' budgets on the host. `step` is `on_every_rank` or lockstep's.
    """

    def __init__(self, scratch: Scratch, rank: int, budget: int, step: Step) -> None:
        self.scratch, self._rank, self._step = scratch, rank, step
        probes = self._step(self._probe)
        self._folders = [probe.parent for probe in probes]
        self._near = self._step(lambda: [each for each, file in enumerate(probes) if self._linked(file)])[
            rank
        ]
        self._piece_bytes = min(_MAX_PIECE_BYTES, int(budget * _SHARE_FOR_ROUND) // len(probes) + 1)

    def fetched(self, blocks: Sequence[SpillBlock]) -> list[SpillBlock]:
        """The same blocks of any ranks, in this rank's folder. Afterwards their owners may discard them."""

        def missing_by_owner() -> list[list[SpillBlock]]:
            far = {file for file in {block.file for block in blocks} if not self._linked(file)}
            missing: dict[Path, list[SpillBlock]] = {folder: [] for folder in self._folders}
            for block in blocks:
                if block.file in far:
                    missing[block.file.parent].append(block)
            return list(missing.values())

        moved = self._transferred(self._step(missing_by_owner))
        links = {file: self._own(file) for file in {block.file for block in blocks}}
        return [moved.get(block) or block._replace(file=links[block.file]) for block in blocks]

    def fetched_by_number(self, wanted: Mapping[int, Sequence[SpillBlock]]) -> dict[int, list[SpillBlock]]:
        """`fetched` for several lists at once."""
        fetched = iter(self.fetched([block for blocks in wanted.values() for block in blocks]))
        return {number: [next(fetched) for _ in blocks] for number, blocks in wanted.items()}

    def replicated(self, parts: Sequence[Sequence[SpillBlock]]) -> list[SpillBlock]:
        """All the blocks of `parts`, which every rank gives alike. Each machine receives them only once."""
        near_folders = {self._folders[each] for each in self._near}
        far = [part for part in parts if part and part[0].file.parent not in near_folders]
        own = [block for part in far[self._near.index(self._rank) :: len(self._near)] for block in part]
        own_copies = dict(zip(own, self.fetched(own), strict=True))
        copies = self._step(lambda: own_copies)
        nearest = {block: copy for each in self._near for block, copy in copies[each].items()}
        return self.fetched([nearest.get(block, block) for part in parts for block in part])

    def _probe(self) -> Path:
        file = self.scratch.new_file()
        with spill_errors(self.scratch.path):
            file.touch()
        return file

    def _own(self, file: Path) -> Path:
        return self.scratch.path / file.name

    def _linked(self, file: Path) -> bool:
        with suppress(OSError):
            os.link(file, self._own(file))
        return self._own(file).exists()

    def _transferred(self, asked: Sequence[Sequence[Sequence[SpillBlock]]]) -> dict[SpillBlock, SpillBlock]:
        """Send the blocks `asked[receiver][sender]`, and say where those that this rank asked for now lie."""
        sizes = [[sum(block.nbytes for block in blocks) for blocks in by_sender] for by_sender in asked]
        files = [self.scratch.new_file() for _ in asked]
        outgoing = [self._pieces(by_sender[self._rank]) for by_sender in asked]
        sent: list[bytes] = []

        def read() -> None:
            with spill_errors(self.scratch.path):
                sent[:] = [next(pieces, b"") for pieces in outgoing]

        for done in range(0, max(map(max, sizes)), self._piece_bytes):
            self._step(read)  # No rank enters the transfer unless all have got this far.
            expected = [max(0, min(self._piece_bytes, size - done)) for size in sizes[self._rank]]
            for file, piece in zip(files, all_to_all_bytes(sent, expected), strict=True):
                if piece:
                    with spill_errors(self.scratch.path), file.open("ab") as copy:
                        copy.write(piece)
        moved = {}
        for file, blocks in zip(files, asked[self._rank], strict=True):
            offset = 0
            for block in blocks:
                moved[block] = block._replace(file=file, offset=offset)
                offset += block.nbytes
        return moved

    def _pieces(self, blocks: Sequence[SpillBlock]) -> Iterator[bytes]:
        """The blocks end to end, in pieces of which only the last is short."""
        piece = bytearray()
        for block in blocks:
            with block.file.open("rb") as file:
                file.seek(block.offset)
                left = block.nbytes
                while left:
                    if not (data := file.read(min(left, self._piece_bytes - len(piece)))):
                        raise OSError("a file was cut short")
                    piece += data
                    left -= len(data)
                    if len(piece) == self._piece_bytes:
                        yield bytes(piece)
                        piece.clear()
        yield bytes(piece)
