"""Reading a window: at once if there is room, else in parts, which is slower and takes far less memory."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from headrace.io.source import Source, Span
from headrace.runtime.allocators import return_freed_memory
from headrace.table import Column, Table


class PartSize(NamedTuple):
    """How many rows and columns of a window are decoded at a time, when it is read in parts."""

    rows: int
    columns: int


def read_window(
    source: Source, spans: list[Span], names: Sequence[str], device: torch.device, part: PartSize | None
) -> Table:
    if part is None:
        return source.read(spans, names, device)

    def read(run: list[Span], some: Sequence[str]) -> Table:
        table = source.read(run, some, device)
        return_freed_memory(device)
        return table

    runs = runs_of(spans, part.rows)
    columns: dict[str, Column] = {}
    for first in range(0, len(names), part.columns):
        some = names[first : first + part.columns]
        columns |= Table.concat([read(run, some) for run in runs]).columns
    return_freed_memory(device)
    return Table(columns, sum(span.rows for span in spans), device)


def runs_of(spans: list[Span], max_rows: int) -> list[list[Span]]:
    runs: list[list[Span]] = []
    room = 0
    for span in (piece for whole in spans for piece in whole.split(-(-whole.rows // max_rows))):
        if span.rows > room:
            runs.append([])
            room = max_rows
        runs[-1].append(span)
        room -= span.rows
    return runs
