"""The speed of a fit's steps."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

import headrace as hr
from headrace.runtime.progress import showing_progress

WARM_UP_STEPS = 20


def rows_per_second(trainer: hr.Trainer, train: hr.Dataset) -> float:
    """Fit, and time all but the first steps, which compile kernels and capture the CUDA graph."""
    marks = []

    def mark(rows: int) -> None:
        if trainer.device.type == "cuda":
            torch.cuda.synchronize()
        marks.append((time.perf_counter(), rows))

    @contextmanager
    def timing(description: str, rows: int) -> Iterator:
        steps = []

        def advance(more: int) -> None:
            steps.append(more)
            if description.startswith("Epoch") and len(steps) == WARM_UP_STEPS:
                mark(sum(steps))

        yield advance
        if description.startswith("Epoch"):
            mark(rows)

    with showing_progress(timing):
        trainer.fit(train)
    (began, first), (ended, last) = marks[:2]
    return (last - first) / (ended - began)
