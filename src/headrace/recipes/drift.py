"""Drift: how far some raw rows are from those that a model was trained on, column by column.

Ids are compared with the counts in the workflow's vocabularies. For quantities and missing values, a recipe
saves a profile of its training rows with the model.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from headrace.dataset import Dataset
from headrace.inference import Recommender
from headrace.inference.provenance import RunRecord
from headrace.recipes.known_ids import KnownIds, known_ids
from headrace.recipes.past import sample_of
from headrace.reporting.evaluation import MAX_PSI
from headrace.table.casts import cast_array
from headrace.table.dtypes import is_decimal, is_numeric, is_opaque
from headrace.workflow import Workflow

PROFILE, _FORMAT = "profile", 1
SAMPLED_ROWS = 50_000
MAX_CHANGE_OF_SHARE = 0.1
_BINS, _ID_BINS = 10, 20
# The training share of a rarer value says little about its share in other rows.
_MIN_COUNT = 10
# Later rows always have other times, and often other sessions.
_ALWAYS_NEW = ("time", "session", "user", "group")


def profile_of(rows: Dataset, workflow: Workflow, provenance: RunRecord | None) -> dict[str, Any]:
    """Of a sample: each column's share of missing values and, for a quantity, its mean and its deciles."""
    inputs = workflow.input_schema
    names = [each.name for each in rows.schema if each.name in inputs and not is_opaque(each.dtype)]
    sample = sample_of(rows.select(names), SAMPLED_ROWS)
    others = {*known_ids(workflow), *_named(provenance, _ALWAYS_NEW)}
    columns: dict[str, Any] = {}
    for name in names:
        columns[name] = {"missing": _missing(sample[name])}
        if name not in others and len(values := _quantities(sample[name])):
            edges = np.unique(np.quantile(values, np.arange(_BINS) / _BINS, method="lower"))
            counts = _binned(values, edges)
            columns[name] |= {"mean": _mean(values), "edges": edges.tolist(), "counts": counts.tolist()}
    return {"format": _FORMAT, "rows": len(sample), "columns": columns}


def drift_of(recommender: Recommender, rows: Dataset) -> dict[str, dict[str, Any]]:
    """For each column that the model reads and `rows` has, what a sample shows beside the training data."""
    profile, known = recommender.parts.get(PROFILE), known_ids(recommender.workflow)
    saved = profile["columns"] if isinstance(profile, dict) and profile["format"] == _FORMAT else {}
    inputs = recommender.workflow.input_schema
    names = [each.name for each in rows.schema if each.name in inputs and not is_opaque(each.dtype)]
    sample, found = sample_of(rows.select(names), SAMPLED_ROWS), {}
    for name in names:
        trained = saved.get(name, {})
        own: dict[str, Any] = {"missing": _missing(sample[name]), "training_missing": trained.get("missing")}
        if name in known:
            own |= _of_ids(sample[name], known[name])
        elif "edges" in trained and len(values := _quantities(sample[name])):
            own |= {"mean": _mean(values), "training_mean": trained["mean"]}
            own |= _stability(np.array(trained["counts"]), _binned(values, np.array(trained["edges"])))
        found[name] = own | {"drifted": _has_drifted(own, len(sample))}
    return found


def _of_ids(values: pa.ChunkedArray, known: KnownIds) -> dict[str, Any]:
    values = pc.list_flatten(values) if pa.types.is_nested(values.type) else values
    values = values.filter(pc.invert(values.is_null(nan_is_null=True)))
    if not len(values):
        return {}
    found = {"unseen": float(known.are_new(values).double().mean()), "expected_unseen": known.expected_unseen}
    # The frequent values, from the most frequent, in bins that each held a like share of the training rows.
    counts = known.counts.numpy()
    frequent = np.flatnonzero(counts >= _MIN_COUNT)
    frequent = frequent[np.argsort(-counts[frequent], kind="stable")]
    own, bins = counts[frequent], np.full(len(counts), -1)
    bins[frequent] = np.unique((own.cumsum() - own) * _ID_BINS // max(1, own.sum()), return_inverse=True)[1]
    given = bins[known.ids.ids_of(values).numpy()]
    if not (given >= 0).any():
        return found
    trained = np.bincount(bins[frequent], own)
    return found | _stability(trained, np.bincount(given[given >= 0], minlength=len(trained)))


def _stability(trained: NDArray[Any], given: NDArray[Any]) -> dict[str, float]:
    """The population stability index of two histograms, and what sampling alone would make it on average."""
    first, second = ((each + 0.5) / (each + 0.5).sum() for each in (trained, given))
    # A bin that is empty on both sides would otherwise count by the sizes of the samples alone.
    terms = ((second - first) * np.log(second / first))[trained + given > 0]
    noise = (len(terms) - 1) * (1 / trained.sum() + 1 / given.sum())
    return {"psi": float(terms.sum()), "expected_psi": float(noise)}


def _has_drifted(found: Mapping[str, Any], rows: int) -> bool | None:
    """None if nothing is known of the column in training."""
    limit = MAX_CHANGE_OF_SHARE + 1 / math.sqrt(rows)
    missing, unseen = found["training_missing"], found.get("expected_unseen")
    if missing is None and unseen is None and "psi" not in found:
        return None
    return bool(
        ("psi" in found and found["psi"] > MAX_PSI + 3 * found["expected_psi"])
        or (missing is not None and abs(found["missing"] - missing) > limit)
        or (unseen is not None and found["unseen"] - unseen > limit)
    )


def _named(provenance: RunRecord | None, arguments: Collection[str]) -> list[str]:
    return [] if provenance is None else [name for each in arguments for name in provenance.columns(each)]


def _missing(values: pa.ChunkedArray) -> float:
    return float(pc.mean(values.is_null(nan_is_null=True)).as_py() or 0)


def _quantities(values: pa.ChunkedArray) -> NDArray[np.float64]:
    """The finite ones. A column of another kind has none."""
    if is_decimal(values.type):
        values = cast_array(values, pa.float64())
    if not is_numeric(values.type):
        return np.zeros(0)
    numbers: NDArray[np.float64] = values.drop_null().cast(pa.float64(), safe=False).to_numpy()
    return numbers[np.isfinite(numbers)]


def _mean(values: NDArray[np.float64]) -> float:
    return float((values / len(values)).sum())


def _binned(values: NDArray[np.float64], edges: NDArray[np.float64]) -> NDArray[np.int64]:
    """Bin i ends with `edges[i]`, and the last has no end."""
    return np.bincount(edges.searchsorted(values), minlength=len(edges) + 1)
