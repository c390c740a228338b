"""A machine with four GPUs, played by the CPU. It notes each use of one, and who made it.

A tensor "on a GPU" is a CPU tensor that gives that GPU as its device, as does all that is computed from it.
"""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from headrace.kernels import cuda
from headrace.kernels.cpu import gather
from headrace.kernels.cuda import nvcomp
from headrace.runtime import threads
from tests.loader.watching import gpus_named, tensors_in


class FakeGpus:
    def __init__(self, monkeypatch):
        self.uses = []
        """(thread, what, the GPU that was named, the thread's current GPU)"""
        self._thread = threading.local()
        replacements = {
            "is_available": lambda: True,
            "device_count": lambda: 4,
            "current_device": self.current,
            "set_device": lambda device: setattr(self._thread, "torch", device.index),
            "device": self._scope,
            "current_stream": self._stream,
            "set_stream": lambda stream: self._note("set_stream", stream.device),
            "Event": lambda: SimpleNamespace(record=lambda stream: self._note("event", stream.device)),
            "mem_get_info": self._answer((10**10, 10**10)),
            "memory_reserved": self._answer(0),
            "memory_allocated": self._answer(0),
            "memory_stats_as_nested_dict": self._answer({}),
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0, raising=False)
        monkeypatch.setattr(threads, "new_stream", self._stream)
        monkeypatch.setattr(threads, "_streams", threads._streams.__wrapped__)
        monkeypatch.setattr(nvcomp, "library", lambda: None)
        monkeypatch.setattr(cuda, "launch", self._launch)

    def current(self):
        """A new thread starts on GPU 0."""
        return getattr(self._thread, "torch", 0)

    def run(self, function, args, kwargs):
        """For `intercepting_torch`."""
        inherited = [each.fake_gpu for each in tensors_in(args, kwargs) if hasattr(each, "fake_gpu")]
        if getattr(function, "__self__", None) is torch.Tensor.device and inherited:
            return inherited[0]
        if function is torch.Tensor.pin_memory or kwargs.pop("pin_memory", False):
            self._note("pin", f"cuda:{self.current()}")
            return args[0].clone() if function is torch.Tensor.pin_memory else function(*args, **kwargs)
        if function is torch.Tensor.cpu:
            return args[0].clone()
        if named := gpus_named(args, kwargs):
            self._note("allocate", named[0])
            inherited = [torch.device(named[0])]
            if function is torch.Tensor.to:
                function, args, kwargs = torch.clone, args[:1], {}
            else:
                kwargs["device"] = "cpu"
        result = function(*args, **kwargs)
        for tensor in tensors_in(result) if inherited else []:
            tensor.fake_gpu = inherited[0]
        return result

    def _note(self, what, device):
        self.uses.append((threading.current_thread().name, what, str(device), self.current()))

    def _answer(self, answer):
        return lambda device=None: self._note("query", device) or answer

    def _stream(self, device=None):
        self._note("stream", device)
        return SimpleNamespace(
            device=device, cuda_stream=0, synchronize=lambda: None, wait_event=lambda _: None
        )

    @contextmanager
    def _scope(self, device):
        before, self._thread.torch = self.current(), device.index
        yield
        self._thread.torch = before

    def _launch(self, kernel, _, positions, count, *arguments):
        # The other kernels are picked by `is_cuda`, and so run on the CPU.
        assert kernel == "gather.shuffled_positions"
        gather.shuffled_positions(positions.numpy(), *arguments)
