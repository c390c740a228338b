"""However a pass ends, it leaves no thread and no buffer. The garbage collector is off throughout."""

import gc
import itertools
import signal
import threading
from concurrent.futures import Future

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace as hr
from headrace.io.parquet import ParquetSource
from tests.loader.numbered import damage_first_page, flat, ids_of, numbered, steps_of, write_numbered

pytestmark = pytest.mark.usefixtures("no_collector")


def held():
    """Our threads, and the bytes under all tensors."""
    tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("headrace")]
    return len(threads), sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.fixture(scope="module")
def dataset(tmp_path_factory, device):
    return numbered(tmp_path_factory.mktemp("rows"), [300, 300], device, 25)


def shuffled(dataset, **options):
    return hr.Loader(dataset, 30, shuffle=True, shuffle_window=100, **options)


def by_break(loader, steps):
    for step, _ in enumerate(loader, 1):
        if step == steps:
            break


def by_exception(loader, steps):
    def train():
        for step, _ in enumerate(loader, 1):
            if step == steps:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train()


def by_closing(loader, steps):
    with loader:
        batches = iter(loader)
        steps_of(batches, steps)
    return batches


def by_loading_a_state(loader, steps):
    batches = iter(loader)
    steps_of(batches, steps)
    loader.load_state_dict(loader.state_dict())
    return batches


@pytest.mark.parametrize("stop", [by_break, by_exception, by_closing, by_loading_a_state])
@settings(max_examples=4)
@given(steps=st.integers(1, 20))
def test_stopping_at_any_step_leaves_nothing(dataset, stop, steps):
    before, loader = held(), shuffled(dataset)
    still_referenced = stop(loader, steps)
    assert held() == before
    assert list(still_referenced or []) == []


@pytest.mark.parametrize("cache", [False, True])
def test_dropping_the_loader_leaves_nothing(dataset, cache):
    before, batches = held(), iter(shuffled(dataset, cache=cache))
    next(batches)
    assert all(during > idle for during, idle in zip(held(), before, strict=True))
    del batches
    assert held() == before


def test_a_loop_that_counts_its_steps_leaves_no_thread(dataset):
    threads, loader = held()[0], shuffled(dataset)
    batches = iter(loader)
    steps_of(batches, len(loader))
    assert held()[0] == threads


def test_L11_25_loaders_opened_part_read_and_closed(dataset):
    before, threads, kept = held(), threading.active_count(), []
    for number in range(25):
        loader = shuffled(dataset, cache=number % 2 == 1)
        kept.append((loader, by_closing(loader, 3)))
    assert (held(), threading.active_count()) == (before, threads)
    assert sorted(flat(steps_of(kept[1][0]))) == list(range(600))


def test_ctrl_c_while_waiting_for_data_leaves_nothing(dataset, monkeypatch):
    def interrupting_read(source, spans, names, device):
        if spans[0].segment == 12:
            reached_the_wait.wait()
            # Python misses a signal that comes just before a thread blocks, so send it until it is seen.
            while not interrupted.is_set():
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                interrupted.wait(0.01)
        return read(source, spans, names, device)

    def interrupt_once(*_):
        if next(signals) == 0:
            interrupted.set()
            raise KeyboardInterrupt

    def announced_result(future):
        try:
            if rows_had[-1:] == [299]:  # The loop is now waiting for the rows that follow.
                reached_the_wait.set()
            return result(future)
        finally:
            del future  # As Future.result does, or the traceback would keep its window.

    def train():
        rows_had.extend(map(max, map(ids_of, hr.Loader(dataset, 50, shuffle_window=100))))

    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread gets signals")
    read, reached_the_wait, before = ParquetSource.read, threading.Event(), held()
    result, interrupted, signals, rows_had = Future.result, threading.Event(), itertools.count(), []
    monkeypatch.setattr(ParquetSource, "read", interrupting_read)
    monkeypatch.setattr(Future, "result", announced_result)
    handler = signal.signal(signal.SIGINT, interrupt_once)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            train()
    finally:
        signal.signal(signal.SIGINT, handler)
    assert held() == before
    assert "take" in [entry.name for entry in caught.traceback]


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"cache": True}], ids=str)
def test_L10_a_damaged_file_is_named_in_the_loop(tmp_path, device, options):
    damage_first_page(write_numbered(tmp_path, [100] * 5) / "part-2.parquet")
    before = held()
    loader = hr.Loader(hr.Dataset(tmp_path, device=device), 50, shuffle_window=100, **options)
    with pytest.raises(hr.HeadraceError, match=r"part-2\.parquet"):
        steps_of(loader)
    assert held() == before


@settings(max_examples=6)
@given(st.integers(0, 5), st.sampled_from([OSError, MemoryError, StopIteration, SystemExit]))
def test_any_error_of_a_reader_reaches_the_loop_after_the_rows_before_it(dataset, window, error):
    def failing_read(source, spans, names, device):
        if any(span.segment == 4 * window for span in spans):
            rows_before.append(25 * spans[0].segment)
            raise error
        return read(source, spans, names, device)

    read, seen, rows_before, before = ParquetSource.read, [], [], held()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ParquetSource, "read", failing_read)
        with pytest.raises(RuntimeError if error is StopIteration else error):
            seen.extend(map(ids_of, hr.Loader(dataset, 50, shuffle_window=100)))
    assert flat(seen) == list(range(rows_before[0]))
    # A GPU reads several windows at a time.
    assert rows_before[0] == 100 * window or dataset.device.type == "cuda"
    assert held() == before


def test_a_file_that_goes_missing_is_named_in_the_loop(tmp_path, device):
    loader = hr.Loader(numbered(tmp_path, [10, 10], device), 5)
    (tmp_path / "part-1.parquet").unlink()
    with pytest.raises(hr.HeadraceError, match=r"part-1\.parquet"):
        list(loader)
