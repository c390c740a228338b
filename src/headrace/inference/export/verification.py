"""Compares an exported folder with its Recommender on made-up raw rows, since a model keeps no real ones."""

import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from headrace.errors import HeadraceError
from headrace.inference.export.standalone import Export
from headrace.inference.export.steps import ExportedSteps
from headrace.inference.recommender import Recommender, predict_arrays
from headrace.schema import ColumnSchema
from headrace.table.casts import cast_or_null
from headrace.table.dtypes import is_numeric, is_time

TOLERANCE = 1e-4

_ROWS, _LONG_LIST = 160, 80
# A value comes from the source whose random draw is highest, and an example's is up to 1.
_DRAW_OF_UNSEEN, _DRAW_OF_NULL = 0.6, 0.5


def sample_rows(recommender: Recommender, steps: ExportedSteps) -> pa.Table:
    """Raw rows of known, unseen and null values. If the model refuses those, only of known ones."""
    rows = _made_up(steps, is_tidy=False)
    try:
        _predicted(recommender, rows)
    except HeadraceError:
        return _made_up(steps, is_tidy=True)
    return rows


def verify(recommender: Recommender, folder: Path, rows: pa.Table) -> None:
    """Refuse a folder that predicts otherwise, for all the rows or for a few."""
    exported = Export(folder)
    for part in (rows, rows.slice(0, 1), rows.slice(_ROWS - 1), rows.slice(_ROWS - 9)):
        wanted = _predicted(recommender, part)
        try:
            fault = _difference(exported.predict(part), wanted)
        except Exception as error:  # Each runtime has exceptions of its own.
            raise _refusal(f"it fails with {str(error).strip()[:500]!r}") from error
        if fault:
            raise _refusal(fault)


def _refusal(fault: str) -> HeadraceError:
    return HeadraceError(
        f"The exported model does not predict as this one does: on sample rows, {fault}. Nothing was "
        "written. Try another format, or use `headrace serve`."
    )


def _predicted(recommender: Recommender, rows: pa.Table) -> pa.Table:
    with warnings.catch_warnings(action="ignore"):
        return predict_arrays(
            recommender, {name: rows[name].combine_chunks() for name in rows.column_names}, len(rows)
        )


def _difference(found: pa.Table, wanted: pa.Table) -> str | None:
    if len(found) != len(wanted):
        return f"it gives {len(found)} rows and not {len(wanted)}"
    for name in wanted.column_names:
        ours, theirs = found[name], wanted[name]
        if name == "items" and "scores" in wanted.column_names:
            rows = zip(ours.to_pylist(), theirs.to_pylist(), wanted["scores"].to_pylist(), strict=True)
            is_alike = all(_same_but_for_ties(*row) for row in rows)
        elif name == "scores":
            is_alike = pc.list_value_length(ours).equals(pc.list_value_length(theirs)) and _is_close(
                pc.list_flatten(ours).to_numpy(), pc.list_flatten(theirs).to_numpy()
            )
        elif pa.types.is_floating(theirs.type):
            is_alike = _is_close(ours.to_numpy(), theirs.to_numpy())
        else:
            is_alike = ours.to_pylist() == theirs.to_pylist()
        if not is_alike:
            return f"its {name!r} differs"
    return None


def _is_close(found: NDArray[np.floating], wanted: NDArray[np.floating]) -> bool:
    scale = max(1.0, float(np.nanmedian(np.abs(wanted)))) if len(wanted) else 1.0
    return np.allclose(found, wanted, rtol=TOLERANCE, atol=TOLERANCE * scale, equal_nan=True)


def _same_but_for_ties(found: list[object], wanted: list[object], scores: list[float]) -> bool:
    """An item may have swapped places with one of nearly its score, also with one that is not listed."""
    listed = dict(zip(wanted, scores, strict=True))
    return len(found) == len(wanted) and _is_close(
        np.array([listed.get(item, scores[-1]) for item in found]), np.array(scores)
    )


def _made_up(steps: ExportedSteps, *, is_tidy: bool) -> pa.Table:
    random = np.random.default_rng(0)
    # All the lists of a row are equally long, as those of a session must be. The first row's are empty.
    lengths = np.concatenate([[0, _LONG_LIST], random.integers(0, 6, _ROWS - 2)])
    size = max(_ROWS, lengths.sum())
    examples = [
        (each.take(random.integers(0, len(each), size)), random.random(size))
        for each in steps.examples
        if len(each)
    ]
    # The first rows are one long session, and the others short ones.
    leaders = np.maximum.accumulate(
        np.arange(_ROWS) * (random.random(_ROWS) < 0.4) * (np.arange(_ROWS) > _LONG_LIST)
    )
    columns = {}
    for column in (value.schema for value in steps.raw):
        name, dtype = column.name, column.value_dtype
        sources = [
            (_in_type(each[name], dtype), draws) for each, draws in examples if name in each.column_names
        ]
        if not (is_tidy and sources):
            sources.append((_unseen(column, random, size), random.random(size) * _DRAW_OF_UNSEEN))
        if not is_tidy:
            share = _DRAW_OF_NULL if len(sources) > 1 else _DRAW_OF_UNSEEN / 4
            sources.append((pa.nulls(size, dtype), random.random(size) * share))
        chosen = np.argmax([draws for _, draws in sources], axis=0)
        values = pa.concat_arrays([each for each, _ in sources]).take(chosen * size + np.arange(size))
        if not column.is_list:
            columns[name] = values.take(leaders if name in steps.group_keys else np.arange(_ROWS))
            continue
        own = lengths
        if length := steps.vector_lengths.get(name) or column.fixed_length:
            own = length * ((lengths > 0) | (column.fixed_length is not None))
        offsets = np.concatenate([[0], own.cumsum()])
        elements = values.take(np.arange(offsets[-1]) % size)
        columns[name] = pa.LargeListArray.from_arrays(offsets, elements).cast(column.dtype)
    return pa.table(columns)


def _in_type(examples: pa.ChunkedArray, dtype: pa.DataType) -> pa.Array:
    values = examples.combine_chunks()
    if pa.types.is_floating(dtype):
        return values.cast(dtype, safe=False)
    return cast_or_null(pc.round(values) if pa.types.is_floating(values.type) else values, dtype)


def _unseen(column: ColumnSchema, random: np.random.Generator, size: int) -> pa.Array:
    dtype, whole = column.value_dtype, pa.array(random.integers(0, column.cardinality or 100, size))
    if pa.types.is_floating(dtype):
        return pa.array(random.lognormal(0, 2, size).clip(max=1e4)).cast(dtype)
    if is_time(dtype):
        return whole.cast(f"int{dtype.bit_width}").cast(dtype)
    if pa.types.is_boolean(dtype):
        return pc.less(whole, 50)
    return cast_or_null(whole if is_numeric(dtype) else whole.cast(pa.string()), dtype)
