"""Records: the JSON files that describe what Headrace saves, and the checksums that they carry.

A record's `checksums` cover its own content and the files that belong with it, so a folder that was damaged,
edited or mixed with another is refused. The first release wrote none, and such records still open.

>>> record = json.loads(record_bytes({"format": 1, "rows": 3}))
>>> verify(record)
>>> verify(record | {"rows": 4})
Traceback (most recent call last):
ValueError: its content does not match its checksum
"""

import dataclasses
import hashlib
import json
import os
import types
import typing
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from headrace.errors import HeadraceError
from headrace.runtime.threads import on_all_cores

_CHECKSUMS_VERSION = 1
# Both are part of the format.
_BLOCK_BYTES, _DIGITS = 8 << 20, 16


class RecordError(HeadraceError):
    """A saved file cannot be used. The message names it, so `reading` lets this pass."""


def record_bytes(content: Mapping[str, Any], files: Mapping[str, str] | None = None) -> bytes:
    """The record with its checksums. `files` has the checksum of each file that belongs with it."""
    record = json.loads(json.dumps(content))
    record["checksums"] = {"format": _CHECKSUMS_VERSION, "files": dict(files or {})}
    record["checksums"]["record"] = _content_checksum(record)
    return (json.dumps(record, indent=1) + "\n").encode()


def parse_record(data: bytes, name: object, newest_format: int) -> dict[str, Any]:
    """The verified content of the record called `name`. Call it within `reading`."""
    record: dict[str, Any] = json.loads(data)
    check_type(record, dict[str, Any], "the content")
    check_type(record["format"], int, "format")
    if record["format"] < 1:
        raise ValueError("its format is not a version")
    if record["format"] > newest_format or record.get("checksums", {}).get("format", 0) > _CHECKSUMS_VERSION:
        raise RecordError(f"{name} was saved by a newer Headrace. Upgrade Headrace to use it.")
    verify(record)
    return record


def verify(record: Mapping[str, Any]) -> None:
    if "checksums" in record and record["checksums"]["record"] != _content_checksum(record):
        raise ValueError("its content does not match its checksum")


def checksum_of(record: Mapping[str, Any]) -> str | None:
    """One checksum for a record and all of its files."""
    return record["checksums"]["record"] if "checksums" in record else None


def verify_file(record: Mapping[str, Any], file: Path) -> None:
    """Refuse a file that is not the one that was saved with the record."""
    if "checksums" in record and record["checksums"]["files"][file.name] != file_checksum(file):
        raise ValueError("it does not match its checksum, so it has changed or is from another save")


def file_checksum(file: Path) -> str:
    """A digest of the CRC-32 of each block. Tables take many GB, and blocks can be read on all cores."""
    with file.open("rb") as stream:
        size = os.fstat(stream.fileno()).st_size

        def crc(start: int) -> int:
            return zlib.crc32(os.pread(stream.fileno(), min(_BLOCK_BYTES, size - start), start))

        return _digest([size, *on_all_cores(crc, range(0, size, _BLOCK_BYTES))])


@contextmanager
def reading(file: object, fix: str) -> Iterator[None]:
    """Turn whatever goes wrong in making sense of `file` into an error that names it, and gives the `fix`."""
    try:
        yield
    except (RecordError, MemoryError):
        raise
    except HeadraceError as error:
        raise RecordError(f"{file} cannot be used. {error}") from error
    except Exception as error:
        cause = " ".join((str(error) if type(error) is ValueError else repr(error)).split())
        raise RecordError(f"{file} is missing or damaged ({cause}). {fix}") from error


def check_type(value: Any, hint: Any, name: str) -> None:
    """Refuse JSON that does not have the type `hint`. A dataclass or a TypedDict stands for an object."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        if not (value is None and type(None) in arguments):
            check_type(value, arguments[0], name)  # Only `X | None` is understood.
    elif origin in (list, tuple):
        check_type(value, list, name)
        hints = arguments if origin is tuple else arguments * len(value)
        if len(hints) != len(value):
            raise ValueError(f"{name} must have {len(hints)} entries")
        for number, pair in enumerate(zip(value, hints, strict=True)):
            check_type(*pair, f"{name}[{number}]")
    elif origin is dict or dataclasses.is_dataclass(hint) or typing.is_typeddict(hint):
        check_type(value, dict, name)
        known = dict.fromkeys(value, arguments[1]) if origin else typing.get_type_hints(hint)
        for key in known.keys() & value.keys():
            check_type(value[key], known[key], f"{name}.{key}")
    elif origin is typing.Literal:
        if value not in arguments:
            raise ValueError(f"{name} is {value!r}, and must be one of {arguments}")
    elif hint is not Any and type(value) not in ((int, float) if hint is float else (hint,)):
        raise ValueError(f"{name} is {value!r:.80}, and must be of type {hint.__name__}")


class SavedColumn(typing.TypedDict):
    """A column as `Schema.to_json` writes it."""

    name: str
    tags: list[str]
    cardinality: int | None
    properties: dict[str, Any]


def _content_checksum(record: Mapping[str, Any]) -> str:
    """Of the parsed content, so that spacing and line endings do not count."""
    checksums = {key: value for key, value in record["checksums"].items() if key != "record"}
    return _digest({**record, "checksums": checksums})


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:_DIGITS]
