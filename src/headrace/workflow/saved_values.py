"""The kinds of value that a saved function may capture, each as the parts from which it is made again.

A kind is named by its package and its exact class, since a subclass may behave otherwise. These names and the
order of the parts belong to the saved format.
"""

import collections
import datetime
import decimal
import fractions
import functools
import operator
import pathlib
import re
import zoneinfo
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np


class Kind(NamedTuple):
    """`parts` gives None for a value that would not come back the same."""

    parts: Callable[[Any], Sequence[Any] | None]
    make: Callable[..., Any]


def kind_name(value: object) -> str:
    if isinstance(value, np.generic | np.dtype):
        return "numpy.generic" if isinstance(value, np.generic) else "numpy.dtype"
    package = str(type(value).__module__).partition(".")[0]
    return f"{package}.{type(value).__qualname__}".removeprefix("builtins.")


def _attributes(*names: str) -> Callable[[Any], list[Any]]:
    return lambda value: [getattr(value, name) for name in names]


def _text(value: object) -> list[str]:
    return [str(value)]


def _reduced(value: Any) -> Sequence[Any]:
    return list(value.__reduce__()[1])


def _keys_and_values(mapping: dict[Any, Any]) -> list[Any]:
    return [list(mapping), list(mapping.values())]


def _mapping(kind: Callable[[dict[Any, Any]], Any]) -> Kind:
    return Kind(_keys_and_values, lambda keys, values: kind(dict(zip(keys, values, strict=True))))


def _set(kind: type) -> Kind:
    # The order of a set differs between processes, which must all save the same.
    return Kind(lambda items: [sorted(items, key=repr)], kind)


def _array_parts(array: Any) -> list[Any] | None:
    if array.dtype.kind not in "biufcmMSUO":
        return None
    flat = array.reshape(-1)
    return [
        array.dtype,
        list(array.shape),
        (flat.astype(np.int64) if flat.dtype.kind in "mM" else flat).tolist(),
    ]


def _array(dtype: np.dtype[Any], shape: list[int], values: list[Any]) -> Any:
    return np.fromiter(values, np.int64 if dtype.kind in "mM" else dtype).astype(dtype).reshape(shape)


def _pandas() -> Any:
    return import_module("pandas")


def _pandas_parts(values: Any) -> list[Any] | None:
    dtype = str(values.dtype)
    is_named = _pandas().api.types.pandas_dtype(dtype) == values.dtype
    return [values.tolist(), dtype, values.name] if is_named else None


def _timestamp(in_utc: np.datetime64, zone: datetime.tzinfo | None) -> Any:
    naive = _pandas().Timestamp(in_utc)
    return naive if zone is None else naive.tz_localize("UTC").tz_convert(zone)


_DATE, _TIME = ("year", "month", "day"), ("hour", "minute", "second", "microsecond", "tzinfo", "fold")
_INDEX = Kind(_pandas_parts, lambda values, dtype, name: _pandas().Index(values, dtype, name=name))

KINDS = {
    "float": Kind(_text, float),
    "complex": Kind(_attributes("real", "imag"), complex),
    "bytes": Kind(lambda data: [data.hex()], bytes.fromhex),
    "range": Kind(_attributes("start", "stop", "step"), range),
    "slice": Kind(_attributes("start", "stop", "step"), slice),
    "tuple": Kind(lambda items: [list(items)], tuple),
    "set": _set(set),
    "frozenset": _set(frozenset),
    "dict": _mapping(dict),
    "collections.OrderedDict": _mapping(collections.OrderedDict),
    "collections.Counter": _mapping(collections.Counter),
    "collections.defaultdict": Kind(
        lambda mapping: [mapping.default_factory, dict(mapping)], collections.defaultdict
    ),
    "decimal.Decimal": Kind(_text, decimal.Decimal),
    "fractions.Fraction": Kind(_text, fractions.Fraction),
    "pathlib.PosixPath": Kind(_text, pathlib.Path),
    "re.Pattern": Kind(_attributes("pattern", "flags"), re.compile),
    "datetime.date": Kind(_attributes(*_DATE), datetime.date),
    "datetime.time": Kind(_attributes(*_TIME), lambda *parts: datetime.time(*parts[:-1], fold=parts[-1])),
    "datetime.datetime": Kind(
        _attributes(*_DATE, *_TIME), lambda *parts: datetime.datetime(*parts[:-1], fold=parts[-1])
    ),
    "datetime.timedelta": Kind(_attributes("days", "seconds", "microseconds"), datetime.timedelta),
    "datetime.timezone": Kind(_reduced, datetime.timezone),
    "zoneinfo.ZoneInfo": Kind(lambda zone: [zone.key] if zone.key else None, zoneinfo.ZoneInfo),
    "operator.itemgetter": Kind(_reduced, operator.itemgetter),
    "operator.attrgetter": Kind(_reduced, operator.attrgetter),
    "functools.partial": Kind(
        _attributes("func", "args", "keywords"), lambda f, given, named: functools.partial(f, *given, **named)
    ),
    "functools._lru_cache_wrapper": Kind(
        lambda cached: [cached.__wrapped__, cached.cache_parameters()],
        lambda f, settings: functools.lru_cache(**settings)(f),
    ),
    "numpy.dtype": Kind(lambda dtype: None if dtype.kind in "VT" else [dtype.str], np.dtype),
    "numpy.generic": Kind(lambda scalar: _array_parts(np.asarray(scalar)), lambda *parts: _array(*parts)[()]),
    "numpy.ndarray": Kind(_array_parts, _array),
    "numpy.vectorize": Kind(
        _attributes("pyfunc", "otypes", "excluded", "cache", "signature"),
        lambda f, otypes, *rest: np.vectorize(f, otypes, None, *rest),
    ),
    "pandas.Timestamp": Kind(_attributes("asm8", "tzinfo"), _timestamp),
    "pandas.Timedelta": Kind(_attributes("asm8"), lambda length: _pandas().Timedelta(length)),
    "pandas.Index": _INDEX,
    "pandas.RangeIndex": _INDEX,
    "pandas.DatetimeIndex": _INDEX,
    "pandas.Series": Kind(
        lambda series: (parts := _pandas_parts(series)) and [series.index, *parts],
        lambda index, values, dtype, name: _pandas().Series(values, index, dtype, name),
    ),
}
