"""The flags that say how to read text files, which every command that reads data has."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

from typer import Option

from headrace.cli.options import listed

TextFlags = dict[str, Any]
"""Arguments for Dataset."""


def _option(*names: str, **details: Any) -> Any:
    return Option(*names, rich_help_panel="Text files (by default found from the files)", **details)


def _flags(
    names: Annotated[
        str | None, _option(metavar="A,B", help="The columns of files without a header.")
    ] = None,
    sep: Annotated[
        str | None, _option(metavar="CHAR", help="What separates fields, such as ';' or tab.")
    ] = None,
    encoding: Annotated[str | None, _option(metavar="NAME", help="Such as shift_jis.")] = None,
    skip_lines: Annotated[int | None, _option(min=0, metavar="N", help="The lines above the header.")] = None,
    decimal: Annotated[str | None, _option(metavar=".|,", help="The decimal mark.")] = None,
    day_first: Annotated[bool | None, _option("--day-first/--month-first", help="In 01/02/2024.")] = None,
    null_words: Annotated[str | None, _option(metavar="A,B", help="What is null among text.")] = None,
) -> TextFlags:
    return {
        "names": None if names is None else listed(names),
        "sep": "\t" if sep in ("tab", r"\t") else sep,
        "encoding": encoding,
        "skip_lines": skip_lines,
        "decimal": decimal,
        "day_first": day_first,
        "null_words": None if null_words is None else listed(null_words),
    }


def with_text_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Typer sees the flags in place of the command's parameter `text`."""
    flags, own = (inspect.signature(each, eval_str=True).parameters for each in (_flags, command))

    @wraps(command)
    def with_flags(**given: Any) -> None:
        command(text=_flags(**{name: given.pop(name) for name in flags}), **given)

    parameters = [each for each in (*own.values(), *flags.values()) if each.name != "text"]
    vars(with_flags)["__signature__"] = inspect.Signature(parameters)
    with_flags.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_flags
