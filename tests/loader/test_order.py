from concurrent.futures import Future

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace as hr
from headrace.loader import loader as loader_module
from headrace.runtime import threads
from headrace.runtime.memory import Budget
from tests.loader.numbered import flat, layouts, numbered, order_options, steps_of


@settings(max_examples=15)
@given(layouts, st.integers(1, 20), st.integers(1, 3), st.integers(0, 99), order_options)
def test_the_order_ignores_device_cores_and_timing(
    tmp_path_factory, device, layout, batch_size, ranks, epoch, options
):
    def epoch_on(place):
        dataset = layout.dataset(tmp_path_factory, place)
        loader = hr.Loader(dataset, batch_size, rank=ranks - 1, world_size=ranks, **options)
        loader.set_epoch(epoch)
        return steps_of(loader)

    def held_back(pool, work, item):
        """Start nothing until a result is asked for, and then finish the newest task first."""

        class Held(Future):
            def result(self):
                while waiting:
                    future, start = waiting.pop()
                    future.set_result(start().result())
                return super().result()

        waiting.append((Held(), lambda: submit(pool, work, item)))
        return waiting[-1][0]

    submit, waiting = threads.ThreadPool.submit, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threads, "core_count", lambda: 1)
        expected = epoch_on("cpu")
        patch.setattr(threads, "core_count", lambda: 7)
        patch.setitem(loader_module._FASTEST_PREFETCH, "cpu", loader_module._FASTEST_PREFETCH["cuda"])
        patch.setattr(threads.ThreadPool, "submit", held_back)
        assert epoch_on(device) == expected


def test_L6_batches_mix_files_in_a_new_order_each_epoch(tmp_path, device):
    dataset = numbered(tmp_path, [10] * 8, device)

    def three_epochs(seed):
        loader = hr.Loader(dataset, 10, shuffle=True, seed=seed)
        return [steps_of(loader) for _ in range(3)]

    epochs = three_epochs(seed=1)
    assert all(len({row // 10 for row in batch}) >= 3 for batch in flat(epochs))
    assert len({tuple(flat(epoch)) for epoch in epochs}) == 3
    assert epochs == three_epochs(seed=1) != three_epochs(seed=2)


def test_L7_drop_last_drops_other_rows_each_epoch(tmp_path, device):
    loader = hr.Loader(numbered(tmp_path, [14], device), 5, shuffle=True, drop_last=True)
    dropped = [frozenset(range(14)) - set(flat(steps_of(loader))) for _ in range(4)]
    assert [len(rows) for rows in set(dropped)] == [4] * 4


@settings(max_examples=10)
@given(st.integers(0, 2**32), st.sampled_from([100, 700, 20_000]), st.integers(1, 3))
def test_sorted_data_gives_mixed_batches(tmp_path_factory, device, seed, group_rows, ranks):
    path = tmp_path_factory.mktemp("sorted") / "rows.parquet"
    pq.write_table(pa.table({"label": np.arange(20_000) // 10_000}), path, row_group_size=group_rows)
    options = {"shuffle": True, "seed": seed, "shuffle_window": 2000, "rank": 0, "world_size": ranks}
    loader = hr.Loader(hr.Dataset(path, device=device), 250, drop_last=True, **options)
    shares = [float(batch["label"].float().mean()) for batch in loader]
    assert 0.1 < min(shares) <= max(shares) < 0.9


def test_windows_hold_other_row_groups_each_epoch(tmp_path, device):
    loader = hr.Loader(numbered(tmp_path, [640], device, 10), 80, shuffle=True, shuffle_window=80)
    first_windows = {frozenset(row // 10 for row in steps_of(loader)[0]) for _ in range(3)}
    assert [len(groups) for groups in first_windows] == [8] * 3


def test_epochs_follow_finished_passes_and_set_epoch(tmp_path, device):
    loader = hr.Loader(numbered(tmp_path, [40], device), 10, shuffle=True)
    first, second = steps_of(loader), steps_of(loader, len(loader))
    assert loader.epoch == 2
    loader.sampler.set_epoch(1)
    assert (steps_of(loader, 3), loader.epoch, loader.steps_left) == (second[:3], 1, 1)
    assert steps_of(loader) == second
    loader.set_epoch(0)
    at_start = loader.state_dict()
    assert steps_of(loader, 2) == first[:2]
    loader.set_epoch(0)
    assert (loader.state_dict(), loader.steps_left) == (at_start, 4)


def test_only_an_explicit_limit_shrinks_the_default_window(monkeypatch, device):
    dataset = hr.Dataset(pa.table({"id": np.arange(2_000_000)}), device=device)
    for free in (10**8, 10**12):
        monkeypatch.setattr(loader_module, "budget_for", lambda *_, free=free: Budget(free, free))
        assert hr.Loader(dataset, 100, shuffle=True).shuffle_window == 2**20
    monkeypatch.setattr(loader_module, "budget_for", lambda *_: Budget(10**7, 10**7))
    with pytest.raises(hr.HeadraceError, match=r"1,048,576 rows.*Lower shuffle_window"):
        hr.Loader(dataset, 100, shuffle=True)
    monkeypatch.undo()
    assert hr.Loader(dataset, 100, shuffle=True, memory_limit="10MB").shuffle_window < 10**7 / 8 / 2


@pytest.mark.parametrize(("batch_size", "window"), [(10, 50_000), (50_000, None)])
def test_a_window_or_batch_that_cannot_fit_is_refused(device, batch_size, window):
    dataset = hr.Dataset(pa.table({"id": np.arange(100_000)}), device=device, memory_limit="500KB")
    with pytest.raises(hr.HeadraceError, match=r"budget is 500\.0KB.*raise memory_limit"):
        hr.Loader(dataset, batch_size, shuffle=True, shuffle_window=window)
