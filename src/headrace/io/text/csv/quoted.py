"""Reading blocks that have quoted fields, with pyarrow's parser."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch
from pyarrow import csv

from headrace.io.text.csv.casting import cast_text
from headrace.io.text.csv.columns import CsvColumn
from headrace.io.text.csv.parts import BlockRows, changed
from headrace.kernels.cpu.fields import LF
from headrace.runtime.threads import spread
from headrace.table import Table


def read_quoted(parts: Sequence[BlockRows], columns: Sequence[CsvColumn], device: torch.device) -> Table:
    def read(part: BlockRows) -> pa.Table:
        text = _split(part, [column.name for column in columns])
        return pa.table(
            {column.name: cast_text(text[column.name].combine_chunks(), column, [part]) for column in columns}
        )

    return Table.from_arrow(pa.concat_tables(spread(read, parts)), device)


def _split(part: BlockRows, names: list[str]) -> pa.Table:
    block, layout = part.block, part.block.layout
    # A line to skip comes first, or pyarrow would take a value's leading U+FEFF for a byte order mark.
    text = np.empty(1 + block.size, np.uint8)
    text[0] = LF
    block.read_into(text[1:])
    try:
        table = csv.read_csv(
            pa.BufferReader(pa.py_buffer(text)),
            csv.ReadOptions(
                use_threads=False, block_size=len(text) + 1, skip_rows=1, column_names=layout.names
            ),
            csv.ParseOptions(
                delimiter=layout.separator, newlines_in_values=True, ignore_empty_lines=len(layout.names) > 1
            ),
            csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                include_columns=names,
            ),
        )
    except pa.ArrowInvalid as error:
        raise changed([part]) from error
    if table.num_rows != block.rows:
        raise changed([part])
    return table.slice(part.start, part.rows)
