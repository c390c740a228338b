"""Decodes Parquet pages that are already uncompressed, for many columns at once.

A slot is one value or null of a page. A PLAIN page writes one entry per slot, and a dictionary page one
per value. If the column has codes, each slot gets the number of its entry, and entry 0 stands for null.
Pages do not depend on one another, and the kernels trust nothing inside one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.kernels import cuda
from headrace.kernels.buffers import download, upload
from headrace.kernels.cpu import decode as cpu
from headrace.kernels.cpu.primitives import Array, record

# The kernels read whole words, so the buffer must go on for this many bytes after its last page.
PADDING = 64

JOB = record(
    "column",  # index into the outputs
    "kind",  # one of the kinds in cpu/decode.py
    "at",  # the page's bytes in the buffer; a version 2 page's levels are apart
    "size",
    "levels_at",  # -1 for a version 1 page
    "repeat_bytes",
    "level_bytes",
    "max_repeat",
    "max_level",
    "width",  # 4 or 8 bytes a value, or one of the widths in cpu/decode.py
    "slots",
    "keep_from",  # the slots to write out
    "keep_to",
    "first_slot",  # where slot `keep_from` goes
    "first_entry",  # its entry, or for a page of indices the first of the dictionary
    "dictionary_size",
)

# `nulls` and `string_bytes` count kept slots; `rows` counts the slots that start a row.
RESULT = record("status", "nulls", "rows", "string_bytes")


class Outputs(NamedTuple):
    """The tensors that one column's pages are decoded into.

    The entries of strings are int64 positions in the buffer, with int32 lengths.
    """

    entries: Tensor
    lengths: Tensor | None
    codes: Tensor | None
    levels: Tensor | None
    repeats: Tensor | None


def decode_pages(buffer: Tensor, jobs: Array, outputs: Sequence[Outputs]) -> Array:
    """Run the jobs, wait for them, and return a RESULT for each."""
    if buffer.is_cuda:
        addresses = [[0 if tensor is None else tensor.data_ptr() for tensor in column] for column in outputs]
        tables = upload(np.concatenate([jobs.view(np.int64), np.ravel(addresses)]), buffer.device)
        on_device = torch.empty(len(jobs) * RESULT.itemsize, dtype=torch.uint8, device=buffer.device)
        columns = tables[jobs.nbytes // 8 :]
        cuda.launch(
            "decode.decode_pages", len(jobs) * cuda.WARP, buffer, tables, len(jobs), columns, on_device
        )
        return download(on_device).view(RESULT)
    results = np.zeros(len(jobs), RESULT)
    for index, column in enumerate(outputs):
        arrays = [
            np.empty(0, np.uint8) if tensor is None else tensor.numpy().view(np.uint8) for tensor in column
        ]
        cpu.decode_pages(buffer.numpy(), jobs, results, index, *arrays)
    return results
