"""Each case reads all the columns and writes Parquet. NumPy works out what it should have written."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

import headrace as hr
from headrace import ops

COLUMNS = ["time", "user", "item", "shop", "price"]

# It holds many times more events of the largest shop than the budget does.
_LONG_WINDOW = 10_000_000

Read = Callable[[str], np.ndarray]


class Case(NamedTuple):
    """`expected` gives some output columns from a reader of the input and one of the output."""

    run: Callable[[hr.Dataset, Path], object]
    expected: Callable[[Read, Read], dict[str, np.ndarray]]


def _written(graph: object) -> Callable[[hr.Dataset, Path], object]:
    return lambda raw, out: hr.Workflow(graph).fit(raw).transform(raw).to_parquet(out)


def _saved_and_encoded(raw: hr.Dataset, out: Path) -> None:
    graph = (["item"] >> ops.Categorify()) + ["time", "user", "shop", "price"]
    with TemporaryDirectory(dir=out.parent) as folder:
        hr.Workflow(graph).fit(raw).save(saved := Path(folder, "workflow"))
        hr.Workflow.load(saved, memory_limit=raw.memory_limit).transform(raw).to_parquet(out)


def _ids(values: np.ndarray) -> np.ndarray:
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.argsort(np.argsort(-counts, kind="stable"))[places] + 3


def _features(given: Read, _: Read) -> dict[str, np.ndarray]:
    price = given("price").astype(np.float64)
    return {"shop": _ids(given("shop")), "price": (price - price.mean()) / price.std(ddof=1)}


def _sessions(given: Read, _: Read) -> dict[str, np.ndarray]:
    users, counts = np.unique(given("user"), return_counts=True)
    items = given("item")[np.argsort(given("user"), kind="stable")]
    return {"user": users, "item_count": counts, "item_list": items}


def _shops(given: Read, _: Read) -> dict[str, np.ndarray]:
    shop = given("shop")
    counts, last = np.bincount(shop), np.zeros(shop.max() + 1, np.int64)
    np.maximum.at(last, shop, given("time"))
    seen = counts > 0
    return {"price_mean": np.bincount(shop, given("price"))[seen] / counts[seen], "time_last": last[seen]}


def _lags(given: Read, _: Read) -> dict[str, np.ndarray]:
    order = np.argsort(given("user"), kind="stable")
    follows, lags = np.diff(given("user")[order]) == 0, np.full(len(order), np.nan)
    lags[order[1:][follows]] = np.diff(order)[follows]
    return {"time_difference_lag_1": lags}


def _rolling(given: Read, _: Read) -> dict[str, np.ndarray]:
    order = np.argsort(given("shop"), kind="stable")
    shop, rows = given("shop")[order].astype(np.int64), np.arange(len(order))
    moments, back = shop << 40 | order, np.argsort(order)
    firsts = moments.searchsorted(moments - _LONG_WINDOW)
    sums = np.append(0, given("price")[order].cumsum(dtype=np.float64))
    earlier = (rows[:, None] + [-2, -1])[back]
    is_own = earlier >= shop.searchsorted(shop)[back, None]
    return {
        f"shop_price_count_{_LONG_WINDOW}": (rows - firsts)[back],
        f"shop_price_sum_{_LONG_WINDOW}": (sums[rows] - sums[firsts])[back],
        "item_history": given("item")[order][earlier[is_own]],
    }


def _shuffled(given: Read, written: Read) -> dict[str, np.ndarray]:
    rows = written("time")
    is_mixed = abs(np.corrcoef(rows, np.arange(len(rows)))[0, 1]) < 5 / len(rows) ** 0.5
    if not is_mixed or not np.array_equal(np.sort(rows), given("time")):
        return {"time": np.empty(0)}
    return {name: given(name)[rows] for name in ("item", "price")}


_WINDOWS = ["price"] >> ops.Rolling("shop", "time", windows=[1000, _LONG_WINDOW], aggs=["count", "sum"])
_HISTORY = ["item"] >> ops.History("shop", "time", length=2)
_LISTS = {"item": ["list", "count"], "shop": "list", "price": "list"}
_BOUNDED = {"price": ["mean", "std"], "time": "last", "user": "max", "item": "count"}

CASES = {
    "features": Case(
        _written((["shop"] >> ops.Categorify()) + (["price"] >> ops.Normalize()) + COLUMNS[:3]), _features
    ),
    "groupby": Case(_written(COLUMNS >> ops.Groupby("user", sort_cols="time", aggs=_LISTS)), _sessions),
    "large_key": Case(_written(COLUMNS >> ops.Groupby("shop", aggs=_BOUNDED)), _shops),
    "lag": Case(_written(["time", *COLUMNS[2:]] >> ops.DifferenceLag("user")), _lags),
    "rolling": Case(
        lambda raw, out: hr.Workflow(_WINDOWS + _HISTORY + "user").fit_transform(raw).to_parquet(out),
        _rolling,
    ),
    "shuffle": Case(lambda raw, out: raw.to_parquet(out, shuffle=True), _shuffled),
    "vocabulary": Case(_saved_and_encoded, lambda given, _: {"item": _ids(given("item"))}),
}
