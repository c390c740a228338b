"""A recipe's arguments as TOML: what `config` reads, and what `run.toml` records of a call."""

import inspect
import os
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import fields
from datetime import date
from difflib import get_close_matches
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np

from headrace.errors import HeadraceError, repeated_name
from headrace.inference.provenance import RECIPE_KEY, UNSAVED_KEY, RunRecord
from headrace.io.remote import Location, as_path, located, redacted
from headrace.io.text.options import TextOptions
from headrace.recipes.arguments import column_names, option, paths_in
from headrace.schema import as_dtype

INPUTS = ("data", "valid", "test", "items", "users")
# These say where a run goes and with what credentials, so a repeat needs its own.
_NOT_RECORDED = ("out", "resume", "overwrite", "log_dir", "scheduler", "storage_options")
# The recipes check their counts and columns themselves.
_CHECKED_TYPES: dict[object, tuple[tuple[type, ...], str]] = {
    bool: ((bool,), "true or false, without quotes"),
    float | None: ((int, float), "a number, without quotes"),
    str: ((str,), "text in quotes"),
    str | None: ((str,), "text in quotes"),
    str | os.PathLike[str] | None: ((str,), "a path in quotes"),
    dict: ((dict,), 'a table such as { zip = "string" }'),
}


def read_config(file: Location) -> dict[str, Any]:
    """The file's keys, with the hyphens of flags as underscores."""
    file = located(file)
    try:
        content = tomllib.loads(as_path(file, None).read_text("utf-8-sig"))
    except OSError as error:
        raise HeadraceError(
            f"{option('config')} names {file}, which cannot be read: {error.strerror or error}. "
            "Give a TOML file, such as the run.toml of an earlier run."
        ) from error
    except ValueError as error:
        raise HeadraceError(
            f'{file} is not TOML: {error}. Write lines such as epochs = 5 and item = "product".'
        ) from error
    keys = [key.replace("-", "_") for key in content]
    if key := repeated_name(keys):
        raise HeadraceError(f"{file} has {key!r} twice, with a hyphen and with an underscore. Keep one.")
    return dict(zip(keys, content.values(), strict=True))


def with_config(
    file: Location, recipe: str, signature: inspect.Signature, given: Mapping[str, Any]
) -> dict[str, Any]:
    """The arguments in the file, with the `given` ones laid over them."""
    content = read_config(file)
    if (named := content.pop(RECIPE_KEY, recipe)) != recipe:
        raise HeadraceError(
            f"{file} is for `train {named}`, not `train {recipe}`. Run that, or remove its {RECIPE_KEY!r}."
        )
    for name in column_names(UNSAVED_KEY, content.pop(UNSAVED_KEY, None)):
        if name not in given:
            raise HeadraceError(
                f"{file} could not record {name!r}, which was a frame, a Dataset or a URL with credentials. "
                f"Give {'the data' if name == 'data' else option(name)} again, or write its path in the file "
                f"and take it out of {UNSAVED_KEY!r}."
            )
    hints = {name: each.annotation for name, each in signature.parameters.items() if name != "text_options"}
    hints |= {"dtypes": dict} | {field.name: field.type for field in fields(TextOptions)}
    for key, value in content.items():
        if key not in hints:
            close = get_close_matches(key, hints, n=1)
            fix = f"Did you mean {close[0]!r}?" if close else "Remove it."
            raise HeadraceError(
                f"{file} has the key {key!r}, which `train {recipe}` does not know. {fix} "
                f"The keys are its flags, outside any [table]: {', '.join(hints)}."
            )
        types, wanted = _CHECKED_TYPES.get(hints[key], (None, ""))
        if types and type(value) not in types:
            raise HeadraceError(f"{key!r} is {value!r:.60} in {file}, but it must be {wanted}.")
    arguments = content | dict(given)
    for name, parameter in signature.parameters.items():
        if parameter.default is parameter.empty and name not in (*arguments, "text_options"):
            raise HeadraceError(f"{file} has no {name!r}. Add it there, or give {option(name)}.")
    return arguments


def provenance_of(recipe: str, arguments: Mapping[str, Any]) -> RunRecord:
    """Local paths become absolute, so that the run can be repeated from any folder."""
    recorded: dict[str, Any] = {}
    unsaved = []
    for name, value in arguments.items():
        if name in _NOT_RECORDED or value is None:
            continue
        if name in INPUTS:
            paths = [path if "://" in path else _absolute(path) for path in paths_in(value)]
            shown = list(map(redacted, paths))
            recorded[name] = shown[0] if len(shown) == 1 else shown
            if not paths or shown != paths:
                unsaved.append(name)
        elif name == "dtypes":
            recorded[name] = {key: str(as_dtype(each, f"dtypes[{key!r}]")) for key, each in value.items()}
        elif name == "text_model" and Path(str(value)).is_dir():
            recorded[name] = _absolute(str(value))
        else:
            recorded[name] = _toml_value(value)
    return RunRecord(recipe, {}, tuple(unsaved)).with_arguments(**recorded)


def _absolute(path: str) -> str:
    """A name that is not UTF-8 cannot be written in TOML as it is."""
    return str(Path(path).expanduser().absolute()).encode(errors="backslashreplace").decode()


def _toml_value(value: object) -> object:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, Collection) and not isinstance(value, str):
        return list(map(_toml_value, value))
    return str(value)
