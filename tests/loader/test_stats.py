from concurrent.futures import Future
from types import SimpleNamespace

import psutil
import pytest

import headrace as hr
from headrace.loader import loader as loader_module
from headrace.loader import prefetch
from tests.loader.numbered import numbered


def test_stats_count_what_was_handed_out_and_tell_waiting_from_work(tmp_path, device, monkeypatch):
    def slow_result(future):
        clock.now += 100
        return result(future)

    result, clock = Future.result, SimpleNamespace(now=7.0, perf_counter=lambda: clock.now)
    loader = hr.Loader(numbered(tmp_path, [45], device), 10)
    monkeypatch.setattr(Future, "result", slow_result)
    for module in (loader_module, prefetch):
        monkeypatch.setattr(module, "time", clock)
    unused = loader.stats
    for step, _ in enumerate(loader, 1):
        assert loader.stats.batches == step
        clock.now += 5
    stats = loader.stats

    assert (unused.rows, unused.rows_per_second, unused.waiting_share) == (0, 0, 0)
    assert stats.rows == 45
    # One wait for the only window, and the loop's own work between five batches.
    assert (stats.waiting_seconds, stats.seconds, stats.waiting_share) == (100, 120, 100 / 120)
    assert stats.rows_per_second == pytest.approx(45 / stats.seconds)
    assert stats.peak_host_bytes == pytest.approx(psutil.Process().memory_info().rss, rel=0.5)
    assert (stats.peak_device_bytes > 0) == (device.type == "cuda")
