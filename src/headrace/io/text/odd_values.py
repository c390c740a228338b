"""Warnings for a column whose author seems to have meant something else than what is read.

A sample of the first rows tells what was meant, so that ordinary text costs no further reading.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.io.text import value_kinds as kind
from headrace.io.text.column_types import NULLS, TextColumn, inferred_type
from headrace.io.text.conversion import as_text_advice, dtypes_advice, null_advice, shortened
from headrace.io.text.options import TextOptions
from headrace.table.dtypes import is_bytes

_NUMBER, _TIME, _BOOLEAN = "a number", "a date or time", "true or false"
_PLAIN_FORMS = {
    _NUMBER: "as 1299.5, without units or spaces",
    _TIME: "as 2024-05-09 or 2024-05-09 13:30, with a time zone in all rows or in none",
    _BOOLEAN: "as true or false",
}

_DIGITS, _CURRENCY = r"\d+(?:[.,]\d+|[\s'\u2019]\d{3})*", r"(?:[A-Z]{0,2}[$¢£¥\u20a0-\u20bf]|USD|EUR|GBP|CHF)"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_ALMOST = {
    _NUMBER: re.compile(
        rf"(?:[-(\u2212<>~]|\+(?!\d{{7}}))?(?:{_CURRENCY}\s?-?)?{_DIGITS}"
        rf"(?:\s?(?:{_CURRENCY}|%|°[CF]?|[kcm]m|kg|m[ls]|min)|\s[^\W\d]{{1,3}})?[-)]?"
    ),
    _TIME: re.compile(
        rf"(?:[A-Z][a-z]+,? )?(?:\d\d?[-/ ]{_MONTH}[-/ ]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}}"
        r"|\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})(?:,?[ T:]\d\d?:\d\d.*)?"
    ),
}
# 007, +4930123456 and 5f3ab2c1 are ids, which are rightly text.
_CODE = re.compile(r"-?[0-9]+|\+[0-9]{7,}|[0-9a-fA-F]{6,}")
_HEXADECIMAL = re.compile(r"[0-9]*+[a-f][0-9a-f]*+")

_VALUES = kind.INTEGER | kind.DECIMAL | kind.COMMA | kind.DATE | kind.LOCAL_TIME | kind.ZONED_TIME
_MIN_DISTINCT, _JUDGED_VALUES, _MAX_DISTINCT = 10, 40, 500

_DATE_NAME = re.compile(r"(?i)(?<!up)(?<!di)date$|(?:\b|_)day$")
# The years 1990 to 2049, as a spreadsheet counts days.
_FIRST_SERIAL, _LAST_SERIAL = 32874, 54789


class BlockText(NamedTuple):
    """One column of a block: its kinds, a way to read its characters, and the file and line of each row."""

    kinds: int
    read: Callable[[], pa.Array]
    place_of: Callable[[int], str]


def odd_value_warning(
    column: TextColumn, sample: BlockText, blocks: Callable[[], Iterable[BlockText]], options: TextOptions
) -> str | None:
    """The warning for a column whose inferred type is text, or None if it looks like text."""
    values = _distinct(sample.read(), options)
    if _HEXADECIMAL.fullmatch("".join(values)) and min(map(len, values)) >= 6:
        return None
    meant, usual = _most_meant(values)
    if meant is None and len(values) < _MIN_DISTINCT and not (values and all(map(_CODE.fullmatch, values))):
        # The first rows may all be empty, or say "unknown". The survey knows which block has something else.
        telling = _VALUES if values else ~NULLS
        if later := next((each for each in reversed([*blocks()]) if each.kinds & telling), None):
            meant, usual = _most_meant(_distinct(later.read(), options))
    if meant is None:
        return _spelling_warning(column.name, sample, values)
    found = _first_misfit(blocks(), 0 if usual & kind.TEXT else usual, options)
    if found is None or (_CODE.fullmatch(found[1].strip()) and not column.kinds & kind.SURE_POINT):
        return None
    place, value = found
    if value.strip("\ufeff ") == column.name:
        return f"{place} repeats the header, so column {column.name!r} is text. Delete every such line."
    other_fix = ""
    if not re.search(r"[\d,]", value):
        other_fix = null_advice(value)
    elif kind.kinds_of_all(pa.array([value])) == kind.DOTTED:
        other_fix = " If its points group digits, give decimal=',' (--decimal ,)."
    elif _CODE.fullmatch(value) and value.lstrip("-").isdigit():
        other_fix = f" To read it as a decimal, give {dtypes_advice(column.name, 'float64')}."
    return (
        f"{place}, column {column.name!r}: {shortened(value)!r} cannot be read as {meant}, so the whole "
        f"column is text. Write every value {_PLAIN_FORMS[meant]}.{other_fix} If text is right, "
        f"{as_text_advice(column.name)}."
    )


def list_spelling_warning(name: str, lists: pa.Array, place_of: Callable[[int], str]) -> str | None:
    """The warning for the text in the first rows' lists, if some of it seems to be spelled in two ways."""
    text, rows = pc.list_flatten(lists), pc.list_parent_indices(lists)
    sample = BlockText(0, lambda: text, lambda index: place_of(rows[index].as_py()))
    return _spelling_warning(name, sample, _distinct(text, TextOptions()), "nothing needs doing")


def may_be_serial_dates(column: TextColumn) -> bool:
    return column.dtype in (pa.int64(), pa.float64()) and bool(_DATE_NAME.search(column.name))


def serial_date_warning(column: TextColumn, sample: BlockText) -> str | None:
    """The warning for dates that a spreadsheet has saved as its count of days."""
    values = sample.read().drop_null().unique().to_pylist()
    days = [re.match(r"\d{5}(?!\d)", value) for value in values]
    if not days or not all(day and _FIRST_SERIAL <= int(day[0]) <= _LAST_SERIAL for day in days):
        return None
    return (
        f"{sample.place_of(sample.read().index(values[0]).as_py())}, column {column.name!r}: "
        f"{values[0]!r} is read as a number, but looks like a date that a spreadsheet has saved as one. "
        "Save it as 2024-05-09. "
        f"If a number is right, give {dtypes_advice(column.name, str(column.dtype))}."
    )


def _distinct(text: pa.Array, options: TextOptions) -> list[str]:
    nulls = {"", *kind.NULL_WORDS, *(options.null_words or ())}
    return [
        value for value in text.unique().drop_null()[:_MAX_DISTINCT].to_pylist() if value.strip() not in nulls
    ]


def _most_meant(values: Sequence[str]) -> tuple[str | None, int]:
    """What at least half of the first values look like, and the kind of one that does."""
    values = values[:_JUDGED_VALUES]
    kinds = kind.kinds_of_each(pa.array(values, pa.string())).tolist()
    meanings = list(map(_meaning, values, kinds))
    meant = next((each for each in _PLAIN_FORMS if 2 * meanings.count(each) >= len(values) > 0), None)
    return meant, kinds[meanings.index(meant)] if meant else 0


def _meaning(value: str, kinds: int) -> str | None:
    if not kinds & kind.TEXT:
        is_time = kinds & (kind.DATE | kind.LOCAL_TIME | kind.ZONED_TIME)
        return _BOOLEAN if kinds & kind.BOOLEAN else _TIME if is_time else _NUMBER
    value = value.strip()
    if _CODE.fullmatch(value) or value.count(".") > 1:
        return None
    return next((meant for meant, pattern in _ALMOST.items() if pattern.fullmatch(value)), None)


def _first_misfit(blocks: Iterable[BlockText], seen: int, options: TextOptions) -> tuple[str, str] | None:
    """The place and text of the first value that no type holds together with those of the kinds `seen`."""

    def fits(kinds: int) -> bool:
        return not kinds & ~NULLS & ~kind.PADDED or not is_bytes(inferred_type(seen | kinds, options.decimal))

    for block in blocks:
        if fits(block.kinds):
            seen |= block.kinds
            continue
        text = block.read()
        kinds = kind.kinds_of_each(text)
        is_null = pc.is_in(text, pa.array(options.null_words or [""]))
        kinds[is_null.to_numpy(zero_copy_only=False)] = kind.NULL_WORD
        for row in sorted(np.unique(kinds, return_index=True)[1].tolist()):
            if not fits(int(kinds[row])):
                return block.place_of(row), text[row].as_py()
            seen |= int(kinds[row])
    return None


def _spelling_warning(name: str, sample: BlockText, values: Sequence[str], silencing: str = "") -> str | None:
    """Text is kept as it is, so a stray space or quote makes another category."""

    def warning(value: str, fault: str, fix: str) -> str:
        place = sample.place_of(sample.read().index(value).as_py())
        return (
            f"{place}, column {name!r}: {shortened(value)!r} {fault}. {fix}. "
            f"If it is right as it is, {silencing or as_text_advice(name)}."
        )

    if values and all(value[0] == value[-1] == "'" for value in values):
        return warning(values[0], "keeps its single quotes", 'To drop them, give quote="\'" (--quote "\'")')
    joined = "".join(values)
    if joined.isascii() and joined.isalnum() and joined == joined.lower():  # As most ids are.
        return None
    by_plain_form: dict[str, str] = {}
    for value in values:
        if value != value.strip():
            return warning(value, "keeps the spaces around it", "Remove them from the file")
        if len(unicodedata.normalize("NFC", value)) < len(value):
            return warning(
                value, "has its accents as separate characters", "Save the file in Unicode's form NFC"
            )
        plain = unicodedata.normalize("NFKC", value).casefold().rstrip(".")
        if (other := by_plain_form.setdefault(plain, value)) != value and len(plain) > 2:
            return warning(
                value, f"and {shortened(other)!a} are read as two values", "Spell them alike in the file"
            )
    return None
