"""What ranks compare of the user's own functions and objects: their code, and the plain values that set it.

Values whose names show that they belong to one process, such as a device, are left out. So is anything that
the code itself may change, such as a counter or a cache, since each rank runs it on other rows.
"""

import dis
import inspect
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date, timedelta
from functools import partial
from numbers import Number
from types import CodeType, FunctionType, MethodType

_OF_ONE_PROCESS = re.compile(
    r"device|gpu|local_rank|verbose|debug|(^|_)(dir|folder|path|file|pid|host|logs?|workers|threads)$",
    re.IGNORECASE,
)
_OF_ONE_OBJECT = re.compile(r"(^|_)(rank|seed|name|main|master)($|_)")
_DEVICE = re.compile(r"cpu|cuda(:\d+)?")
_CHANGING_METHODS = frozenset({"append", "extend", "add", "update", "setdefault", "pop", "insert", "clear"})
_PRINTING = frozenset({"print", "debug", "info", "warning"})
_MAX_CHARACTERS = 80


def settings_of(code: object) -> dict[str, str]:
    """By name, what decides the results of a function or an object, as text that is alike in all processes.

    >>> def scaling(factor, device):
    ...     return lambda values: values.to(device) * factor
    >>> settings_of(scaling(2, "cuda:1"))["factor"]
    '2'
    >>> settings_of(scaling(2, "cuda:1")) == settings_of(scaling(2, "cpu"))
    True
    """
    if isinstance(code, partial):
        given = {f"argument {place + 1}": each for place, each in enumerate(code.args)} | code.keywords
        return settings_of(code.func) | _plain(given)
    if isinstance(code, MethodType):
        return settings_of(code.__func__) | settings_of(code.__self__)
    return _of_function(code) if isinstance(code, FunctionType) else _of_object(code)


def _of_function(function: FunctionType) -> dict[str, str]:
    steps = list(_instructions(function.__code__))
    words = {each.argval for each in steps if isinstance(each.argval, str)}
    values = {
        each.argval: function.__globals__.get(each.argval) for each in steps if each.opname == "LOAD_GLOBAL"
    }
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            values[name] = cell.cell_contents
    parameters = inspect.signature(function).parameters
    values |= {name: each.default for name, each in parameters.items()}

    assigned = {each.argval for each in steps if each.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    fills = words & _CHANGING_METHODS or any(each.opname == "STORE_SUBSCR" for each in steps)
    fixed = {
        name: value
        for name, value in values.items()
        if value is not None
        and name not in assigned
        and not (fills and isinstance(value, list | dict | set))
        and not (words & _PRINTING and name.lower() == "rank")
    }
    # The repr of a nested function's code has its address, and that of a set has this process's order.
    program = [(each.opname, _text_of(each.argval)) for each in steps]
    return _plain(fixed) | {"the code's checksum": _checksum(repr(program))}


def _of_object(subject: object) -> dict[str, str]:
    """The attributes that are named as its constructor's arguments. Others may be its state."""
    try:
        names = inspect.signature(type(subject).__init__).parameters
    except (TypeError, ValueError):
        return {}
    stored = getattr(subject, "__dict__", {})
    values = {name: stored.get(name, stored.get(f"_{name}")) for name in names}
    return _plain(
        {
            name: value
            for name, value in values.items()
            if value is not None
            and not _OF_ONE_OBJECT.search(name)
            and not isinstance(value, list | dict | set)
        }
    )


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for each in dis.get_instructions(code):
        yield from _instructions(each.argval) if isinstance(each.argval, CodeType) else [each]


def _plain(values: Mapping[str, object]) -> dict[str, str]:
    texts = {name: _text_of(value) for name, value in values.items() if not _OF_ONE_PROCESS.search(name)}
    return {
        name: text if len(text) <= _MAX_CHARACTERS else f"{text[:_MAX_CHARACTERS]}... ({_checksum(text)})"
        for name, text in texts.items()
        if text is not None
    }


def _text_of(value: object) -> str | None:
    """None for what is not plain data."""
    if isinstance(value, str) and _DEVICE.fullmatch(value):
        return None
    if value is None or isinstance(value, Number | str | bytes | date | timedelta):
        # Unlike devices compute a statistic with other last digits.
        return f"{value:.5g}" if isinstance(value, float) and not value.is_integer() else repr(value)
    if not isinstance(value, tuple | list | dict | set | frozenset):
        return None
    parts = [str(_text_of(each)) for each in (value.items() if isinstance(value, dict) else value)]
    return f"[{', '.join(parts if isinstance(value, tuple | list) else sorted(parts))}]"


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"
