"""From what a user passes as a dataset to the source that reads it."""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.formats.csv import CsvSource
from headrace.formats.files import InputFile
from headrace.formats.frames import FrameSource, frame_to_arrow, is_frame
from headrace.formats.parquet import ParquetSource
from headrace.formats.parquet.spec import MAGIC
from headrace.formats.source import Source

_PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
# Spark and Merlin leave such files beside the data.
_SIDE_FILE = re.compile(r"[._].*|schema\.pbtxt")


def open_source(
    source: Any, dtypes: Mapping[str, pa.DataType], names: Sequence[str] | None, sep: str | None
) -> tuple[Source, list[Path]]:
    """The source, and the files that it reads."""
    if is_frame(source):
        _refuse_text_options("a frame", names, sep)
        return FrameSource(frame_to_arrow(source), dtypes), []
    entries = source if isinstance(source, list | tuple) else [source]
    if not entries or not all(isinstance(entry, str | os.PathLike) for entry in entries):
        raise HeadraceError(
            f"A Dataset cannot be made from {type(source).__name__} {str(source)[:60]}. "
            "Give a file, folder or glob, a list of those, or an Arrow, pandas or Polars frame."
        )
    files = [InputFile.at(path) for entry in entries for path in _files_at(os.fspath(entry))]
    paths = [file.path for file in files]
    parquet = [file for file in files if _is_parquet(file)]
    if not parquet:
        return CsvSource(files, names=names, sep=sep, dtypes=dtypes), paths
    if len(parquet) < len(files):
        other = next(file for file in files if file not in parquet)
        raise HeadraceError(f"{parquet[0]} is Parquet but {other} is not. Pick one kind with a glob.")
    _refuse_text_options(f"the Parquet file {files[0]}", names, sep)
    return ParquetSource(files, dtypes), paths


def _refuse_text_options(what: str, names: Sequence[str] | None, sep: str | None) -> None:
    if names is not None or sep is not None:
        raise HeadraceError(f"`names` and `sep` apply to text files, not to {what}. Leave them out.")


def _is_parquet(file: InputFile) -> bool:
    if file.path.suffix.lower() in _PARQUET_SUFFIXES:
        return True
    return all(file.read(at, len(MAGIC)).tobytes() == MAGIC for at in (0, max(file.size - len(MAGIC), 0)))


def _files_at(entry: str) -> list[Path]:
    if "://" in entry:
        raise HeadraceError(f"{entry} is a URL. Give a path on a mounted file system.")
    path = Path(entry).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        files = list(_files_under(path))
    elif glob.has_magic(entry):
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)), key=_natural_order)  # noqa: PTH207
        files = list(dict.fromkeys(file for match in matches for file in _data_files(match)))
    elif path.exists():
        raise HeadraceError(
            f"{entry} is not a regular file, and Headrace reads more than once. Save it first."
        )
    else:
        raise HeadraceError(f"{entry} does not exist. Check the path, which starts from {Path.cwd()}.")
    if not files:
        raise HeadraceError(f"There are no data files at {entry}. Check the path.")
    return files


def _files_under(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir(), key=_natural_order):
        yield from _data_files(path)


def _data_files(path: Path) -> Iterator[Path]:
    if not _SIDE_FILE.fullmatch(path.name):
        yield from _files_under(path) if path.is_dir() else [path]


def _natural_order(path: Path) -> list[tuple[int, str]]:
    """Puts day_2 before day_10."""
    parts = re.split(r"([0-9]+)", str(path))
    return [(int(part) if index % 2 else 0, part) for index, part in enumerate(parts)]
