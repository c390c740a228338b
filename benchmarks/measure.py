"""Time a piece of work and find its peak memory, in a process of its own."""

import gc
import math
import multiprocessing
import re
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_first_run_ended: list[float] = []


@dataclass(frozen=True)
class Measurement:
    """The times of some runs, and the peak memory of their process. The GPU's is what PyTorch reserved.

    `process_seconds` is from the start of that process to its exit, less all that followed the first run.
    """

    first_seconds: float
    warm_seconds: list[float]
    peak_host_bytes: int
    peak_gpu_bytes: int | None = None
    process_seconds: float | None = None

    @property
    def seconds(self) -> float:
        return statistics.median(self.warm_seconds or [self.first_seconds])


@dataclass(frozen=True)
class Runs:
    """`count` warm runs, or only one if that takes longer than `hopeless_seconds`."""

    count: int
    hopeless_seconds: float = math.inf


def measure(
    work: Callable[[], object], runs: Runs, *, device: str = "cpu", reset: Callable[[], object] = lambda: None
) -> Measurement:
    """Time `work` once cold and then warm, with an untimed `reset` before each."""
    seconds = []
    for _ in range(1 + runs.count):
        reset()
        gc.collect()
        start = time.perf_counter()
        work()
        if device != "cpu":
            _cuda().synchronize(device)
        seconds.append(time.perf_counter() - start)
        if not _first_run_ended:
            _first_run_ended.append(time.perf_counter())
        if len(seconds) == 2 and min(seconds) > runs.hopeless_seconds:
            break
    on_gpu = None if device == "cpu" else _cuda().max_memory_reserved(device)
    return Measurement(seconds[0], seconds[1:], peak_host_bytes(), on_gpu)


def in_fresh_process(function: Callable[..., T], *arguments: object) -> T:
    """Keep one engine's thread pools, caches and memory from touching another's figures."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def measure_process(
    function: Callable[..., tuple[Measurement, T]], *arguments: object
) -> tuple[Measurement, T]:
    """Call a function that measures, in a fresh process, and add the whole process's time for one run."""
    start = time.perf_counter()
    timed, more, after_first_run = in_fresh_process(_with_later_seconds, function, *arguments)
    return replace(timed, process_seconds=time.perf_counter() - start - after_first_run), more


def _with_later_seconds(function: Callable[..., tuple], *arguments: object) -> tuple:
    return *function(*arguments), time.perf_counter() - _first_run_ended[0]


def _cuda():
    # Imported late, so that PyTorch does not count toward the memory of peers that never use it.
    import torch

    return torch.cuda


def peak_host_bytes() -> int:
    # On Linux, ru_maxrss starts from the parent's peak, while VmHWM is this program's alone.
    status = Path("/proc/self/status")
    if status.exists() and (found := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
