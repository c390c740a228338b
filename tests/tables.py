"""Seeded Arrow data for property tests, and an exact comparison."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

INTEGERS = [pa.type_for_alias(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
TIMES = [pa.timestamp("ms"), pa.timestamp("us", "UTC"), pa.timestamp("ns"), pa.date32()]
FLAT_TYPES = [pa.bool_(), *INTEGERS, pa.float32(), pa.float64(), *TIMES, pa.string(), pa.binary()]
KERNEL_TYPES = FLAT_TYPES + [pa.list_(dtype) for dtype in FLAT_TYPES]


def random_array(dtype, rows, random, *, nulls=0.2, distinct=20):
    missing = random.random(rows) < nulls
    if pa.types.is_list(dtype):
        lengths = np.where(missing, 0, random.integers(0, 6, rows) ** 2 // 4)
        elements = random_array(dtype.value_type, int(lengths.sum()), random, nulls=nulls, distinct=distinct)
        offsets = pa.array(np.concatenate([[0], lengths.cumsum()]), pa.int32())
        return pa.ListArray.from_arrays(offsets, elements, mask=pa.array(missing))
    # Runs of one value make writers use RLE as well as bit packing.
    picks = np.repeat(random.integers(0, distinct, rows), random.choice([1, 1, 1, 1, 20], rows))[:rows]
    return _pool(dtype, distinct, random).take(pa.array(picks, mask=missing))


def _pool(dtype, size, random):
    if pa.types.is_boolean(dtype):
        return pa.array(random.random(size) < 0.5)
    if pa.types.is_integer(dtype):
        limits = np.iinfo(dtype.to_pandas_dtype())
        values = random.integers(limits.min, limits.max, size, limits.dtype, endpoint=True)
        values[:2] = [limits.max, limits.min][:size]
        return pa.array(values)
    if pa.types.is_floating(dtype):
        return pa.array(random.normal(size=size).astype(dtype.to_pandas_dtype()))
    if pa.types.is_temporal(dtype):
        return pa.array(random.integers(-9999, 9999, size, f"int{dtype.bit_width}")).view(dtype)
    lengths = random.choice([0, 1, 7, 8, 8, 8, 8, 9, 40], size)
    return pa.array([f"{random.integers(1 << 62):x}é{'x' * 40}"[:length] for length in lengths]).cast(dtype)


def random_table(dtypes, rows, seed=0, **options):
    random = np.random.default_rng(seed)
    return pa.table({str(dtype): random_array(dtype, rows, random, **options) for dtype in dtypes})


def assert_same(found, expected):
    """Equal names, types and values, where NaN equals NaN."""
    assert found.column_names == expected.column_names
    assert found.num_rows == expected.num_rows
    for name in expected.column_names:
        left, right = found[name], expected[name]
        assert left.type == right.type, name
        if pa.types.is_floating(right.type) and not left.equals(right):
            left, right = (column.cast(pa.float64()) for column in (left, right))
            left, right = (pc.if_else(pc.is_nan(column), 1.25e300, column) for column in (left, right))
        assert left.equals(right), name


def write_files(folder, sizes, **options):
    """Files of the given lengths whose column `id` counts from 0 through all of them."""
    folder.mkdir(exist_ok=True, parents=True)
    start = 0
    for number, size in enumerate(sizes):
        pq.write_table(
            pa.table({"id": np.arange(start, start + size)}), folder / f"{number}.parquet", **options
        )
        start += size
    return folder


SPARK_VECTOR = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)


def dense(*values):
    return {"type": 1, "values": list(values)}


def sparse(size, values):
    return {"type": 0, "size": size, "indices": list(values), "values": list(values.values())}
