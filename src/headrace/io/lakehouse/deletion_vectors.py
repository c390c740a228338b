"""Decodes deletion vectors, the bitmaps of a file's deleted rows, which Delta and Iceberg store alike."""

import zlib

import numpy as np

from headrace.io.lakehouse.snapshot import Rows

_MAGIC = (1681511377).to_bytes(4, "little")


def rows_in_record(file: bytes, offset: int) -> Rows:
    """From the record at `offset`: a length, a vector and its checksum."""
    start = offset + 4
    stop = start + int.from_bytes(file[offset:start], "big")
    if zlib.crc32(file[start:stop]).to_bytes(4, "big") != file[stop : stop + 4]:
        raise ValueError("a deletion vector does not match its checksum")
    return rows_in_vector(file[start:stop])


def rows_in_vector(vector: bytes) -> Rows:
    from pyroaring import BitMap64

    if not vector.startswith(_MAGIC):
        raise ValueError("a deletion vector is not a portable Roaring bitmap")
    return np.frombuffer(BitMap64.deserialize(vector[len(_MAGIC) :]).to_array(), np.int64)
