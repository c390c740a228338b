"""The softmax of long rows of logits. In bfloat16 on a GPU it passes over memory once, and in place."""

import torch
from torch import Tensor

from headrace.kernels import cuda

_VALUES_PER_LOAD = 8
# Longer rows get more threads, so that the rows in progress still fit the cache.
_THREADS_BY_LENGTH = ((16_384, 256), (32_768, 512))
_MAX_THREADS = 1024


def softmax_rows(logits: Tensor) -> Tensor:
    """It may overwrite the logits, and has no gradient."""
    rows, length = logits.shape
    is_fused = logits.is_cuda and logits.dtype == torch.bfloat16 and length % _VALUES_PER_LOAD == 0
    if not is_fused or torch.compiler.is_compiling():
        return logits.softmax(1)
    block = next((threads for longest, threads in _THREADS_BY_LENGTH if length <= longest), _MAX_THREADS)
    cuda.launch("softmax.in_place", rows * block, logits, length // _VALUES_PER_LOAD, block=block)
    return logits
