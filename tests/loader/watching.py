"""Seeing the PyTorch calls of every thread. A mode belongs to one thread, so each task enters its own."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode

from headrace.runtime import threads


@contextmanager
def intercepting_torch(intercept):
    """Run each call, here and in thread pools, as `intercept(function, args, kwargs)`."""

    class Mode(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            # Making a torch.device touches no device.
            return (
                function(*args, **kwargs or {})
                if function is torch.device
                else intercept(function, args, kwargs or {})
            )

    def in_mode(work, *arguments):
        with Mode():
            return work(*arguments)

    class Pool(ThreadPoolExecutor):
        def submit(self, work, *arguments):
            return super().submit(in_mode, work, *arguments)

    with pytest.MonkeyPatch.context() as patch, Mode():
        patch.setattr(threads, "ThreadPoolExecutor", Pool)
        yield


def leaves(value):
    if isinstance(value, dict):
        value = list(value.values())
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, list | tuple) else [value]


def tensors_in(*values):
    return [leaf for leaf in leaves(values) if isinstance(leaf, torch.Tensor)]


def gpus_named(args, kwargs):
    """The GPUs that a call names, as it names them."""
    names = [str(leaf) for leaf in leaves([args, kwargs]) if isinstance(leaf, str | torch.device)]
    return [name for name in names if name.startswith("cuda")]
