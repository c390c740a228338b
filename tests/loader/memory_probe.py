"""Measures loaders' peak memory. Run as a script it measures the host's, which needs a fresh process."""

import json
import sys
import threading
from pathlib import Path

import psutil
import torch

import headrace as hr


class HostPeak:
    def __init__(self):
        self._process, self._done = psutil.Process(), threading.Event()
        self._idle = self._peak = self._process.memory_info().rss
        threading.Thread(target=self._watch, daemon=True).start()

    def take(self):
        """The most bytes over the idle level since the last call."""
        peak, self._peak = self._peak, self._idle
        return peak - self._idle

    def _watch(self):
        while not self._done.wait(0.001):
            resident = self._process.memory_info().rss
            self._peak = max(self._peak, resident)


class GpuPeak:
    def __init__(self):
        self._idle = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()

    def take(self):
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak - self._idle


def measure(warm_up, path, epochs, options, device):
    """The rows and the peak of each epoch. Loading `warm_up` first keeps compiled code out of the figures."""
    list(hr.Loader(hr.Dataset(warm_up, device=device), 100, shuffle=True, shuffle_window=300))
    peak = HostPeak() if device == "cpu" else GpuPeak()
    with hr.Loader(hr.Dataset(path, device=device), shuffle=True, **options) as loader:
        return [(sum(batch.num_rows for batch in loader), peak.take()) for _ in range(epochs)]


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(measure(*json.loads(sys.argv[1]), "cpu")))
