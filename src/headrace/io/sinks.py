"""Output files, local or remote. Bytes come with their position, from any thread and in any order."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from headrace.io.remote import AnyPath, RemotePath, as_os_errors, forget_listings

# S3 takes 10,000 blocks for an object, so even with the smallest a file may have 167 GB.
_MIN_BLOCK_BYTES, _MAX_BLOCK_BYTES = 16 << 20, 512 << 20


class LocalSink:
    """A local output file. It holds no descriptor between writes, so any number may be open."""

    max_buffered = 0

    def __init__(self, path: Path) -> None:
        self._path = path

    def write(self, at: int, buffers: Sequence[memoryview]) -> None:
        with os.fdopen(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(at)
            file.writelines(buffers)

    def close(self) -> None:
        """Every write has closed the file already."""


class StreamSink:
    """An upload to a URL. It can only be appended to, so bytes that come early wait for their turn.

    Each block is a request, so blocks are as large as `room`, in bytes of memory, allows.
    """

    def __init__(self, path: RemotePath, room: int) -> None:
        self._block = min(max(1, room // 2 // _MIN_BLOCK_BYTES) * _MIN_BLOCK_BYTES, _MAX_BLOCK_BYTES)
        self.max_buffered = 2 * self._block
        self._path, self._size, self._turn = path, 0, threading.Lock()
        self._early: dict[int, Sequence[memoryview]] = {}
        self._stream: Any = None

    def write(self, at: int, buffers: Sequence[memoryview]) -> None:
        with self._turn, as_os_errors(self._path):
            if self._stream is None:
                self._stream = self._path.open("wb", self._block)
            if any(buffer.nbytes for buffer in buffers):
                self._early[at] = buffers
            while self._size in self._early:
                for buffer in self._early.pop(self._size):
                    for start in range(0, buffer.nbytes, _MIN_BLOCK_BYTES):
                        self._stream.write(buffer[start : start + _MIN_BLOCK_BYTES])
                    self._size += buffer.nbytes

    def close(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            with as_os_errors(self._path):
                stream.close()
            forget_listings(self._path)


Sink = LocalSink | StreamSink


def sink_at(path: AnyPath, room: int = 0) -> Sink:
    return LocalSink(path) if isinstance(path, Path) else StreamSink(path, room)
