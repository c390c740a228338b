"""Runs an exported Headrace model on raw rows, without Headrace. It is copied into the folder as predict.py.

    python predict.py rows.parquet predictions.parquet

`Export.prepare` follows export.json, and needs only NumPy and pyarrow. `Export.predict` also runs the model,
with ONNX Runtime or PyTorch.
"""

import json
import sys
from collections.abc import Callable
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

FORMAT_VERSION = 1

Arrays = dict[str, NDArray[Any]]
Step = dict[str, Any]


class Prepared(NamedTuple):
    """The model's `inputs` in order, and the `keys` of the sessions or users that its rows stand for."""

    inputs: Arrays
    keys: dict[str, pa.Array]


class Export:
    """A folder that `headrace export` wrote. By default it is the one that holds this file."""

    def __init__(self, folder: str | Path = Path(__file__).parent) -> None:
        self.folder = Path(folder)
        self.description = json.loads((self.folder / "export.json").read_text("utf-8"))
        if self.description["format"] > FORMAT_VERSION:
            raise ValueError(f"{folder} is of a newer format than this script. Use the one in that folder.")
        self._types = pa.ipc.open_file(self.folder / self.description["sample"]).schema
        self._table = cache(lambda name: pq.ParquetFile(self.folder / name).read())

    def prepare(self, rows: pa.Table) -> Prepared:
        columns = {each["name"]: self._raw(rows, each) for each in self.description["raw"]}
        for name in self.description["drop_rows_without"]:
            is_kept = columns[name].is_valid()
            columns = {own: column.filter(is_kept) for own, column in columns.items()}
        for step in self.description["steps"]:
            if "table" in step:
                step = step | {"table": self._table(step["table"])}
            try:
                made = _STEPS[step["op"]](step, [columns[name] for name in step["inputs"]])
            except (pa.ArrowException, ValueError) as error:
                raise ValueError(f"The step {step['op']!r} cannot take {step['inputs']}: {error}") from error
            columns.update(zip(step["outputs"], made, strict=True))
        inputs = {each["name"]: _tensor(each, columns[each["column"]]) for each in self.description["inputs"]}
        return Prepared(inputs, {name: columns[own] for name, own in self.description["keys"].items()})

    def run(self, inputs: Arrays) -> Arrays:
        """The model's outputs by name."""
        described = self.description["outputs"]
        if len(next(iter(inputs.values()))):
            outputs = self._model(inputs)
        else:
            outputs = [np.empty([0, *each["shape"][1:]], each["type"]) for each in described]
        return {each["name"]: output for each, output in zip(described, outputs, strict=True)}

    def predict(self, rows: pa.Table, top_k: int = 10) -> pa.Table:
        """What Headrace's `predict` gives: each row's scores, or each session's or user's best items."""
        inputs, keys = self.prepare(rows)
        outputs = self.run(inputs)
        return pa.table(keys | (self.top_items(inputs, outputs, top_k) if "query" in outputs else outputs))

    def top_items(self, inputs: Arrays, outputs: Arrays, top_k: int) -> dict[str, pa.Array]:
        """The `items` and their `scores`, by an exact search of one row at a time."""
        if top_k < 1:
            raise ValueError(f"top_k must be at least 1, not {top_k}.")
        described, (items, vectors) = self.description["items"], self._items
        first_id, places, best = described["first_id"], [np.empty(0, np.int64)], [np.empty(0, np.float32)]
        for row, query in enumerate(outputs["query"]):
            scores = np.concatenate([np.full(first_id, -np.inf, np.float32), vectors @ query])
            if "boosts" in outputs:
                scores[outputs["boosted_ids"][row]] += outputs["boosts"][row]
            if described["exclude_seen"]:
                scores[inputs[described["input"]][row]] = -np.inf
            if np.isnan(scores).any():
                raise ValueError(f"The scores of row {row + 1} are not numbers. Mend its values.")
            place = max(0, len(scores) - top_k)
            lowest = np.partition(scores, place)[place]
            ids = np.flatnonzero((scores >= lowest) & (scores > -np.inf))
            ids = ids[np.argsort(-scores[ids], kind="stable")[:top_k]]
            places.append(ids - first_id)
            best.append(scores[ids])
        offsets = np.cumsum([len(each) for each in places], dtype=np.int32)
        return {
            "items": pa.ListArray.from_arrays(offsets, items.take(np.concatenate(places))),
            "scores": pa.ListArray.from_arrays(offsets, np.concatenate(best)),
        }

    @cached_property
    def _items(self) -> tuple[pa.Array, NDArray[np.float32]]:
        items, vectors = map(_whole, self._table(self.description["items"]["table"]).columns)
        return items, vectors.flatten().to_numpy().reshape(len(items), -1)

    @cached_property
    def _model(self) -> Callable[[Arrays], list[NDArray[Any]]]:
        file = self.folder / self.description["file"]
        if file.suffix == ".onnx":
            session = import_module("onnxruntime").InferenceSession(file, providers=["CPUExecutionProvider"])
            return lambda inputs: session.run(None, inputs)
        torch = import_module("torch")
        module = torch.export.load(file).module()
        return lambda inputs: [each.detach().numpy() for each in module(*map(torch.tensor, inputs.values()))]

    def _raw(self, rows: pa.Table, described: dict[str, Any]) -> pa.Array:
        name = described["name"]
        if name not in rows.column_names:
            raise ValueError(f"The rows have no column {name!r}, and the model needs it.")
        column, fitted = _whole(rows[name]), self._types.field(name).type
        if column.type == pa.null():
            return pa.nulls(len(column), fitted)
        try:
            if _is_list(column.type) != _is_list(fitted):
                raise ValueError("only one of them holds lists")
            element = fitted.value_type if _is_list(fitted) else fitted
            return _by_element(column, lambda values: _as_fitted(values, element, described["is_id"]))
        except (pa.ArrowException, ValueError) as error:
            raise ValueError(f"Column {name!r} is {column.type}, and cannot be {fitted}: {error}") from error


def _as_fitted(values: pa.Array, fitted: pa.DataType, is_id: bool) -> pa.Array:
    """Ids and text take the fitted type. Other numbers and times keep their own, so that none is rounded."""
    values = _without_nan(values.dictionary_decode() if pa.types.is_dictionary(values.type) else values)
    if fitted == pa.null() or not (is_id or values.type in (pa.string(), pa.large_string(), pa.null())):
        return values
    if pa.types.is_floating(values.type) and not pa.types.is_floating(fitted):
        values = values.cast(pa.int64())
    return _without_nan(values.cast(_widened(fitted)))


def _widened(dtype: pa.DataType) -> pa.DataType:
    """An id that is too large for the fitted type is unseen, and no error."""
    return pa.int64() if pa.types.is_integer(dtype) and dtype != pa.uint64() else dtype


def _tensor(described: dict[str, Any], column: pa.Array) -> NDArray[Any]:
    is_list = len(described["shape"]) > 1
    values = column.flatten() if is_list else column
    if described["type"] == "int64":
        flat: NDArray[Any] = np.array(values.cast(pa.int64()).fill_null(-1))
        if len(flat) and not 0 <= flat.min() <= flat.max() < described["ids"]:
            raise ValueError(f"{described['column']!r} must hold ids below {described['ids']}, and no null.")
    else:
        flat = _floats(values).astype(np.float32)
        if np.isinf(flat).any() or (flat < described.get("minimum", -np.inf)).any():
            raise ValueError(f"{described['column']!r} holds an infinite number, or a negative weight.")
    if not is_list:
        return flat
    lengths, length = _lengths(column), described["shape"][1]
    if length == "length":
        length = lengths.max(initial=0)
    elif (lengths != length).any():
        raise ValueError(f"{described['column']!r} must hold {length} values in every row.")
    padded = np.zeros((len(column), length), flat.dtype)
    padded[np.arange(length) >= length - lengths[:, None]] = flat
    return padded


def _lookup(step: Step, keys: list[pa.Array]) -> list[pa.Array]:
    table, defaults = step["table"], step["defaults"]

    def found(*given: pa.Array) -> list[pa.Array]:
        # The table's keys are distinct and come first, so the code of each is the number of its row.
        codes = np.zeros(len(table) + len(given[0]), np.int64)
        for known, own in zip(table.columns, given, strict=False):
            dtype = _widened(next((each.type for each in (known, own) if each.type != pa.null()), pa.int8()))
            both = pa.concat_arrays([_as_key(_whole(known).cast(dtype)), _as_key(own.cast(dtype))])
            encoded = both.dictionary_encode("encode")
            pairs = pa.array(codes * len(encoded.dictionary) + encoded.indices.to_numpy())
            codes = pairs.dictionary_encode().indices.to_numpy().astype(np.int64)
        is_absent = codes[len(table) :] >= len(table)
        rows = pa.array(codes[len(table) :], mask=is_absent)
        values = [_by_element(_whole(each.take(rows)), _without_nan) for each in table.columns[len(given) :]]
        return [
            each if default is None else each.fill_null(default)
            for each, default in zip(values, defaults, strict=True)
        ]

    return [_by_element(keys[0], lambda values: found(values)[0])] if _is_list(keys[0].type) else found(*keys)


def _as_key(values: pa.Array) -> pa.Array:
    if pa.types.is_floating(values.type):
        return pc.add(_without_nan(values).cast(pa.float64()), 0.0)  # It turns -0.0 into 0.0.
    return values.storage if isinstance(values, pa.ExtensionArray) else values


def _scale(step: Step, values: pa.Array) -> pa.Array:
    return _rounded((_floats(values) - step["subtract"]) / step["divide"], step["type"])


def _log1p(step: Step, values: pa.Array) -> pa.Array:
    with np.errstate(all="ignore"):
        return _rounded(np.log1p(_floats(values)), "float32")


def _clip(step: Step, values: pa.Array) -> pa.Array:
    if not pa.types.is_integer(values.type):
        values = values.cast(pa.float64())
    for bound, pick in ((step["min"], pc.max_element_wise), (step["max"], pc.min_element_wise)):
        values = values if bound is None else pick(values, bound, skip_nulls=False)
    return values


def _fill(step: Step, values: pa.Array) -> pa.Array:
    values = values.cast(pa.int64()) if values.type == pa.bool_() else values
    return pc.if_else(values.is_null(), step["value"], values)


def _bin(step: Step, values: pa.Array) -> pa.Array:
    numbers = _floats(values)
    ids = pa.array(step["table"]["bound"].to_numpy().searchsorted(numbers, "right"), mask=np.isnan(numbers))
    return ids if step["missing"] is None else ids.fill_null(step["missing"])


def _vector(step: Step, columns: list[pa.Array]) -> list[pa.Array]:
    (lists,), length = columns, step["length"]
    vectors = np.full((len(lists), length), np.nan)
    if lists.type != pa.null():
        if not np.isin(lengths := _lengths(lists), (0, length)).all():
            raise ValueError(f"each list must be empty or hold {length} numbers")
        vectors[lengths > 0] = _floats(lists.flatten()).reshape(-1, length)
    return [pa.FixedSizeListArray.from_arrays(_rounded(vectors.ravel(), "float32"), length)]


def _slice(step: Step, columns: list[pa.Array]) -> list[pa.Array]:
    (lists,), cut = columns, slice(step["start"], step["end"])
    return [pa.array([each and each[cut] for each in lists.to_pylist()], pa.list_(lists.type.value_type))]


def _evaluated(expression: Any, columns: list[pa.Array]) -> Any:
    if not isinstance(expression, dict):
        return expression
    if "input" in expression:
        return columns[expression["input"]]
    arguments = [_evaluated(each, columns) for each in expression["arguments"]]
    if expression["call"] == "cast":
        return _rounded(_floats(arguments[0]), expression["type"])
    return getattr(pc, expression["call"])(*arguments)


def _filter(step: Step, columns: list[pa.Array]) -> list[pa.Array]:
    is_kept = _evaluated(step["expression"], columns)
    return [column.filter(is_kept) for column in columns]


def _group(step: Step, columns: list[pa.Array]) -> list[pa.Array]:
    by = {str(place): _as_key(columns[place]) for place in dict.fromkeys(step["keys"] + step["order"])}
    order = pc.sort_indices(pa.table(by), [(name, "ascending") for name in by])
    is_first = np.arange(len(order)) == 0
    for place in step["keys"]:
        codes = by[str(place)].take(order).dictionary_encode("encode").indices.to_numpy()
        is_first[1:] |= codes[1:] != codes[:-1]
    offsets = np.append(np.flatnonzero(is_first), len(order))

    def total(values: pa.Array) -> NDArray[Any]:
        return np.bincount(is_first.cumsum() - 1, values.cast(pa.float64(), safe=False).fill_null(0))

    def mean(values: pa.Array) -> pa.Array:
        with np.errstate(invalid="ignore"):
            return _rounded(total(values) / total(values.is_valid()), "float32")

    aggregate: dict[str, Callable[[pa.Array], pa.Array]] = {
        "list": lambda values: pa.LargeListArray.from_arrays(offsets, values),
        "first": lambda values: values.take(offsets[:-1]),
        "last": lambda values: values.take(offsets[1:] - 1),
        "count": lambda values: pa.array(total(values.is_valid()).astype(np.int64)),
        "mean": mean,
    }
    return [aggregate[how](columns[place].take(order)) for place, how in step["aggregates"]]


def _of_elements(
    function: Callable[[Step, pa.Array], pa.Array],
) -> Callable[[Step, list[pa.Array]], list[pa.Array]]:
    return lambda step, columns: [_by_element(columns[0], lambda values: function(step, values))]


_STEPS: dict[str, Callable[[Step, list[pa.Array]], list[pa.Array]]] = {
    "lookup": _lookup,
    "scale": _of_elements(_scale),
    "log1p": _of_elements(_log1p),
    "clip": _of_elements(_clip),
    "fill": _of_elements(_fill),
    "bin": _of_elements(_bin),
    "vector": _vector,
    "slice": _slice,
    "compute": lambda step, columns: [_evaluated(step["expression"], columns)],
    "filter": _filter,
    "group": _group,
}


def _by_element(column: pa.Array, function: Callable[[pa.Array], pa.Array]) -> pa.Array:
    if not _is_list(column.type):
        return function(column)
    offsets = np.concatenate([[0], _lengths(column).cumsum()])
    return pa.LargeListArray.from_arrays(offsets, function(column.flatten()), mask=column.is_null())


def _is_list(dtype: pa.DataType) -> bool:
    return isinstance(dtype, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _lengths(lists: pa.Array) -> NDArray[np.int64]:
    return np.array(pc.list_value_length(lists).fill_null(0), np.int64)


def _whole(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _floats(values: pa.Array) -> NDArray[np.float64]:
    return np.array(values.cast(pa.float64(), safe=False).fill_null(np.nan))


def _rounded(numbers: NDArray[np.float64], dtype: str) -> pa.Array:
    return pa.array(numbers.astype(dtype).astype(np.float64), mask=np.isnan(numbers))


def _without_nan(values: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_nan(values), None, values) if pa.types.is_floating(values.type) else values


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit("Usage: python predict.py ROWS.parquet PREDICTIONS.parquet")
    pq.write_table(Export().predict(pq.read_table(sys.argv[1])), sys.argv[2])
