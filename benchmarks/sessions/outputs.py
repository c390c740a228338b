"""Find where two engines' sessions differ."""

import pyarrow as pa
import pyarrow.compute as pc

TYPES = {
    "session": pa.int64(),
    "item_count": pa.int32(),
    "item_list": pa.large_list(pa.int32()),
    "category_list": pa.large_list(pa.int32()),
    "time_list": pa.large_list(pa.int64()),
}


def differences(actual: pa.Table, expected: pa.Table) -> list[str]:
    for table in (actual, expected):
        types = {field.name: _as_large(field.type) for field in table.schema}
        if wrong := sorted(name for name in types | TYPES if types.get(name) != TYPES.get(name)):
            return [f"missing, extra or mistyped columns {', '.join(wrong)}"]
    if len(actual) != len(expected):
        return [f"{len(actual):,} sessions against {len(expected):,}"]
    orders = [pc.sort_indices(table["session"]) for table in (actual, expected)]

    def is_equal(name: str) -> bool:
        ours, theirs = (
            table[name].cast(TYPES[name]).take(order)
            for table, order in zip((actual, expected), orders, strict=True)
        )
        return ours.equals(theirs)

    return [f"the values of {name}" for name in TYPES if not is_equal(name)]


def _as_large(dtype: pa.DataType) -> pa.DataType:
    return pa.large_list(dtype.value_type) if hasattr(dtype, "value_type") else dtype
