"""Compiling the usual kernels side by side, the first time that Parquet is opened after installing.

Numba compiles one kernel at a time in a process, so child processes put the others in the cache on disk. They
are forked, because a new interpreter would spend longer on its imports than most kernels take to compile.
"""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numba
import numpy as np
import torch

from headrace.errors import HeadraceError
from headrace.io.parquet import encoder, footer_template, page_layout, pages, thrift
from headrace.io.parquet.footer_template import NEW_CHUNK
from headrace.io.parquet.page_layout import NEW_PAGE
from headrace.io.parquet.pages import PAGE, PART, TOTALS
from headrace.kernels.cpu import decode, encode, hashing, snappy, sorting
from headrace.kernels.cpu.disk_cache import is_uncached
from headrace.kernels.cuda.compiler import binary_of
from headrace.kernels.decode import JOB, RESULT
from headrace.kernels.encode import DICTIONARY, PIECE
from headrace.kernels.inflate import BLOCK
from headrace.runtime.device import may_start_early
from headrace.runtime.threads import core_count

Call = tuple[Any, Sequence[Any]]
"""A kernel and its arguments: for a flat array the type of its items, and otherwise an example."""

_U8, _I32, _I64 = map(np.dtype, (np.uint8, np.int32, np.int64))
_MATRIX = np.empty((0, 0), np.int64)
FOOTER: Call = (thrift.read_records, [_U8, 0, 0, 0, _I64, _MATRIX, _MATRIX])
# The slowest of those that are needed soonest come first.
ON_HOST: list[Call] = [
    (pages.scan_parts, [_U8, PART, 0, 0, PAGE, pages.header_room()]),
    (pages.describe_page, [_I64, 0, 0, np.zeros(1, PART)[0], np.zeros(1, PAGE)[0]]),
    (pages.fill_jobs, [PART, PAGE, TOTALS, JOB]),
    (page_layout.fill_pieces, [NEW_PAGE, PIECE, _U8]),
    (encoder._find_min_max, [_U8, NEW_PAGE, PIECE, NEW_CHUNK]),
    (footer_template._put_row_groups, [_U8, np.empty((0, 0), NEW_CHUNK), _I64, _U8, _I64]),
]
WITHOUT_GPU: list[Call] = [
    (decode.decode_pages, [_U8, JOB, RESULT, 0, *[_U8] * 5]),
    (snappy.inflate_all, [_U8, BLOCK]),
    (encode.build_dictionaries, [DICTIONARY, _I64]),
    (hashing.probe, [_I64, _I64, _U8, _I64, _I64, _U8, _I64, _I32, False]),
    (sorting.radix_order, [_I64] * 3),
    (encode.assemble, [_U8, PIECE, _U8]),
]
ON_GPU = ("snappy", "decode", "gather", "hashing", "encode")
# A child may inherit a lock that another thread held. It then ends, and frees the kernel that it had locked.
_MAX_SECONDS_FOR_KERNEL = 60


@cache
def precompile(device: torch.device) -> None:
    """Start compiling those that are not cached, on the idle cores. The children end with this process."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return
    calls = [*WITHOUT_GPU, *ON_HOST] if device.type == "cpu" else ON_HOST
    missing = [call for call in calls if is_uncached(call[0])]
    if core_count() > len(missing) + 1 and missing and is_uncached(FOOTER[0]):
        missing.insert(0, FOOTER)  # This process needs it at once, but its threads would slow the compiler.
    children = min(len(missing), core_count() - 1)
    with suppress(OSError):  # This process compiles what it needs all the same.
        for child in range(children):
            own = missing[child::children]
            multiprocessing.get_context("fork").Process(target=_compile, args=[own], daemon=True).start()
    if missing and may_start_early(device):  # A thread will do, since NVRTC lets go of the GIL.
        capability = torch.cuda.get_device_capability(device)
        threading.Thread(target=_compile_for_gpu, args=[capability], name="headrace-nvrtc").start()


def signature(arguments: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(
        numba.typeof(np.empty(0, each) if isinstance(each, np.dtype) else each) for each in arguments
    )


def _compile_for_gpu(capability: tuple[int, int]) -> None:
    with suppress(HeadraceError, RuntimeError):  # The first launch raises it again.
        for name in ON_GPU:
            binary_of(name, capability)


def _compile(calls: Sequence[Call]) -> None:
    # The parent's files, locks and sockets must close when it closes them, and its objects must not end here.
    gc.disable()
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    for kernel, arguments in calls:
        signal.alarm(_MAX_SECONDS_FOR_KERNEL)
        kernel.compile(signature(arguments))
