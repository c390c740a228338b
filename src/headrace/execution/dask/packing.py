"""Pickles whose large buffers stay apart, so that Dask sends them without a copy."""

import io
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.execution.dask.tasks import SentOnce

Frames = list[NDArray[np.uint8]]
"""A pickle, and then its buffers."""

Label = str
"""An item's name among the workers: that of their cache, a slash, and its own."""

_SMALL_BYTES = 1 << 16
_ALIGNMENT = 16


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, item: object) -> Any:
        return (isinstance(item, SentOnce) and item.by_reference()) or super().reducer_override(item)


class _LabellingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    label_of: Callable[[Any], Label]

    def persistent_id(self, item: object) -> Label | None:
        is_large = isinstance(item, pa.Table) and item.nbytes > _SMALL_BYTES
        return self.label_of(item) if is_large or isinstance(item, SentOnce) else None


class _Unpickler(pickle.Unpickler):
    item_of: Callable[[Label], Any]

    def persistent_load(self, label: Label) -> Any:
        return self.item_of(label)


def packed(item: object, label_of: Callable[[Any], Label] | None = None) -> Frames:
    """Statistics on disk stay there. With `label_of`, all statistics and large tables are only named."""
    file, buffers = io.BytesIO(), list[memoryview]()

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes > _SMALL_BYTES:
            buffers.append(buffer.raw())
        return not is_large

    pickler = (_LabellingPickler if label_of else _Pickler)(file, buffer_callback=stays_inside)
    if label_of:
        pickler.label_of = label_of
    pickler.dump(item)
    return [np.frombuffer(each, np.uint8) for each in (file.getbuffer(), *buffers)]


def unpacked(frames: Frames, item_of: Callable[[Label], Any] | None = None) -> Any:
    """The item, which shares the buffers' memory."""
    # Dask may leave a buffer right behind a message's header, and kernels need aligned values.
    buffers = [each.copy() if each.ctypes.data % _ALIGNMENT else each for each in frames[1:]]
    unpickler = _Unpickler(io.BytesIO(frames[0].data), buffers=[each.data for each in buffers])
    if item_of:
        unpickler.item_of = item_of
    return unpickler.load()


def size_of(frames: Frames) -> int:
    return sum(map(len, frames))
