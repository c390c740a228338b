"""PyTorch's commonest operations as NumPy calls on the same memory, which take a third of the time.

Each function here takes an operation's result and arguments, with arrays in place of the tensors. It gives
the calls that compute the result again, or None for arguments that it does not cover.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from headrace.kernels.cpu.top_k import all_scores

Array = NDArray[Any]
Calls = Sequence[Callable[[], object]]

_TYPES = (torch.float32, torch.int32, torch.int64, torch.bool)


def numpy_calls(name: str, arguments: Sequence[Any], options: Mapping[str, Any], result: Any) -> Calls | None:
    """For the ATen operation `name`, such as "add.Tensor"."""
    tensors = [each for each in tree_leaves((arguments, result)) if isinstance(each, Tensor)]
    if name not in _CALLS or any(each.dtype not in _TYPES or not each.numel() for each in tensors):
        return None
    if options and name not in ("_to_copy.default", "clone.default"):
        return None
    return _CALLS[name](*tree_map_only(Tensor, lambda each: each.detach().numpy(), (result, *arguments)))


def _elementwise(function: Any) -> Callable[..., Calls | None]:
    def calls(out: Array, *given: Any) -> Calls | None:
        # The two libraries promote mixed types differently.
        is_plain = all(getattr(each, "dtype", out.dtype) == out.dtype for each in given)
        return [partial(function, *given, out=out)] if is_plain and out.dtype != np.bool_ else None

    return calls


def _copy(out: Array, source: Array) -> Calls:
    return [partial(out.__setitem__, ..., source)]


def _clamp(
    out: Array, source: Array, lowest: float | None = None, highest: float | None = None
) -> Calls | None:
    if lowest is None or highest is None or out.dtype != source.dtype:
        return None
    return [partial(np.maximum, source, lowest, out=out), partial(np.minimum, out, highest, out=out)]


def _nan_to_num(out: Array, source: Array, *replacements: float | None) -> Calls | None:
    if replacements or out.dtype != np.float32:
        return None
    largest, is_nan = np.finfo(np.float32).max, np.empty(out.shape, np.bool_)
    return [
        partial(np.maximum, source, -largest, out=out),
        partial(np.minimum, out, largest, out=out),
        partial(np.isnan, out, out=is_nan),
        partial(np.copyto, out, np.float32(0), where=is_nan),
    ]


def _sigmoid(out: Array, source: Array) -> Calls | None:
    steps: list[Any] = [(np.negative, source), (np.exp, out), (np.add, out, 1), (np.divide, 1, out)]
    return [partial(*step, out=out) for step in steps] if source.dtype == np.float32 else None


def _pad(out: Array, source: Array, widths: Sequence[int], value: float = 0) -> Calls | None:
    if any(widths[::2]) or min(widths) < 0:
        return None
    return [partial(out.fill, value), *_copy(out[tuple(map(slice, source.shape))], source)]


def _product(out: Array, left: Array, right: Array) -> Calls | None:
    """Headrace's own loop, since NumPy's BLAS would start threads of its own."""
    if out.dtype != np.float32 or not all(each.flags.c_contiguous for each in (out, left, right.T)):
        return None
    return [partial(all_scores, out, left, right.T)]


def _linear(out: Array, bias: Array, left: Array, right: Array) -> Calls | None:
    return (calls := _product(out, left, right)) and [*calls, partial(np.add, out, bias, out=out)]


def _batched_product(out: Array, left: Array, right: Array) -> Calls | None:
    return _product(out[0], left[0], right[0]) if len(out) == 1 else None


def _embedding(out: Array, table: Array, ids: Array, *training: object) -> Calls | None:
    return [partial(table.take, ids, 0, out)] if table.flags.c_contiguous else None


def _gather(out: Array, source: Array, dimension: int, places: Array) -> Calls | None:
    is_one_row = source.ndim == 2 and dimension == 1 and len(places) == 1
    return [partial(source[0].take, places[0], 0, out[0])] if is_one_row else None


def _sum(out: Array, source: Array, dimensions: Sequence[int] | None, keeps: bool = False) -> Calls | None:
    if not dimensions or out.dtype != source.dtype:
        return None
    return [partial(np.add.reduce, source, tuple(dimensions), out=out, keepdims=keeps)]


def _cat(out: Array, parts: Sequence[Array], dimension: int = 0) -> Calls:
    ends = np.cumsum([part.shape[dimension] for part in parts[:-1]], dtype=np.int64)
    pairs = zip(np.split(out, ends, dimension), parts, strict=True)
    return [call for target, part in pairs for call in _copy(target, part)]


_CALLS: dict[str, Callable[..., Calls | None]] = {
    "_to_copy.default": _copy,
    "add.Tensor": _elementwise(np.add),
    "addmm.default": _linear,
    "asinh.default": _elementwise(np.arcsinh),
    "bmm.default": _batched_product,
    "cat.default": _cat,
    "clamp.default": _clamp,
    "clone.default": _copy,
    "constant_pad_nd.default": _pad,
    "div.Tensor": _elementwise(np.divide),
    "embedding.default": _embedding,
    "gather.default": _gather,
    "isnan.default": lambda out, source: [partial(np.isnan, source, out=out)],
    "mm.default": _product,
    "mul.Tensor": _elementwise(np.multiply),
    "nan_to_num.default": _nan_to_num,
    "relu.default": lambda out, source: [partial(np.maximum, source, 0, out=out)],
    "sigmoid.default": _sigmoid,
    "sub.Tensor": _elementwise(np.subtract),
    "sum.dim_IntList": _sum,
}
