"""A recipe's arguments: how messages name them, and checks that need no data.

The command line imports this at its start, so it must not import PyTorch.
"""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from headrace.errors import HeadraceError, whole_number

Columns = str | Sequence[str] | None
"""One column's name, or several."""

_as_flags = ContextVar("as_flags", default=False)
_command: ContextVar[str | None] = ContextVar("command", default=None)


@contextmanager
def naming_flags() -> Iterator[None]:
    """Within this, messages name the command line's flags in place of keyword arguments."""
    token = _as_flags.set(True)
    try:
        yield
    finally:
        _as_flags.reset(token)


@contextmanager
def called_as(command: str | None) -> Iterator[None]:
    """Within this, a recipe knows by which of its names the command line called it."""
    token = _command.set(command)
    try:
        yield
    finally:
        _command.reset(token)


def is_train_ctr() -> bool:
    return _command.get() == "ctr"


def option(name: str) -> str:
    """An argument as its caller wrote it.

    >>> with naming_flags():
    ...     option("batch_size")
    '--batch-size'
    >>> option("batch_size")
    'batch_size='
    """
    return f"--{name.replace('_', '-')}" if _as_flags.get() else f"{name}="


def column_names(argument: str, given: Columns) -> list[str]:
    if given is None:
        return []
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(name, str) for name in names):
        raise HeadraceError(f"{option(argument)} must name columns, but it is {given!r:.60}.")
    return list(dict.fromkeys(names))


def column_name(argument: str, given: Columns) -> str:
    names = column_names(argument, given)
    if len(names) != 1:
        raise HeadraceError(f"{option(argument)} must name one column, but it is {given!r:.60}.")
    return names[0]


def as_spelled(names: Iterable[str], columns: Collection[str]) -> list[str]:
    """The columns that `names` mean. A name may be in another letter case if only one can be meant."""

    def spelled(name: str) -> str:
        matches = {column for column in columns if column.casefold() == name.casefold()}
        return matches.pop() if len(matches) == 1 else name

    return list(map(spelled, names))


def paths_in(data: object) -> list[str]:
    """The paths, globs or URLs that `data` is. A frame or a Dataset has none."""
    entries: Sequence[Any] = data if isinstance(data, list | tuple) else [data]
    is_paths = all(isinstance(entry, str | os.PathLike) for entry in entries)
    return list(map(os.fspath, entries)) if is_paths else []


def check_choice(argument: str, given: object, choices: Sequence[str | None]) -> None:
    if given not in choices:
        known = ", ".join(repr(each) for each in choices if each is not None)
        raise HeadraceError(f"{option(argument)} must be one of {known}, not {given!r}.")


def check_counts(**counts: int | None) -> None:
    """Refuse now what the model or the Trainer would refuse once the features are fitted."""
    for name, count in counts.items():
        if count is not None:
            whole_number(name, count, minimum=1)
