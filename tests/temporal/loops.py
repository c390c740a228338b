"""Seeded logs, and what the temporal ops must give for them, worked out with plain loops."""

import math

import numpy as np
import pyarrow as pa

from headrace import Dataset, ops
from headrace.ops.temporal.versions import LargeVersions

AGGS = ["count", "sum", "mean", "min", "max", "decayed"]
WINDOWS, DELAY, LENGTH = [12, 3, 40], 2, 3


def log(seed, rows=150, keys=6, span=120, *, text_keys=False, hot=0.0):
    """Rows out of order, with ties, and with nulls in every column."""
    random = np.random.default_rng(seed)

    def with_nulls(values):
        return pa.array(values, mask=random.random(rows) < 0.07)

    users = np.where(random.random(rows) < hot, 1, random.integers(keys, size=rows))
    prices = np.where(random.random(rows) < 0.03, np.nan, random.normal(size=rows).round(2))
    return pa.table(
        {
            "user": with_nulls([f"u{each}" for each in users] if text_keys else users),
            "time": with_nulls(random.integers(span, size=rows)),
            "price": with_nulls(prices),
            "item": with_nulls([f"item {each}" for each in random.integers(30, size=rows)]),
            "real": with_nulls(random.random(rows) < 0.7),
        }
    )


def graph(where=None, by="user", **options):
    options["where"] = where
    rolling = ops.Rolling(by, "time", windows=WINDOWS, aggs=AGGS, delay=DELAY, **options)
    return (
        (["price"] >> rolling)
        + (["item"] >> ops.Rolling(by, "time", windows=7, aggs="count", **options))
        + (["item", "time"] >> ops.History(by, "time", length=LENGTH, **options))
        + ops.SinceLast(by, "time", **options)
    )


def expected(table, where=None, by=("user",), queries=None):
    """The columns of `graph` for each of the `queries`, by default the table's own rows."""
    events, prefix = {}, "_".join(by)
    for row in table.to_pylist():
        key = tuple(row[name] for name in by)
        if None not in key and row["time"] is not None and (where is None or row[where]):
            events.setdefault(key, []).append(row)
    found = []
    for row in (table if queries is None else queries).to_pylist():
        now = row["time"]
        own = [] if now is None else events.get(tuple(row[name] for name in by), [])
        past = sorted((each for each in own if each["time"] < now), key=lambda each: each["time"])
        priced = [each for each in past if each["price"] is not None and not math.isnan(each["price"])]
        priced = [
            (now - DELAY - each["time"], each["price"]) for each in priced if each["time"] < now - DELAY
        ]
        values = {}
        for window in WINDOWS:
            inside = [price for age, price in priced if age <= window]
            totals = {
                "count": len(inside),
                "sum": math.fsum(inside),
                "mean": math.fsum(inside) / len(inside) if inside else None,
                "min": min(inside, default=None),
                "max": max(inside, default=None),
                "decayed": math.fsum(price * 0.5 ** (age / window) for age, price in priced),
            }
            values |= {f"{prefix}_price_{agg}_{window}": total for agg, total in totals.items()}
        items = [each for each in past if each["time"] >= now - 7 and each["item"] is not None]
        values[f"{prefix}_item_count_7"] = len(items)
        values |= {f"{name}_history": [each[name] for each in past[-LENGTH:]] for name in ("item", "time")}
        values[f"{prefix}_since_last"] = now - past[-1]["time"] if past else None
        found.append(values)
    return pa.Table.from_pylist(found)


def versions(seed=0):
    """A table for JoinAsOf that is too large for a budget of 2 MB, with a key that fills many blocks."""
    return log(50 + seed, rows=12_000, keys=50, hot=0.6).select(["user", "time", "price", "item"])


def joined(path, *, on_disk, **options):
    """A node with the items of the file's table. `options` are those of its Dataset."""
    table = Dataset(path, memory_limit="2MB" if on_disk else None, **options)
    op = ops.JoinAsOf(table, on="user", time="time")
    assert isinstance(op.table, LargeVersions) == on_disk
    return (["user", "time"] >> op)["item"]


def joins(path, **options):
    """The same join from memory and from disk."""
    held, stored = (joined(path, on_disk=on_disk, **options) for on_disk in (False, True))
    return (held >> ops.Rename(name="held")) + (stored >> ops.Rename(name="stored"))


def with_joined(wanted, table, queries):
    """`wanted` with the columns of `joins` for each of the `queries`."""
    items = {}
    for row in table.to_pylist():
        if row["user"] is not None and row["time"] is not None:
            items.setdefault(row["user"], {})[row["time"]] = row["item"]
    found = []
    for row in queries.to_pylist():
        own = {} if row["time"] is None else items.get(row["user"], {})
        found.append(own.get(max((time for time in own if time <= row["time"]), default=None)))
    return wanted.append_column("held", [found]).append_column("stored", [found])


def assert_same(found, wanted):
    assert sorted(found.column_names) == sorted(wanted.column_names)
    for name in wanted.column_names:
        own, values = found[name], wanted[name].cast(found[name].type)
        if pa.types.is_floating(own.type):
            assert own.is_null().equals(values.is_null()), name
            np.testing.assert_allclose(own.to_numpy(), values.to_numpy(), rtol=1e-9, atol=1e-9, err_msg=name)
        else:
            assert own.equals(values), name


def between(table, start, stop):
    """The rows from `start` up to `stop`, and which they are."""
    times = table["time"].fill_null(0).to_numpy()
    chosen = (times >= start) & (times < stop)
    return table.filter(chosen), chosen
