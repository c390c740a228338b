"""Times that are written as text, and whether sorting their bytes puts them in order of time."""

import re
import warnings
from collections.abc import Collection

import torch

from headrace.ops.base import Op
from headrace.table import Column, Strings
from headrace.table.arrow import to_arrow
from headrace.table.column import Coded
from headrace.table.dtypes import is_text

NUMBER = r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?"
DATE = r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([T ]\d.*)?"
ISO_TIME = (
    r"\d{4}(?P<dash>[-/])(?:0[1-9]|1[0-2])[-/](?:0[1-9]|[12]\d|3[01])"
    r"(?:(?P<gap>[T ])[0-2]\d(?::\d\d(?::\d\d(?:[.,]\d+)?)?)?"
    r"(?P<zone> ?(?:Z|[A-Z]{3,4}|[+-]\d\d(?::?\d\d)?))?)?"
)

_SAMPLED_VALUES = 256


def conflicting_forms(forms: Collection[str]) -> list[str]:
    """Those of some ways to write times that do not sort together, or none if all do."""
    # A day without a time sorts before all of its times, however those are written.
    left = [
        form
        for form in forms
        if not (form.endswith("day") and any(other.startswith(form + " ") for other in forms))
    ]
    return left if len(left) > 1 or {"number", "date"}.intersection(left) else []


def warn_if_misordered(op: Op, name: str, column: Column) -> None:
    """Warn if a sample of a sort key is mostly times or numbers as text, whose bytes have another order."""
    stored = column.entries if isinstance(column, Coded) else column
    if not (isinstance(stored, Strings) and is_text(stored.dtype)) or len(column) < 2:
        return
    step = -(-len(column) // _SAMPLED_VALUES)
    sample = column.take(torch.arange(0, len(column), step, device=column.device)).expanded()
    texts = [text for text in to_arrow(sample).to_pylist() if text]
    forms = list(map(_form_of, texts))
    if len(set(texts)) > 1 and 2 * forms.count("other") <= len(texts) and conflicting_forms(set(forms)):
        warnings.warn(
            f"{type(op).__name__} sorts by {name!r}, which is text, so its rows go in the order of their "
            "bytes and not of their times or numbers. Give the column as numbers or timestamps, or write "
            "every value in one time zone and like 2024-05-09 13:00:00.",
            stacklevel=2,
        )


def _form_of(text: str) -> str:
    if iso := re.fullmatch(ISO_TIME, text):
        # A Z sorts after any digits that another value has in its place.
        length = len(text) if iso["zone"] == "Z" else ""
        return f"{iso['dash']}day" + (f" {iso['gap']} {iso['zone']} {length}" if iso["gap"] else "")
    if padded := re.fullmatch(r"(\d+)(\.\d*)?", text):
        return f"{len(padded[1])} digits"
    return "number" if re.fullmatch(NUMBER, text) else "date" if re.fullmatch(DATE, text) else "other"
