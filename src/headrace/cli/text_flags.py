"""The flags that say how to read text files, which every command that reads data has."""

import inspect
import re
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

from typer import Option

from headrace.cli.options import listed
from headrace.errors import HeadraceError

TextFlags = dict[str, Any]
"""Arguments for Dataset."""


def _option(*names: str, **details: Any) -> Any:
    return Option(*names, rich_help_panel="Text files (by default found from the files)", **details)


def _flags(
    names: Annotated[
        str | None, _option(metavar="A,B", help="The columns of files without a header.")
    ] = None,
    sep: Annotated[
        str | None, _option(metavar="TEXT", help="What separates fields, such as ';', '::' or tab.")
    ] = None,
    encoding: Annotated[
        str | None, _option(metavar="NAME", help="The character encoding, such as shift_jis.")
    ] = None,
    skip_lines: Annotated[
        int | None, _option(min=0, metavar="N", help="How many lines come before the header.")
    ] = None,
    decimal: Annotated[str | None, _option(metavar=".|,", help="The decimal mark.")] = None,
    day_first: Annotated[
        bool | None, _option("--day-first/--month-first", help="How to read a date such as 01/02/2024.")
    ] = None,
    null_words: Annotated[
        str | None, _option(metavar="A,B", help="The words that mean null in a column of text.")
    ] = None,
    quote: Annotated[str | None, _option(metavar="CHAR|none", help="What encloses a field.")] = None,
    escape: Annotated[
        str | None,
        _option(metavar="CHAR|none", help="What comes before a quote inside a field, such as '\\'."),
    ] = None,
    dtypes: Annotated[
        list[str] | None, _option(metavar="A=TYPE,B=TYPE", help="Types for columns, such as zip=string.")
    ] = None,
) -> TextFlags:
    flags: TextFlags = {
        "names": None if names is None else listed(names),
        "sep": "\t" if sep in ("tab", r"\t") else sep,
        "encoding": encoding,
        "skip_lines": skip_lines,
        "decimal": decimal,
        "day_first": day_first,
        "null_words": None if null_words is None else listed(null_words),
        "quote": "" if quote == "none" else quote,
        "escape": "" if escape == "none" else escape,
    }
    return flags | {"dtypes": _types(",".join(dtypes))} if dtypes else flags


def _types(pairs: str) -> dict[str, str]:
    """A column's name may hold commas and equals signs, but no type's name does."""
    pair = r"(.+?)=([^,=]+)(?:,|$)"
    if re.sub(pair, "", pairs):
        raise HeadraceError(f"--dtypes takes pairs such as zip=string,price=float32, not {pairs!r}.")
    return {name.strip(): dtype.strip() for name, dtype in re.findall(pair, pairs)}


def with_text_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Typer sees the flags in place of the command's parameter `text`."""
    flags, own = (inspect.signature(each, eval_str=True).parameters for each in (_flags, command))

    @wraps(command)
    def with_flags(**given: Any) -> None:
        command(text=_flags(**{name: given.pop(name) for name in flags}), **given)

    parameters = [
        each.replace(kind=each.KEYWORD_ONLY)
        for each in (*own.values(), *flags.values())
        if each.name != "text"
    ]
    vars(with_flags)["__signature__"] = inspect.Signature(parameters)
    with_flags.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_flags
