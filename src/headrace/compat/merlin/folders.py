"""A dataset's folder as Merlin writes it: `part_<i>.parquet`, and the files that describe those."""

import json
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from headrace.dataset import LazyTable
from headrace.dataset.hive import partition_keys
from headrace.dataset.output import Output, options_for, write_output
from headrace.distributed.ranks import on_first_rank
from headrace.errors import HeadraceError, repeated_name, whole_number
from headrace.io.commit.destination import Destination
from headrace.io.merlin.schema import as_proto_text
from headrace.io.remote import AnyPath, as_path

_FILE_SIZE = 256 * 10**6
_SCHEMA, _FILE_LIST, _METADATA = "schema.pbtxt", "_file_list.txt", "_metadata.json"
# Those that only Merlin writes would describe rows that are gone.
_DESCRIPTIONS = (_SCHEMA, _FILE_LIST, _METADATA, "_metadata", ".merlin/schema.json")


class _MerlinFolder(Destination):
    """A folder whose other files stay. The parts get `names`, or else are numbered and replace all such."""

    def __init__(
        self, folder: AnyPath, table: LazyTable, names: Sequence[str], suffix: str, replaces_keys: bool | None
    ) -> None:
        """`replaces_keys` says whether hive folders may be replaced, and is None if none are written."""
        super().__init__(folder, overwrite=True)
        self._names, self._suffix, self._replaces_keys = names, suffix, replaces_keys
        self._inputs = {str(file.resolve()) for file in table.inputs}

    def part_name(self, number: int, count: int) -> str:
        return self._names[number] if self._names else f"part_{number}{self._suffix}"

    def replaced(self) -> list[AnyPath]:
        if not self.folder.is_dir():
            return super().replaced()
        descriptions = [file for name in _DESCRIPTIONS if (file := self.folder / name).is_file()]
        found = [*descriptions, *self._parts_in(self.folder)]
        if read := [file for file in found if str(file) in self._inputs]:
            raise HeadraceError(f"{read[0]} is this dataset's own input. Write to another folder.")
        return found

    def _parts_in(self, folder: AnyPath) -> list[AnyPath]:
        found, numbered = [], re.compile(rf"part[_.][0-9]+{re.escape(self._suffix)}")
        for entry in folder.iterdir():
            if self._replaces_keys is not None and "=" in entry.name and entry.is_dir():
                inside = self._parts_in(entry) if self._replaces_keys else []
                if not self._replaces_keys or not set(entry.iterdir()) <= set(inside):
                    raise HeadraceError(
                        f"{entry} already exists. Write to a new folder, or pass overwrite=True to replace "
                        "all such folders, if they hold nothing but parts."
                    )
                found += [*inside, entry]
            elif entry.name in self._names if self._names else numbered.fullmatch(entry.name):
                found.append(entry)
        return found


def listed_parts(folder: Path) -> list[Path]:
    """The parts that a folder's description names, if it also has subfolders, such as a saved workflow."""
    if not (folder / _METADATA).is_file():
        return []
    if not any(entry.is_dir() and entry.name[0] not in "._" for entry in folder.iterdir()):
        return []
    try:
        return [
            folder / each["file_name"] for each in json.loads((folder / _METADATA).read_bytes())["file_stats"]
        ]
    except (ValueError, LookupError, TypeError) as error:
        raise HeadraceError(f"{folder / _METADATA} lists no files. Name them with a glob.") from error


def write_folder(
    table: LazyTable,
    path: str | os.PathLike[str],
    *,
    files: int | Sequence[str] | None,
    suffix: str,
    partition_on: str | Sequence[str] | None,
    seed: int | None,
    roles: Mapping[str, Sequence[str]],
    overwrite: bool,
    storage_options: Any,
) -> None:
    """`files` is their number, their names, or None for one for each input file. A `seed` shuffles."""
    folder = as_path(path, options_for(table, path, storage_options))
    keys = partition_keys(table.schema, partition_on)
    places = {name: place for place, name in enumerate(table.schema.names)}
    columns = {
        role: [{"col_name": name, "index": places[name]} for name in table.schema.select(names).names]
        for role, names in roles.items()
    }
    written: dict[str, int] = {}
    table.check_same_on_every_rank()
    for rows, names, count in _writes(table, files, suffix):
        destination = _MerlinFolder(folder, table, names, suffix, overwrite if keys else None)
        output = Output(table.schema, keys, "auto", _FILE_SIZE, None if keys else count)
        ordered = rows if seed is None else rows.shuffle(seed)
        write_output(output, destination, ordered, partial(getattr, rows, "num_rows"))
        base, longer = divmod(rows.num_rows, count)
        written |= {destination.part_name(each, count): base + (each < longer) for each in range(count)}
    table.origin.kept.release()

    def describe() -> None:
        with destination.write_errors():
            (folder / _SCHEMA).write_bytes(as_proto_text(table.schema).encode())
            if not keys:
                stats = [{"file_name": name, "num_rows": rows} for name, rows in written.items()]
                (folder / _METADATA).write_bytes(json.dumps({"file_stats": stats, **columns}).encode())
                lines = [len(written), *(folder / name for name in written)]
                (folder / _FILE_LIST).write_bytes("".join(f"{line}\n" for line in lines).encode())

    on_first_rank(describe)


def _writes(
    table: LazyTable, files: int | Sequence[str] | None, suffix: str
) -> list[tuple[LazyTable, Sequence[str], int]]:
    """The rows of each write, with the names of its files if they are not numbered, and their count."""
    if isinstance(files, list | tuple):
        return [(table, _checked(files), len(files))]
    if files is not None:
        return [(table, (), whole_number("output_files", files, minimum=1))]
    source = table.origin.kept.parent
    if not hasattr(source, "segment_files"):
        raise HeadraceError(
            "preserve_files needs the rows of some files, neither filtered nor grouped. Use output_files."
        )
    rows: Counter[Any] = Counter()
    for file, count in zip(source.segment_files, source.segment_rows, strict=True):
        rows[file] += count
    stems = (re.sub(r"\.(parquet|csv)$", "", file.path.name) if suffix else file.path.name for file in rows)
    writes: list[tuple[LazyTable, Sequence[str], int]] = []
    start = 0
    for name, count in zip(_checked([stem + suffix for stem in stems]), rows.values(), strict=True):
        writes.append((table.slice(range(start, start + count)), [name], 1))
        start += count
    return writes or [(table, (), 1)]


def _checked(names: Sequence[str]) -> Sequence[str]:
    if strange := [
        name for name in names if not isinstance(name, str) or PurePath(name).name != name or "=" in name
    ]:
        raise HeadraceError(
            f"{strange[0]!r} cannot name an output file. Give a name without a folder or '='."
        )
    if name := repeated_name(names):
        raise HeadraceError(f"Two output files would be named {name!r}. Give output_files distinct names.")
    return names
