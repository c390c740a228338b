"""The vocabularies in a Merlin `categories/` folder. The pickle beside that folder is never opened.

`unique.<name>.parquet` is a file or a folder of parts, and a value's id is its pandas index. Before 23.06
the first row was a null that stood for nulls and unseen values, with id 0.
"""

import json
import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from headrace.errors import HeadraceError

_FILE_NAME = re.compile(r"unique\.(.+)\.parquet")


class Categories(NamedTuple):
    """One vocabulary as NVTabular's Categorify saved it."""

    values: list[pa.ChunkedArray]
    """One column, or those of a combination, in the order of the ids."""
    counts: pa.ChunkedArray | None
    first_id: int | None
    """None if the writer kept no index."""
    shares_id_zero: bool
    """Whether the layout is that from before 23.06."""


def read_folder(path: str | os.PathLike[str]) -> dict[str, Categories]:
    """By name, from a saved workflow or from its `categories/` itself."""
    folder = Path(path).expanduser()
    folder = folder / "categories" if (folder / "categories").is_dir() else folder
    files = {
        found[1]: file
        for file in sorted(folder.glob("unique.*"))
        if (found := _FILE_NAME.fullmatch(file.name))
    }
    if not files:
        raise HeadraceError(
            f"{path} has no categories/unique.<column>.parquet. "
            "Give the folder of NVTabular's workflow.save, or Categorify's out_path."
        )
    return {name: read_categories(file, name) for name, file in files.items()}


def read_categories(path: Path, name: str) -> Categories:
    try:
        parts = [_read_part(file) for file in _parts(path)]
        table = pa.concat_tables([part for part, _ in parts], promote_options="permissive")
        first_id = _first_id([(len(part), start) for part, start in parts if len(part)])
    except (OSError, ValueError, LookupError, TypeError, pa.ArrowException) as error:
        raise HeadraceError(
            f"{path} cannot be read as a vocabulary of Merlin's: {error}. Copy it again from the original."
        ) from error
    size = next((each for each in (f"{name}_size", f"{name}_count") if each in table.column_names), None)
    names = [name] if name in table.column_names else [each for each in table.column_names if each != size]
    is_null = np.ones(len(table), np.bool_)
    for column in table.select(names).columns:
        is_null &= column.is_null(nan_is_null=True).to_numpy()
    shares_id_zero = first_id is None and bool(is_null[:1].any())
    # A column without any values is saved as one null.
    skipped = int(shares_id_zero or is_null.tolist() == [True])
    if is_null[skipped:].any():
        raise HeadraceError(f"{path} has a null among its values, so Merlin did not write it. Restore it.")
    table = table.slice(skipped)
    counts = None if size is None else table[size]
    return Categories(table.select(names).columns, counts, 1 if shares_id_zero else first_id, shares_id_zero)


def _parts(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(path.glob("*.parquet"), key=lambda file: list(map(int, re.findall("[0-9]+", file.name))))


def _read_part(file: Path) -> tuple[pa.Table, int]:
    """Its rows and the index of the first, which is 0 if there is none."""
    with pq.ParquetFile(file) as parquet:
        table = parquet.read()
    indexes = json.loads((table.schema.metadata or {}).get(b"pandas", "{}")).get("index_columns", [])
    table = table.replace_schema_metadata()
    if not indexes:
        return table, 0
    (index,) = indexes
    if isinstance(index, str):
        ids, table = table[index].to_numpy(), table.drop_columns(index)
    else:
        ids = np.arange(index["start"], index["stop"], index["step"])
    if len(ids) != len(table) or (np.diff(ids) != 1).any():
        raise ValueError("its index does not count its rows one by one")
    return table, int(ids[0]) if len(ids) else 0


def _first_id(parts: list[tuple[int, int]]) -> int | None:
    if not any(start for _, start in parts):
        return None
    first = expected = parts[0][1]
    for rows, start in parts:
        if start != expected:
            raise ValueError(f"a part is missing, since one starts at id {start} and not {expected}")
        expected += rows
    return first
