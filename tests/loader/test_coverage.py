"""Every row once, and equal steps on all ranks."""

import math

import pyarrow.csv
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import headrace as hr
from headrace.loader.schedule import Phase, schedule_of
from tests.loader.numbered import (
    flat,
    layouts,
    numbered,
    numbered_table,
    order_options,
    rank_loaders,
    steps_of,
)


def check_epoch(dataset, batch_size, world_size, steps, **options):
    loaders = rank_loaders(dataset, batch_size, world_size, **options)
    assert [len(loader) for loader in loaders] == [steps] * world_size
    by_rank = [steps_of(loader) for loader in loaders]
    assert [len(batches) for batches in by_rank] == [steps] * world_size
    assert sorted(flat(flat(by_rank))) == list(range(dataset.num_rows))
    assert all(len(batch) <= batch_size for batch in flat(by_rank))
    assert all(flat(by_rank)) == (dataset.num_rows >= steps * world_size)
    return by_rank


@settings(max_examples=40)
@given(layouts, st.integers(1, 40), st.integers(1, 5), order_options)
def test_every_row_comes_once_in_equal_steps(tmp_path_factory, device, layout, batch_size, ranks, options):
    steps = math.ceil(layout.rows / (batch_size * ranks))
    by_rank = check_epoch(layout.dataset(tmp_path_factory, device), batch_size, ranks, steps, **options)
    if not options["shuffle"]:
        assert flat(flat(by_rank)) == list(range(layout.rows))


@settings(max_examples=15)
@given(layouts, st.integers(1, 20), st.integers(1, 3), order_options)
def test_drop_last_gives_all_the_full_batches(tmp_path_factory, device, layout, batch_size, ranks, options):
    dataset, steps = layout.dataset(tmp_path_factory, device), layout.rows // (batch_size * ranks)
    loaders = rank_loaders(dataset, batch_size, ranks, drop_last=True, **options)
    by_rank = [steps_of(loader) for loader in loaders]
    assert [len(loader) for loader in loaders] == [steps] * ranks
    assert [list(map(len, batches)) for batches in by_rank] == [[batch_size] * steps] * ranks
    assert len(set(flat(flat(by_rank)))) == steps * batch_size * ranks


@settings(max_examples=300)
@given(st.integers(0, 3000), st.integers(1, 64), st.integers(1, 50))
@example(129, 64, 2)
def test_the_remainder_is_spread_at_any_world_size(rows, ranks, batch_size):
    schedule = schedule_of([Phase(ranks, batch_size, 0)], rows, drop_last=False)
    sizes = [list(schedule.batch_sizes(rank, 0)) for rank in range(ranks)]
    steps = math.ceil(rows / (ranks * batch_size))
    assert list(map(len, sizes)) == [steps] * ranks
    assert flat(sizes).count(0) == max(0, steps * ranks - rows)
    taken = [flat(schedule.taken(rank, 0)) for rank in range(ranks)]
    assert list(map(len, taken)) == list(map(sum, sizes))
    assert flat(taken) == list(range(rows))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("file_rows", "ranks", "batch_size", "steps"),
    [
        pytest.param([4, 4, 4], 2, 2, 3, id="L1"),
        pytest.param([1000, 5000, 300, 2500, 700], 3, 100, 32, id="L2"),
        pytest.param([7], 2, 3, 2, id="L3"),
        pytest.param([50] * 4, 3, 10, 7, id="L4"),
        pytest.param([300, 0, 300], 1, 100, 6, id="L5"),
        pytest.param([0, 300, 300], 2, 100, 3, id="L5-empty-first"),
        pytest.param([2], 3, 5, 1, id="fewer-rows-than-ranks"),
        pytest.param([0], 2, 5, 0, id="no-rows"),
    ],
)
def test_uneven_files(tmp_path, device, file_rows, ranks, batch_size, steps, shuffle):
    check_epoch(numbered(tmp_path, file_rows, device), batch_size, ranks, steps, shuffle=shuffle)


def test_frames_slices_and_text_files(tmp_path, device):
    table = numbered_table(range(150))
    frame = hr.Dataset(table, device=device)
    check_epoch(frame, 8, 3, 7, shuffle=True, shuffle_window=32)
    check_epoch(numbered(tmp_path / "rows", [70, 80], device, 25).slice(0, 99), 8, 3, 5, shuffle=True)
    pyarrow.csv.write_csv(table.select(["id"]), tmp_path / "rows.csv")
    text = hr.Dataset(tmp_path / "rows.csv", device=device)
    batches = flat(rank_loaders(text, 8, 3, shuffle=True, shuffle_window=32))
    assert sorted(flat(batch["id"].tolist() for batch in batches)) == list(range(150))


def test_the_launchers_rank_picks_the_rows_even_if_it_comes_after_the_loader(monkeypatch, device):
    dataset = hr.Dataset(numbered_table(range(12)), device=device)
    early, alone = hr.Loader(dataset, 2), hr.Loader(dataset, 2, world_size=1)
    for name, value in {"RANK": "2", "WORLD_SIZE": "3", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    for loader in (early, hr.Loader(dataset, 2)):
        assert (len(loader), steps_of(loader)) == (2, [[8, 9], [10, 11]])
    assert flat(steps_of(alone)) == list(range(12))
