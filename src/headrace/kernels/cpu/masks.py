"""SIMD tests of 64 bytes at once, whose result has bit i set if byte i passes."""

from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from headrace.kernels.cpu.primitives import Bytes, byte_pointer

MASK_BYTES = 64


def _comparison(operator: str) -> Callable[[Bytes, int, int], int]:
    def compare(_typing: Any, array: Any, at: Any, byte: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            vector = ir.VectorType(ir.IntType(8), MASK_BYTES)
            pointer = byte_pointer(context, builder, array, args[0], args[1], args[1].type(MASK_BYTES))
            loaded = builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1)
            first = builder.insert_element(
                vector(None), builder.trunc(args[2], vector.element), args[1].type(0)
            )
            repeated = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), MASK_BYTES)(None))
            return builder.bitcast(builder.icmp_signed(operator, loaded, repeated), ir.IntType(64))

        return types.int64(array, types.int64, types.int64), generate

    return cast(Callable[[Bytes, int, int], int], intrinsic(compare))


def _lowest_bit(_typing: Any, mask: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.int64), generate


def _count_bits(_typing: Any, mask: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.int64), generate


# Bytes are compared as signed, so those above 127 are below 0. The lowest bit of an empty mask is 64.
bytes_equal, bytes_below = _comparison("=="), _comparison("<")
lowest_bit = cast(Callable[[int], int], intrinsic(_lowest_bit))
count_bits = cast(Callable[[int], int], intrinsic(_count_bits))
