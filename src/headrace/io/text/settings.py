"""The record of how text files were read, which a model keeps in order to read new files the same way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from headrace.errors import HeadraceError
from headrace.io.text.options import TextOptions
from headrace.schema import Schema

VERSION_1_SETTINGS: Mapping[str, Any] = {"version": 1, "encoding": "windows-1252"}
"""For models that were saved without settings: files are read by the rules that those were trained with."""

_VERSION = 2


@dataclass(frozen=True)
class ColumnSettings:
    """How one column was read. A convention is None where nothing settled it."""

    type: str | None = None
    decimal: str | None = None
    day_first: bool | None = None

    def __post_init__(self) -> None:
        TextOptions(decimal=self.decimal, day_first=self.day_first)

    @property
    def is_text(self) -> bool:
        return self.type in ("string", "large_string")


@dataclass(frozen=True)
class TextSettings:
    """How every ambiguity of some text files was settled. The defaults stand for no record at all.

    Fields with the name of a text option hold its value. A new file is read by them wherever the user gives
    no option and the file does not prove otherwise.

    >>> TextSettings.from_json({"version": 2, "columns": {"price": {"decimal": ","}}}).column("price").decimal
    ','
    """

    version: int = _VERSION
    encoding: str | None = None
    sep: str | None = None
    quote: str | None = None
    escape: str | None = None
    trim_spaces: bool = False
    names: Sequence[str] | None = None
    """Only for files without a header."""
    skip_lines: int = 0
    skipped_checksum: int | None = None
    """The CRC-32 of the last skipped line, by which a header that `names` replaced is known again."""
    null_words: Sequence[str] | None = None
    columns: Mapping[str, ColumnSettings] = field(default_factory=dict)

    @classmethod
    def from_json(cls, saved: Mapping[str, Any] | None, where: object = "the model") -> Self:
        try:
            values = dict({} if saved is None else saved)
            columns = {name: ColumnSettings(**each) for name, each in values.pop("columns", {}).items()}
            settings = cls(**values, columns=columns)
            TextOptions(
                **{each.name: values[each.name] for each in fields(TextOptions) if each.name in values}
            )
            if settings.version not in (1, _VERSION) or settings.skip_lines is None:
                raise ValueError("they are of an unknown version")
        except (AttributeError, TypeError, ValueError, HeadraceError) as error:
            raise HeadraceError(
                f"The text settings of {where} are not valid ({str(error).rstrip('.')}). "
                "Restore the saved files, or upgrade Headrace if a newer release wrote them."
            ) from None
        return settings

    def to_json(self) -> dict[str, Any]:
        saved = {
            name: list(each) if isinstance(each, list | tuple) else each for name, each in vars(self).items()
        }
        return saved | {"columns": {name: dict(vars(each)) for name, each in self.columns.items()}}

    @property
    def is_version_1(self) -> bool:
        """Version 1 kept the spaces after separators, and took JSON's types from pyarrow alone."""
        return self.version == 1

    def column(self, name: str) -> ColumnSettings:
        return self.columns.get(name, _NOTHING_SETTLED)


_NOTHING_SETTLED = ColumnSettings()
NO_SETTINGS = TextSettings()


def for_columns(saved: Mapping[str, Any] | None, fitted: Schema) -> dict[str, Any]:
    """The settings for a workflow with these `fitted` columns, from text or not. Its text stays text."""
    settings = TextSettings.from_json(saved)
    columns = {each.name: replace(settings.column(each.name), type=str(each.dtype)) for each in fitted}
    return replace(settings, columns=columns).to_json()


def would_differ(current: Mapping[str, Any], remembered: Mapping[str, Any]) -> bool:
    """Whether files that were read with the `current` settings may give other values by the `remembered`."""
    now, then = TextSettings.from_json(current), TextSettings.from_json(remembered)
    if then.is_version_1 and (now.trim_spaces or now.sep is None):
        return True
    of_files = ("sep", "quote", "escape", "trim_spaces", "names", "null_words")
    if any(getattr(then, name) not in (None, False, getattr(now, name)) for name in of_files):
        return True
    if now.encoding != "utf-8" and then.encoding not in (None, now.encoding):
        return True
    return any(
        _column_differs(now.columns[name], column, then.is_version_1)
        for name, column in then.columns.items()
        if name in now.columns
    )


def _column_differs(now: ColumnSettings, then: ColumnSettings, is_version_1: bool) -> bool:
    if then.is_text:
        # Version 1 read such integers and then made text of them, and its unfinished jobs expect that.
        return not (now.is_text or (is_version_1 and now.type == "int64"))
    usual_decimal = None if now.is_text else "."
    return then.decimal not in (None, now.decimal or usual_decimal) or then.day_first not in (
        None,
        now.day_first,
    )
