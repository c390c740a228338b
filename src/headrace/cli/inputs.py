"""Opening the data that a command names."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import pyarrow as pa

from headrace.cli.options import Preset, listed
from headrace.cli.text_flags import TextFlags
from headrace.dataset import Dataset, lazy_table_of
from headrace.dataset.listing import list_files
from headrace.errors import HeadraceError
from headrace.io.casting import booleans_of
from headrace.io.files import InputFile
from headrace.io.parquet.spec import MAGIC
from headrace.io.text.csv.titles import title_lines
from headrace.io.text.unpacking import first_text
from headrace.recipes.roles import Role, given_roles
from headrace.recipes.splits import Split
from headrace.schema import ColumnSchema, Schema
from headrace.table.dtypes import is_numeric, is_text

_CRITEO_LABEL = "label"
_CRITEO_COUNTS = [f"I{number}" for number in range(1, 14)]
_CRITEO_IDS = [f"C{number}" for number in range(1, 27)]


@dataclass(frozen=True)
class Reading:
    """The options that say how to read files, and where."""

    text: TextFlags
    preset: Preset | None
    device: str | None
    memory_limit: str | None
    client: object = None

    def __post_init__(self) -> None:
        if self.text["names"] is not None and self.preset is not None:
            raise HeadraceError("--names and --preset both name the columns. Give only one of them.")

    def open(self, path: str, *, like: Schema | None = None) -> Dataset:
        """With `like`, its columns are read in its types: a few ids may look like numbers by chance."""
        return self._open_like(path, like or Schema())[0]

    def with_label(self, dataset: Dataset, path: str, label: str) -> Dataset:
        """The dataset at `path`, opened again if its label is words such as yes and no."""
        if not is_text(dataset.schema[label].dtype):
            return dataset
        try:
            booleans_of(dataset.select([label]).head(1)[label])
        except pa.ArrowInvalid:
            return dataset
        return self.open(path, like=Schema([ColumnSchema(label, pa.bool_())]))

    def open_held_out(self, path: str | None, like: Schema) -> Split | None:
        """Validation or test rows. A value that does not fit its type is refused now, not after training."""
        if path is None:
            return None
        dataset, converted = self._open_like(path, like)
        if converted:
            with lazy_table_of(dataset.select(converted)).scan() as scan:
                list(scan.map("Checking types", lambda table, start: None))
        return Split(dataset, path)

    def _open_like(self, path: str, like: Schema) -> tuple[Dataset, list[str]]:
        dataset = self._open(path, {})
        converted = {
            column.name: column.dtype
            for column in like
            if column.name in dataset.schema and _differ(column.dtype, dataset.schema[column.name].dtype)
        }
        return self._open(path, converted) if converted else dataset, list(converted)

    def _open(self, path: str, dtypes: Mapping[str, pa.DataType]) -> Dataset:
        flags = dict(self.text)
        if self.preset == Preset.CRITEO:
            flags["names"], ids = _criteo_layout(path, flags["encoding"])
            dtypes = {**dict.fromkeys(ids, pa.string()), **dtypes}
        return Dataset(
            path,
            dtypes=dtypes,
            device=self.device,
            memory_limit=self.memory_limit,
            client=self.client,
            **flags,
        )


def as_spelled(name: str, columns: Collection[str]) -> str:
    """The column that a flag names, which may be in another letter case if only one can be meant."""
    matches = {column for column in columns if column.casefold() == name.casefold()}
    return matches.pop() if len(matches) == 1 else name


def columns_in(flag: str | None, columns: Collection[str]) -> list[str]:
    return [as_spelled(name, columns) for name in listed(flag)]


def criteo_roles(schema: Schema, given: Mapping[str, Role], path: str) -> dict[str, Role]:
    """The preset's role for every column that the user has given none. Extra columns are ignored."""
    named = {Role.CONTINUOUS: _CRITEO_COUNTS, Role.CATEGORICAL: _CRITEO_IDS}
    if Role.LABEL not in given.values():
        labels = [name for name in schema.names if name.lower() == _CRITEO_LABEL and name not in given]
        if not labels:
            raise HeadraceError(
                f"{path} has no label to train on. Give the logs that have one, or use --label."
            )
        named[Role.LABEL] = labels[:1]
    left = {role: [name for name in names if name not in given] for role, names in named.items()}
    return dict.fromkeys(schema.names, Role.IGNORE) | given_roles(schema, left, path) | dict(given)


def _differ(fitted: pa.DataType, found: pa.DataType) -> bool:
    # Ops take any number for another, whereas a cast would refuse 2.5 in a column fitted on integers.
    return bool(fitted != found and fitted != pa.null() and not (is_numeric(fitted) and is_numeric(found)))


def _criteo_layout(path: str, encoding: str | None) -> tuple[list[str] | None, list[str]]:
    """The names to give the columns, if the files have none, and the columns to read as text."""
    file = InputFile.at(list_files([path], None)[0].path)
    if file.read(0, len(MAGIC)).tobytes() == MAGIC:
        return None, []
    head = first_text(file, encoding)
    line = head.split("\n", title_lines(head, None))[-1].lstrip("\r\n").partition("\n")[0]
    fields = [field.strip('\r" ') for field in re.split("[\t,;|]", line)]
    features = _CRITEO_COUNTS + _CRITEO_IDS
    if set(features) <= set(fields):
        return None, _CRITEO_IDS
    if len(fields) == len(features):
        return features, _CRITEO_IDS
    # The reader has better advice for what is not text at all, such as a zip archive.
    if len(fields) == len(features) + 1 or "\ufffd" in line:
        return [_CRITEO_LABEL, *features], _CRITEO_IDS
    raise HeadraceError(
        f"The first line of {file} has {len(fields)} fields, but Criteo's logs have 40, or 39 without the "
        "label. Leave out --preset for other data."
    )
