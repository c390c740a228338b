"""Batches are safe on the consumer's stream. Each race is also run without its guard, and must then be lost.

A race is first rehearsed without the delay, because loading a kernel or growing a memory pool can wait
for the whole GPU. It is run on several streams, because two streams may share a hardware queue.
"""

import numpy as np
import pyarrow as pa
import pytest
import torch

import headrace as hr

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda:0")
BATCH_ROWS, WINDOW_ROWS, ROWS = 8192, 16_384, 32_768
DELAY_CYCLES = 500_000_000
FILLER_BYTES = 16_384


def tensors_of(batch):
    return {"id": batch["id"], "values": batch["items"].values, "offsets": batch["items"].offsets}


def make_loader():
    items = pa.ListArray.from_arrays(np.arange(ROWS + 1) * 2, np.arange(2 * ROWS))
    dataset = hr.Dataset(pa.table({"id": np.arange(ROWS), "items": items}), device=GPU)
    return hr.Loader(dataset, BATCH_ROWS, shuffle_window=WINDOW_ROWS)


def wrong_tensors(found, step):
    first, last = step * BATCH_ROWS, (step + 1) * BATCH_ROWS
    right = {
        "id": range(first, last),
        "values": range(2 * first, 2 * last),
        "offsets": range(0, 2 * BATCH_ROWS + 1, 2),
    }
    torch.cuda.synchronize()
    return {name for name, tensor in found.items() if tensor.tolist() != list(right[name])}


def after_first_window(patch, then):
    """Have the thread that makes the first window call `then(window)` before it hands it over."""
    make = hr.Loader._make_window

    def make_window(loader, order, pieces):
        window = make(loader, order, pieces)
        if pieces[0].window.start == 0:
            then(window)
        return window

    patch.setattr(hr.Loader, "_make_window", make_window)


def slow_producer(delay):
    """The first window gets its values long after its thread has handed it over."""

    def write_late(window):
        tensors = list(tensors_of(window).values())
        right = [tensor.clone() for tensor in tensors]
        for tensor in tensors:
            tensor.fill_(-1)
        torch.cuda.current_stream().synchronize()
        torch.cuda._sleep(delay)
        for tensor, values in zip(tensors, right, strict=True):
            torch.add(values, 0, out=tensor)

    with pytest.MonkeyPatch.context() as patch, make_loader() as loader:
        after_first_window(patch, write_late)
        batches = iter(loader)
        found = {name: tensor + 0 for name, tensor in tensors_of(next(batches)).items()}
    return wrong_tensors(found, step=0)


def slow_consumer(delay):
    """The second batch is read long after its window was dropped, and its maker's free memory overwritten."""
    makers = []
    with pytest.MonkeyPatch.context() as patch, make_loader() as loader:
        after_first_window(patch, lambda _: makers.append(torch.cuda.current_stream()))
        batches = iter(loader)
        next(batches)
        makers[0].synchronize()
        torch.cuda._sleep(delay)
        found = {name: tensor + 0 for name, tensor in tensors_of(next(batches)).items()}
    overwrite_free_memory(makers[0])
    return wrong_tensors(found, step=1)


def overwrite_free_memory(stream):
    """Take all that the allocator will hand out on `stream` without asking the driver for more."""
    count = sum(
        block["size"] // FILLER_BYTES
        for segment in torch.cuda.memory_snapshot()
        if (segment["stream"], segment["segment_type"]) == (stream.cuda_stream, "small")
        for block in segment["blocks"]
        if block["state"] == "inactive"
    )
    with torch.cuda.stream(stream):
        fillers = [torch.empty(FILLER_BYTES // 8, dtype=torch.int64, device=GPU) for _ in range(count)]
        for filler in fillers:
            filler.fill_(-1)


def wrong_after(race):
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    wrong = set()
    # Streams of high priority come from another pool than the loader's, so none is one of them.
    for stream in [torch.cuda.default_stream(GPU), *(torch.cuda.Stream(GPU, priority=-1) for _ in range(3))]:
        with torch.cuda.stream(stream):
            for delay in (1, 1, DELAY_CYCLES):
                wrong |= race(delay)
    return wrong


@pytest.mark.parametrize("race", [slow_producer, slow_consumer])
def test_a_delayed_stream_corrupts_nothing(race):
    assert wrong_after(race) == set()


def test_a_slow_producer_corrupts_batches_without_the_event_wait(monkeypatch):
    monkeypatch.setattr(torch.cuda.Stream, "wait_event", lambda stream, event: None)
    assert wrong_after(slow_producer) == {"id", "values", "offsets"}


def test_a_slow_consumer_reads_other_data_without_record_stream(monkeypatch):
    monkeypatch.setattr(hr.Batch, "record_stream", lambda batch, stream: None)
    assert wrong_after(slow_consumer) == {"id", "values", "offsets"}
