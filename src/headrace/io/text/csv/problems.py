"""What to tell the user about a record that breaks the grammar."""

from collections.abc import Sequence

from headrace.errors import HeadraceError
from headrace.io.files import InputFile
from headrace.io.text.csv import records
from headrace.io.text.limits import MAX_LINE_BYTES
from headrace.io.text.unpacking import NotUtf8Error
from headrace.runtime.memory import format_size

_ADVICE = {
    records.UNFINISHED: (
        f"a quote is never closed, or the row is longer than {format_size(MAX_LINE_BYTES)}. "
        'Close the quote, and write a quote inside a quoted field twice ("").'
    ),
    records.TEXT_AFTER_QUOTE: (
        'text follows a closing quote. Quote the whole field, and write each quote inside it twice ("").'
    ),
    records.STRAY_CR: (
        "a carriage return has no line feed after it. Save the file with LF or CRLF line ends, "
        "or quote the field."
    ),
    records.NUL_BYTE: "there is a NUL byte: this is not text, or it needs encoding='utf-16-le' (--encoding).",
    records.NOT_UTF8: "the text is not valid UTF-8. Mend it, or give the file's encoding (--encoding).",
}


def malformed(file: InputFile, line: int, problem: int, field: int, names: Sequence[str]) -> HeadraceError:
    """`field` counts from 1."""
    column = repr(names[field - 1]) if field <= len(names) else field
    error = NotUtf8Error if problem == records.NOT_UTF8 else HeadraceError
    return error(f"{file}, line {line}, column {column}: {_ADVICE[problem]}")


def wrong_width(
    file: InputFile, line: int, fields: int, names: Sequence[str], separator: str
) -> HeadraceError:
    if fields < len(names):
        fault = f"it ends before column {names[fields]!r}. Add the missing fields or remove the line."
    else:
        fault = f"it goes on after column {names[-1]!r}. Quote any field that holds {separator!r}."
    return HeadraceError(
        f"{file}, line {line} has {fields} field{'s' * (fields != 1)}, not {len(names)}: {fault} "
        f"If the file has a title above its header, give skip_lines (--skip-lines); if {separator!r} is "
        "not its separator, give sep (--sep)."
    )
