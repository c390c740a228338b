"""This process's memory while a job runs, by the share of the rows that it has reached."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import psutil
import torch

from headrace.runtime.progress import Advance, showing_progress

MAX_GROWTH = 0.02
_SECONDS_BETWEEN_SAMPLES = 0.02


class Sample(NamedTuple):
    """`host` is resident memory. On the GPU, PyTorch has `reserved` bytes, of which tensors `use` some."""

    share_done: float
    host: int
    reserved: int
    used: int


@contextmanager
def watching(device: torch.device) -> Iterator[list[Sample]]:
    samples, process, ended = list[Sample](), psutil.Process(), threading.Event()
    share_done = 0.0

    def sample() -> None:
        reserved = used = 0
        if device.type == "cuda":
            statistics = torch.cuda.memory_stats_as_nested_dict(device)
            reserved, used = (
                statistics[key]["all"]["current"] for key in ("reserved_bytes", "allocated_bytes")
            )
        samples.append(Sample(share_done, process.memory_info().rss, reserved, used))

    def sample_until_ended() -> None:
        while not ended.wait(_SECONDS_BETWEEN_SAMPLES):
            sample()

    @contextmanager
    def follow(description: str, total_rows: int) -> Iterator[Advance]:
        def advance(rows: int) -> None:
            nonlocal share_done
            share_done += rows / total_rows if description == "Scoring" else 0
            sample()

        yield advance

    sampler = threading.Thread(target=sample_until_ended)
    sampler.start()
    try:
        with showing_progress(follow):
            yield samples
    finally:
        ended.set()
        sampler.join()


def by_tenth(samples: list[Sample]) -> list[Sample]:
    """For each tenth of the rows, the peaks of `host` and `reserved`, and the median of `used`."""
    share_done, host, reserved, used = np.array(samples).T
    tenths = (share_done * 10).astype(int).clip(max=9)
    return [
        Sample((tenth + 1) / 10, host[within].max(), reserved[within].max(), np.median(used[within]))
        for tenth in range(10)
        if (within := tenths == tenth).any()
    ]


def growth(tenths: list[Sample]) -> dict[str, float]:
    """The most by which the first tenth is passed, as a share of what the process held then.

    Tensors count apart, since a leak could hide for a while in memory that is reserved. They are judged
    from the second tenth on, because the pipeline fills in the first.
    """
    first, *later = tenths
    found = {"host": max(each.host for each in later) / first.host - 1}
    if first.reserved:
        found["GPU"] = max(each.reserved for each in later) / first.reserved - 1
        third = max(1, len(later) // 3)
        early, late = (np.mean([each.used for each in part]) for part in (later[:third], later[-third:]))
        found["GPU tensors"] = (late - early) / first.reserved
    return {name: float(share) for name, share in found.items()}
