"""The decorator for compiled code, and the machine operations that Numba lacks.

The loads and stores obey NUMBA_BOUNDSCHECK=1, which the tests of the parsers turn on.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from headrace.kernels.cpu.disk_cache import KernelCache

Function = TypeVar("Function", bound=Callable[..., Any])
Array = NDArray[Any]
Bytes = NDArray[np.uint8]


def compiled(function: Function) -> Function:
    """Compile a function with Numba on its first call. It releases the GIL, and is cached on disk."""
    dispatcher = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    with suppress(RuntimeError, OSError):  # No folder can be written to, or there is no source to key on.
        dispatcher._cache = KernelCache(function)
        dispatcher.compile = dispatcher._cache.locked()(dispatcher.compile)
    if resolve := getattr(dispatcher, "get_call_template", None):
        # Numba would compile a helper afresh for each constant that it is called with.
        dispatcher.get_call_template = lambda args, named: resolve([*map(types.unliteral, args)], named)
    return cast(Function, dispatcher)


def record(*fields: str) -> np.dtype[Any]:
    """A row of a table that Python, Numba and CUDA all read: every field is an int64."""
    return np.dtype([(field, np.int64) for field in fields])


def byte_pointer(context: Any, builder: Any, array_type: Any, array: Any, at: Any, size: Any) -> Any:
    fields = context.make_array(array_type)(context, builder, array)
    if context.enable_boundscheck:
        limit = builder.add(builder.mul(fields.nitems, fields.itemsize), at.type(1))
        cgutils.do_boundscheck(context, builder, at, limit)
        cgutils.do_boundscheck(context, builder, size, limit)
        cgutils.do_boundscheck(context, builder, builder.add(at, size), limit)
    return builder.gep(builder.bitcast(fields.data, cgutils.voidptr_t), [at])


def _loader(bits: int) -> Callable[[Array, int], int]:
    def load(_typing: Any, array: Any, at: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            pointer = byte_pointer(context, builder, array, args[0], args[1], args[1].type(bits // 8))
            value = builder.load(builder.bitcast(pointer, ir.IntType(bits).as_pointer()), align=1)
            return value if bits == 64 else builder.zext(value, ir.IntType(64))

        return types.int64(array, types.int64), generate

    return cast(Callable[[Array, int], int], intrinsic(load))


def _storer(bits: int) -> Callable[[Array, int, int], None]:
    def store(_typing: Any, array: Any, at: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, args: Any) -> None:
            pointer = byte_pointer(context, builder, array, args[0], args[1], args[1].type(bits // 8))
            narrowed = args[2] if bits == 64 else builder.trunc(args[2], ir.IntType(bits))
            builder.store(narrowed, builder.bitcast(pointer, ir.IntType(bits).as_pointer()), align=1)

        return types.void(array, types.int64, types.int64), generate

    return cast(Callable[[Array, int, int], None], intrinsic(store))


def _copy_bytes(_typing: Any, target: Any, target_at: Any, source: Any, source_at: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        to = byte_pointer(context, builder, target, args[0], args[1], args[4])
        origin = byte_pointer(context, builder, source, args[2], args[3], args[4])
        cgutils.raw_memmove(builder, to, origin, args[4], 1)

    return types.void(target, types.int64, source, types.int64, types.int64), generate


def _unpack_four(_typing: Any, target: Any, at: Any, word: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        _, place, packed, width = args
        wide, narrow = ir.VectorType(ir.IntType(64), 4), ir.VectorType(ir.IntType(32), 4)

        def in_all_lanes(value: Any) -> Any:
            first = builder.insert_element(wide(None), value, ir.IntType(32)(0))
            return builder.shuffle_vector(first, first, narrow(None))

        shifted = builder.lshr(in_all_lanes(packed), builder.mul(in_all_lanes(width), wide([0, 1, 2, 3])))
        mask = in_all_lanes(builder.sub(builder.shl(width.type(1), width), width.type(1)))
        pointer = byte_pointer(context, builder, target, args[0], place, place.type(16))
        values = builder.trunc(builder.and_(shifted, mask), narrow)
        builder.store(values, builder.bitcast(pointer, narrow.as_pointer()), align=1)

    return types.void(target, types.int64, types.int64, types.int64), generate


def _prefetch(_typing: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        data = context.make_array(array)(context, builder, args[0]).data
        pointer = builder.bitcast(builder.gep(data, [args[1]]), cgutils.voidptr_t)
        int32 = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [pointer, int32(0), int32(3), int32(1)])

    return types.void(array, types.int64), generate


def _pointer(_typing: Any, address: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), generate


# Little-endian, at any byte offset of any array. Narrow loads are unsigned; all results are int64.
load8, load16, load32, load64 = _loader(8), _loader(16), _loader(32), _loader(64)
store8, store16, store32, store64 = _storer(8), _storer(16), _storer(32), _storer(64)
copy_bytes = cast(Callable[[Array, int, Array, int, int], None], intrinsic(_copy_bytes))
# Stores the lowest four fields of `bits` bits (at most 16) in a word as uint32, in one vector operation.
unpack_four = cast(Callable[[Array, int, int, int], None], intrinsic(_unpack_four))
prefetch = cast(Callable[[Array, int], None], intrinsic(_prefetch))
_pointer_at = intrinsic(_pointer)


@compiled
def bytes_at(address: int, size: int) -> Bytes:
    """Memory that the caller keeps alive, for kernels that take many tensors as a table of addresses."""
    view: Bytes = numba.carray(_pointer_at(address), size, np.uint8)
    return view


@compiled
def shift_right(value: int, bits: int) -> int:
    """A shift that brings in zeros. Numba would turn a mix of int64 and uint64 into a float."""
    return int(np.int64(np.uint64(value) >> np.uint64(bits)))


@compiled
def mix(value: int) -> int:
    """Spread a value over all 64 bits, one to one (the finaliser of SplitMix64)."""
    bits = np.uint64(value)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return int(np.int64(bits ^ (bits >> np.uint64(31))))


@compiled
def bit_length(value: int) -> int:
    bits = 0
    while value >> bits:
        bits += 1
    return bits


@compiled
def varint(buffer: Bytes, at: int, end: int, max_bytes: int) -> tuple[int, int]:
    """The value and the position after it, which is past `end` if the value is cut short or too long."""
    value = 0
    for shift in range(0, 7 * max_bytes, 7):
        if at >= end:
            break
        byte = load8(buffer, at)
        value |= (byte & 0x7F) << shift
        at += 1
        if byte < 0x80:
            return value, at
    return 0, end + 1
