"""Python objects in spill files. The processes that open one share the memory of its arrays and tables."""

import pickle
from typing import Any

from headrace.execution.spill import SpillBlock
from headrace.runtime.mapped_files import mapped_files
from headrace.runtime.scratch import Scratch, spill_errors

_ALIGNMENT = 64


def spill_object(scratch: Scratch, item: object) -> SpillBlock:
    """The block has a pickle with the sizes of its buffers, and then those."""
    buffers: list[pickle.PickleBuffer] = []
    payload = pickle.dumps(item, protocol=5, buffer_callback=buffers.append)
    head = pickle.dumps((payload, [len(each.raw()) for each in buffers]))
    parts: list[bytes | memoryview] = [
        len(head).to_bytes(_ALIGNMENT),
        head,
        *(each.raw() for each in buffers),
    ]
    path = scratch.new_file()
    with spill_errors(scratch.path), path.open("wb") as file:
        for part in parts:
            file.write(part)
            file.write(bytes(-len(part) % _ALIGNMENT))
        return SpillBlock(path, 0, file.tell(), rows=0, uneven_bytes=())


def mapped_object(block: SpillBlock) -> Any:
    """Its buffers are read-only, and outlive the file's name."""
    with spill_errors(block.file.parent):
        data = mapped_files([block.file])[block.file].slice(block.offset, block.nbytes)
    end = _ALIGNMENT + int.from_bytes(data[:_ALIGNMENT].to_pybytes())
    (payload, sizes), buffers = pickle.loads(data[_ALIGNMENT:end]), []
    for size in sizes:
        start = end + -end % _ALIGNMENT
        buffers.append(data[start : (end := start + size)])
    return pickle.loads(payload, buffers=buffers)
