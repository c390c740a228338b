"""Memory-mapped files, and keeping their pages from adding up in resident memory."""

import ctypes
import mmap
import threading
import time
import weakref
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa

# PyDLL keeps the GIL, which a call for each of many files would otherwise wait for each time.
_madvise = ctypes.PyDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_SECONDS_BETWEEN_DROPS = 0.002


def mapped_files(paths: Iterable[Path]) -> dict[Path, pa.Buffer]:
    """Read-only. A page that is touched stays resident for as long as any slice of its file lives."""
    buffers = {}
    for path in paths:
        with pa.memory_map(str(path)) as file:
            buffers[path] = file.read_buffer()
    return buffers


def lightly_mapped_files(paths: Iterable[Path]) -> dict[Path, pa.Buffer]:
    """For a reader that goes through all of them: a thread keeps handing the touched pages back."""
    mappings = {path: _Mapping(buffer) for path, buffer in mapped_files(paths).items()}
    references = [weakref.ref(mapping) for mapping in mappings.values()]
    threading.Thread(target=_keep_dropping, args=(references,), name="headrace-pages", daemon=True).start()
    return {
        path: pa.foreign_buffer(mapping.buffer.address, mapping.buffer.size, base=mapping)
        for path, mapping in mappings.items()
    }


def drop_pages(file: pa.Buffer) -> None:
    """`file` must be a whole mapped file. Its pages are mapped again when they are next touched."""
    _madvise(file.address, file.size, mmap.MADV_DONTNEED)


class _Mapping:
    """Unlike its buffer's Python object, it lives exactly as long as the slices do."""

    def __init__(self, buffer: pa.Buffer) -> None:
        self.buffer = buffer


def _keep_dropping(references: list[weakref.ref[_Mapping]]) -> None:
    while references := [reference for reference in references if _dropped(reference())]:
        time.sleep(_SECONDS_BETWEEN_DROPS)


def _dropped(mapping: _Mapping | None) -> bool:
    if mapping is not None:
        drop_pages(mapping.buffer)
    return mapping is not None
