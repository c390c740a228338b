"""A recipe's arguments as TOML: what `run.toml` records of a call."""

from collections.abc import Collection, Mapping
from datetime import date
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np

from headrace.inference.provenance import Provenance
from headrace.io.remote import redacted
from headrace.recipes.arguments import paths_in
from headrace.schema import as_dtype

INPUTS = ("data", "valid", "test", "items", "users")
# These say where a run goes, so a repeat needs its own.
_NOT_RECORDED = ("out", "resume", "overwrite", "log_dir", "scheduler")


def provenance_of(recipe: str, arguments: Mapping[str, Any]) -> Provenance:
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
    return Provenance(recipe, {}, tuple(unsaved)).with_arguments(**recorded)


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
