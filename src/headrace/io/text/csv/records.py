"""The grammar of a CSV record, and the errors for text that breaks it.

A record is a line, unless quotes hold line breaks. A quote is special only at the start of a field.
Text ends with `PADDING` bytes, as for the kernels.
"""

from collections.abc import Sequence

from headrace.errors import HeadraceError
from headrace.io.files import InputFile
from headrace.io.text.limits import MAX_LINE_BYTES
from headrace.io.text.unpacking import NotUtf8Error
from headrace.kernels.cpu.fields import CR, LF, PADDING, QUOTE, is_blank, new_tile
from headrace.kernels.cpu.primitives import Array, Bytes, compiled, load8
from headrace.runtime.memory import format_size

FINE, UNFINISHED, WRONG_WIDTH, TEXT_AFTER_QUOTE, STRAY_CR, NUL_BYTE, NOT_UTF8 = range(7)


_NO_QUOTES = "If quotes are ordinary characters in this file, give quote='' (--quote none)."
_ESCAPES = r"""If it writes \" for a quote, as Spark does, give escape='\\' (--escape '\')."""
_ADVICE = {
    UNFINISHED: (
        f"a quote is never closed, or the row is longer than {format_size(MAX_LINE_BYTES)}. "
        f'Close the quote, and write a quote inside a quoted field twice (""). {_NO_QUOTES} {_ESCAPES}'
    ),
    TEXT_AFTER_QUOTE: (
        'text follows a closing quote. Quote the whole field, and write each quote inside it twice (""). '
        f"{_NO_QUOTES} {_ESCAPES}"
    ),
    STRAY_CR: (
        "a carriage return has no line feed after it. Save the file with LF or CRLF line ends, "
        "or quote the field."
    ),
    NUL_BYTE: (
        "there is a NUL byte, which text never holds. Remove it. If the file is UTF-16, give "
        "encoding='utf-16-le' (--encoding utf-16-le), or encoding='utf-16-be' if its first byte is NUL."
    ),
}
_SPACE, _TAB = b" \t"


@compiled
def _utf8_length(text: Bytes, at: int) -> int:
    """The length of the character that starts with a byte above 127, or 0 if it is not valid."""
    lead, second = load8(text, at), load8(text, at + 1)
    # These limits rule out overlong forms, surrogates and anything above U+10FFFF.
    lowest = 0xA0 if lead == 0xE0 else 0x90 if lead == 0xF0 else 0x80
    highest = 0x9F if lead == 0xED else 0x8F if lead == 0xF4 else 0xBF
    if not (0xC2 <= lead <= 0xF4 and lowest <= second <= highest):
        return 0
    length = 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
    for step in range(2, length):
        if load8(text, at + step) & 0xC0 != 0x80:
            return 0
    return length


@compiled
def split_record(
    text: Bytes, start: int, separator: int, bounds: Array, base: int, width: int
) -> tuple[int, int, int, int, bool]:
    """Fill `bounds[base:]` like `split_line`. The bounds of a quoted field include its quotes.

    Returns a problem or FINE, and how far it got: the position, the fields begun, the line breaks
    passed, and whether a field was quoted.
    """
    at, field_start, fields, breaks = start, start, 1, 0
    quoted = in_quotes = False
    bounds[base] = start - 1
    while at < len(text) - PADDING:
        byte, step = load8(text, at), 1
        if byte >= 0x80:
            step = _utf8_length(text, at)
            if step == 0:
                return NOT_UTF8, at, fields, breaks, quoted
        elif byte == 0:
            return NUL_BYTE, at, fields, breaks, quoted
        elif in_quotes:
            breaks += byte == LF
            if byte == QUOTE:
                following = load8(text, at + 1)
                if following == QUOTE:
                    step = 2
                elif following == separator or following == LF or following == CR:  # noqa: SIM109
                    in_quotes = False
                else:
                    return TEXT_AFTER_QUOTE, at, fields, breaks, quoted
        elif byte == separator:
            if fields < width:
                bounds[base + fields] = at
            fields += 1
            field_start = at + 1
        elif byte in (LF, CR):
            if not is_blank(text, at):
                return STRAY_CR, at, fields, breaks, quoted
            if fields != width:
                return WRONG_WIDTH, at, fields, 0, quoted
            bounds[base + width] = at
            return FINE, at + 1 + (byte == CR), fields, breaks + 1, quoted
        elif byte == QUOTE and at == field_start:
            quoted = in_quotes = True
        at += step
    return UNFINISHED, at, fields, 0, quoted


@compiled
def after_spaces(text: Bytes, start: int) -> int:
    """Where the next line starts, if this one has nothing but spaces and tabs. Else `start`."""
    at = start
    while at < len(text) - PADDING and load8(text, at) in (_SPACE, _TAB):
        at += 1
    if at < len(text) - PADDING and is_blank(text, at):
        return at + 1 + (load8(text, at) == CR)
    return start


@compiled
def find_row(text: Bytes, size: int, separator: int, width: int, row: int) -> tuple[int, int]:
    """The position of a row in `text[:size]`, and the lines before it.

    On the way, each line of only spaces becomes line feeds, which every reader skips.
    """
    bounds, _ = new_tile(width)
    at = lines = 0
    while at < size:
        problem, end, _, breaks, _ = split_record(text, at, separator, bounds, 0, width)
        if problem == WRONG_WIDTH and after_spaces(text, at) > at:
            end, breaks = after_spaces(text, at), 1
            text[at:end] = LF
        elif row == 0 or problem != FINE:
            break
        else:
            row -= 1
        at, lines = end, lines + breaks
    return at, lines


def malformed(file: InputFile, line: int, problem: int, field: int, names: Sequence[str]) -> HeadraceError:
    """`field` counts from 1."""
    column = repr(names[field - 1]) if field <= len(names) else field
    place = f"{file}, line {line}, column {column}"
    return NotUtf8Error(place) if problem == NOT_UTF8 else HeadraceError(f"{place}: {_ADVICE[problem]}")


def joined_lines(file: InputFile, line: int) -> str:
    """The warning for quotes that join lines, each of which would be a whole row without them."""
    return (
        f"{file}, line {line}: a field opens with a quote that closes only on a later line, so several lines "
        f"that look like rows are read as one. {_NO_QUOTES} {_ESCAPES} "
        """If the field is right, give quote='"' (--quote '"')."""
    )


def wrong_width(
    file: InputFile, line: int, fields: int, names: Sequence[str], separator: str, *, has_quotes: bool
) -> HeadraceError:
    if fields < len(names):
        fault = f"it ends before column {names[fields]!r}. Add the missing fields or remove the line."
    else:
        fault = f"it goes on after column {names[-1]!r}. Quote any field that holds {separator!r}."
    return HeadraceError(
        f"{file}, line {line} has {fields} field{'s' * (fields != 1)}, not {len(names)}: {fault} "
        f"If the file has a title above its header, give skip_lines (--skip-lines); if {separator!r} is "
        "not its separator, give sep (--sep)." + f" {_NO_QUOTES} {_ESCAPES}" * has_quotes
    )
