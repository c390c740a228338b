"""Arrow casts, with those that Arrow lacks or gets wrong for decimals, UUIDs and Spark's vectors."""

import uuid
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.schema import is_list_type
from headrace.table.dtypes import is_decimal, is_spark_vector, is_text, is_uuid

CAST_ERRORS = (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError)
MAX_EXACT_FLOAT = 2**53

_MAX_EXACT_POWER_OF_TEN = 22
_MAX_DENSE_VALUES = 1 << 27
_SPARSE = 0


def cast_array(array: Any, dtype: pa.DataType) -> Any:
    """An array, chunked or not, in another type. A value that does not fit raises one of `CAST_ERRORS`.

    >>> cast_array(pa.array([uuid.UUID(int=255).bytes], pa.uuid()), pa.string()).to_pylist()
    ['00000000-0000-0000-0000-0000000000ff']
    """
    own = array.type
    if own == dtype or not (_is_special(own) or _is_special(dtype)):
        return array.cast(dtype)
    if isinstance(array, pa.ChunkedArray):
        return pa.chunked_array([cast_array(chunk, dtype) for chunk in array.chunks], dtype)
    if isinstance(array, pa.DictionaryArray):
        return cast_array(array.dictionary_decode(), dtype)
    if is_spark_vector(own) and is_list_type(dtype):
        return _dense_lists(array).cast(dtype)
    if is_list_type(own) and is_list_type(dtype):
        offsets = np.append(0, pc.list_value_length(array).fill_null(0).to_numpy().cumsum())
        values = cast_array(array.flatten(), dtype.value_type)
        return pa.LargeListArray.from_arrays(offsets, values, mask=array.is_null()).cast(dtype)
    if is_uuid(own) and is_text(dtype):
        return _map(array.storage, lambda raw: str(uuid.UUID(bytes=raw)), dtype)
    if is_text(own) and is_uuid(dtype):
        return _map(array, lambda text: uuid.UUID(text).bytes, dtype.storage_type).cast(dtype)
    if is_decimal(own) and pa.types.is_floating(dtype):
        return _nearest_floats(array).cast(dtype)
    if is_decimal(own) and pa.types.is_boolean(dtype):
        return array.cast(pa.int64()).cast(dtype)
    if pa.types.is_integer(own) and is_decimal(dtype):
        # Arrow wants room for the widest value of the integer type, whatever the values are.
        array = array.cast(pa.decimal128(20, 0))
    return array.cast(dtype)


def cast_or_null(array: pa.Array, dtype: pa.DataType) -> pa.Array:
    """A flat array in another type, with null for each value that the type does not hold exactly."""
    try:
        # A float stands for its shortest text, as 19.99 does. Arrow's own cast would round it.
        cast = cast_array(array.cast(pa.string()) if pa.types.is_floating(array.type) else array, dtype)
    except CAST_ERRORS:
        if (half := len(array) // 2) == 0:
            return pa.nulls(len(array), dtype)
        return pa.concat_arrays([cast_or_null(array[:half], dtype), cast_or_null(array[half:], dtype)])
    if pa.types.is_floating(dtype):
        return pc.if_else(pc.equal(cast_or_null(cast, array.type), array), cast, None)
    return cast


def _is_special(dtype: pa.DataType) -> bool:
    values = dtype.value_type if is_list_type(dtype) or pa.types.is_dictionary(dtype) else dtype
    return is_decimal(values) or is_uuid(values) or is_spark_vector(dtype)


def _map(array: pa.Array, function: Callable[[Any], Any], dtype: pa.DataType) -> pa.Array:
    """Calls `function` once for each distinct value."""
    coded, results = array.dictionary_encode(), []
    for value in coded.dictionary.to_pylist():
        try:
            results.append(function(value))
        except ValueError:
            raise pa.ArrowInvalid(f"{value!r} is not a UUID") from None
    return pa.array(results, dtype).take(coded.indices)


def _nearest_floats(decimals: pa.Array) -> pa.Array:
    """Arrow's cast is often one bit off, and then 19.99 in a decimal would differ from 19.99 in a CSV."""
    scale = decimals.type.scale
    if 10**decimals.type.precision > MAX_EXACT_FLOAT or not 0 <= scale <= _MAX_EXACT_POWER_OF_TEN:
        return decimals.cast(pa.string()).cast(pa.float64())
    digits = decimals.cast(pa.decimal128(38, scale)).view(pa.decimal128(38, 0)).cast(pa.int64())
    return pc.divide(digits.cast(pa.float64()), float(10**scale))


def _dense_lists(vectors: pa.StructArray) -> pa.Array:
    """Spark stores a dense vector as its values, and a sparse one as a size, indices and values."""
    kinds, sizes, indices, values = vectors.flatten()
    is_sparse = pc.equal(kinds, _SPARSE).fill_null(False).to_numpy(zero_copy_only=False)
    if not is_sparse.any():
        return values
    stored = pc.list_value_length(values).fill_null(0).to_numpy().astype(np.int64)
    lengths = np.where(is_sparse, sizes.fill_null(0).to_numpy(), stored)
    offsets = np.append(0, lengths.cumsum())
    if offsets[-1] > _MAX_DENSE_VALUES:
        raise pa.ArrowInvalid(f"its sparse Spark vectors of size {lengths.max():,} are too long to be lists")
    positions = np.arange(stored.sum()) - (stored.cumsum() - stored).repeat(stored)
    sparse = indices.filter(is_sparse)
    is_sound = np.array_equal(pc.list_value_length(sparse).fill_null(0), stored[is_sparse])
    if is_sound:
        positions[is_sparse.repeat(stored)] = sparse.flatten().fill_null(-1).to_numpy()
    if not is_sound or (lengths < 0).any() or ((positions < 0) | (positions >= lengths.repeat(stored))).any():
        raise pa.ArrowInvalid("the indices of a sparse Spark vector do not match its size and values")
    dense = np.zeros(offsets[-1])
    dense[offsets[:-1].repeat(stored) + positions] = values.flatten().to_numpy(zero_copy_only=False)
    return pa.LargeListArray.from_arrays(offsets, dense, mask=vectors.is_null())
