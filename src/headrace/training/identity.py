"""The fingerprint of a fit: what a checkpoint says of its model and data, so that no other fit resumes it."""

import dataclasses
import inspect
import logging
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import nn

from headrace.dataset import Dataset, lazy_table_of
from headrace.errors import HeadraceError
from headrace.io.fingerprint import (
    CODE,
    Default,
    Fingerprint,
    changes,
    code_digest,
    field_defaults,
    with_defaults,
)
from headrace.io.source import sampling_every_file
from headrace.models.features import declared_features
from headrace.models.scoring import unwrapped
from headrace.tasks.family import Task
from headrace.tasks.registry import family_of, family_saved_as
from headrace.training.checkpoint_blocks import Shapes
from headrace.training.checkpoints import Checkpoint

_log = logging.getLogger(__name__)

_SAMPLE_ROWS = 1000
# How a refusal names each fact, by the start of its path. Nothing saved depends on these words.
_WORDS = {
    ("model", "name"): "the model",
    ("model", "arguments"): "the model's {}",
    ("stopping_metric",): "the metric to stop by",
    ("train", "version"): "the version of the training table",
    ("train", "rows"): "the number of training rows",
    ("train", "digest"): "the training data",
    ("valid", "version"): "the version of the validation table",
    ("valid", "rows"): "the number of validation rows",
    ("valid", "digest"): "the validation data",
    ("cardinalities",): "the number of ids of {!r}",
    ("value_digests",): "the digest of the first values of {!r}",
}


def identity_of(
    model: nn.Module, task: Task, train: Dataset, valid: Dataset | None, seed: int
) -> Fingerprint:
    # The digest of a dataset is of its files, and says nothing of the workflow that they pass through.
    sample = train.slice(0, _SAMPLE_ROWS).to_arrow()
    return {
        "model": model_fingerprint(model, family_of(model).known_arguments(model)),
        "seed": seed,
        "stopping_metric": task.criterion.name,
        "train": _data_fingerprint(train),
        "valid": {"rows": 0} if valid is None else _data_fingerprint(valid),
        "columns": train.schema.names,
        "cardinalities": {column.name: column.cardinality for column in declared_features(model) or ()},
        "value_digests": {name: _digest(sample[name]) for name in train.schema.names},
    }


def model_fingerprint(model: nn.Module, arguments: Mapping[str, Any] | None) -> Fingerprint:
    """The model's name and `arguments`, with those marked that are at their defaults.

    A registered class goes by the first name that it ever had. Any other has its Python name and its code.
    """
    model = unwrapped(model)
    names = [name for name, saved in family_of(model).saved_classes.items() if saved is type(model)]
    name = names[-1] if names else type(model).__name__
    code = {} if names else {CODE: code_digest(map(type, model.modules()))}
    return {"name": name, **code, "arguments": None if arguments is None else _marked(arguments, model)}


def check_identity(
    checkpoint: Checkpoint, identity: Fingerprint, train: Dataset, valid: Dataset | None
) -> None:
    """Files that the first release typed otherwise are the same data, if the model's columns are the same."""
    found = changes(checkpoint.state["fingerprint"], identity)
    for name, rows in (("train", train), ("valid", valid)):
        if rows is not None and any(each.path == (name, "digest") for each in found):
            with sampling_every_file():
                identity = identity | {name: _data_fingerprint(rows)}
            found = changes(checkpoint.state["fingerprint"], identity)
    texts: dict[tuple[str, ...], Any] = {
        (name, "digest"): lazy_table_of(rows).text
        for name, rows in (("train", train), ("valid", valid))
        if rows is not None
    }
    retyped = [
        each for each in found if (text := texts.get(each.path)) and text.in_version_1(each.now) == each.then
    ]
    others = [each for each in found if each not in retyped]
    if [each.path for each in others] == [("model", "name")] and _seems_renamed(checkpoint, identity):
        _log.warning("The model of %s %s. It is taken to be renamed.", checkpoint.folder, others[0].text)
    elif others:
        difference = f"{_words_for(others[0].path)} {others[0].text}"
        if retyped:
            difference += (
                ". The files are the same, but the release that began the fit kept the spaces after "
                "separators and took JSON's times and decimals for text. To go on, load the workflow that it "
                "saved instead of fitting one"
            )
        raise another_fit(checkpoint, difference)


def _seems_renamed(checkpoint: Checkpoint, identity: Fingerprint) -> bool:
    """An older checkpoint has only the tensors to know a user's class by, and loading compares those."""
    then, now = checkpoint.state["fingerprint"]["model"], identity["model"]
    return CODE in now and CODE not in then and family_saved_as(str(then.get("name"))) is None


def check_shapes(checkpoint: Checkpoint, saved: Shapes, live: Shapes) -> None:
    for key in live | saved:
        then, now = (f"of shape {each[key]}" if key in each else "absent" for each in (saved, live))
        if then != now:
            name = key.partition("/")[2]
            raise another_fit(checkpoint, f"the tensor {name!r} was {then}, and is now {now}")


def another_fit(checkpoint: Checkpoint, difference: str) -> HeadraceError:
    return HeadraceError(
        f"The checkpoint {checkpoint.state_file} is of another fit: {difference}. "
        f"Resume with the same model and data, or remove {checkpoint.folder.parent} to start afresh."
    )


def _marked(arguments: Mapping[str, Any], model: nn.Module) -> Fingerprint:
    config = getattr(model, "config", None)
    defaults = field_defaults(config) if dataclasses.is_dataclass(config) else {}
    parameters: dict[str, inspect.Parameter] = {}
    for base in reversed(type(model).__mro__):
        parameters |= inspect.signature(base.__init__).parameters  # type: ignore[misc]
    defaults |= {name: each.default for name, each in parameters.items() if each.default is not each.empty}
    marked = with_defaults(arguments, defaults)
    for name, value in arguments.items():
        parts = getattr(config, name, None)
        if _are_dataclasses(parts):  # Such as a model's heads.
            pairs = zip(value, parts, strict=True)  # type: ignore[arg-type]
            marked[name] = [with_defaults(saved, field_defaults(part)) for saved, part in pairs]
        elif name not in parameters and name not in defaults and not _takes_any_keyword(model):
            marked[name] = Default(value)  # No caller can have chosen it.
    return marked


def _are_dataclasses(parts: object) -> bool:
    return isinstance(parts, list | tuple) and bool(parts) and all(map(dataclasses.is_dataclass, parts))


def _takes_any_keyword(model: nn.Module) -> bool:
    return inspect.getfullargspec(type(model).__init__).varkw is not None


def _words_for(path: tuple[str, ...]) -> str:
    for start, words in _WORDS.items():
        if path[: len(start)] == start:
            return words.format(".".join(path[len(start) :]))
    return f"the {'.'.join(path)}"


def _data_fingerprint(dataset: Dataset) -> Fingerprint:
    table = lazy_table_of(dataset)
    version = {"version": table.table_version} if table.table_version else {}
    return version | {"rows": dataset.num_rows, "digest": table.source.fingerprint()}


def _digest(column: pa.ChunkedArray) -> int | float:
    values = pc.list_flatten(column) if hasattr(column.type, "value_type") else column
    numbers = values.to_numpy()
    if numbers.dtype.kind == "f":
        return float(np.abs(numbers[np.isfinite(numbers)], dtype=np.float64).sum())
    return zlib.crc32(repr(numbers.tolist()).encode())
