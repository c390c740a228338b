"""What a checkpoint says of its model and data, so that no other fit goes on from it."""

import json
import math
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor, nn

from headrace.dataset import Dataset, lazy_table_of
from headrace.errors import HeadraceError
from headrace.models.features import declared_features
from headrace.tasks.task import Task
from headrace.training.checkpoints import Checkpoint

_SAMPLE_ROWS = 1000
# Statistics that were fitted on another device or number of ranks differ in their last bits.
_TOLERANCE = 1e-4


def identity_of(
    model: nn.Module, task: Task, train: Dataset, valid: Dataset | None, seed: int
) -> dict[str, Any]:
    """By the words in which a refusal names each fact."""
    facts = {
        "the model": type(model).__name__,
        "the seed": seed,
        "the metric to stop by": task.criterion.name,
    }
    with suppress(HeadraceError):  # A model with a part of the user's own cannot describe itself.
        arguments: dict[str, Any] = getattr(model, "saved_arguments", dict)()
        facts |= {f"the model's {name}": value for name, value in arguments.items()}
    for part, dataset in (("training", train), ("validation", valid)):
        facts[f"the number of {part} rows"] = 0 if dataset is None else dataset.num_rows
        if dataset is not None:
            facts[f"the digest of the {part} data"] = lazy_table_of(dataset).source.fingerprint()
    facts["the columns"] = train.schema.names
    for column in declared_features(model) or ():
        facts[f"the number of ids of {column.name!r}"] = column.cardinality
    # The digest is of the files, and says nothing of the workflow that they pass through.
    sample = train.head(_SAMPLE_ROWS)
    facts |= {
        f"the digest of the first values of {name!r}": _digest(sample[name]) for name in train.schema.names
    }
    as_saved: dict[str, Any] = json.loads(json.dumps(facts, default=repr))
    return as_saved


def check_identity(checkpoint: Checkpoint, identity: Mapping[str, Any]) -> None:
    saved = checkpoint.state["identity"]
    for fact in {**saved, **identity}:
        then, now = saved.get(fact), identity.get(fact)
        if then != now and not (_is_digest(fact) and _are_close(then, now)):
            change = "has changed" if _is_digest(fact) else f"was {then!r}, and is now {now!r}"
            raise another_fit(checkpoint, f"{fact} {change}")


def check_shapes(checkpoint: Checkpoint, saved: Mapping[str, Tensor], live: Mapping[str, Tensor]) -> None:
    for name in {**saved, **live}:
        then, now = (
            f"of shape {list(each[name].shape)}" if name in each else "absent" for each in (saved, live)
        )
        if then != now:
            raise another_fit(checkpoint, f"the tensor {name!r} was {then}, and is now {now}")


def another_fit(checkpoint: Checkpoint, difference: str) -> HeadraceError:
    return HeadraceError(
        f"The checkpoint {checkpoint.folder} is of another fit: {difference}. "
        f"Resume with the same model and data, or remove {checkpoint.folder.parent} to start afresh."
    )


def _is_digest(fact: str) -> bool:
    return fact.startswith("the digest")


def _are_close(then: object, now: object) -> bool:
    return isinstance(then, float) and isinstance(now, float) and math.isclose(then, now, rel_tol=_TOLERANCE)


def _digest(column: pa.ChunkedArray) -> int | float:
    values = pc.list_flatten(column) if hasattr(column.type, "value_type") else column
    numbers = values.to_numpy()
    if numbers.dtype.kind == "f":
        return float(np.abs(numbers[np.isfinite(numbers)], dtype=np.float64).sum())
    return zlib.crc32(repr(numbers.tolist()).encode())
