import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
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

SAMPLE = Path(__file__).parents[1] / "samples" / "loader_state_v1"


def through_json(state):
    return json.loads(json.dumps(state))


@settings(max_examples=25)
@given(layouts, st.integers(1, 15), st.integers(1, 3), order_options, st.booleans(), st.floats(0, 1))
def test_the_same_world_size_continues_exactly(
    tmp_path_factory, device, layout, batch_size, ranks, options, drop_last, share
):
    dataset = layout.dataset(tmp_path_factory, device)
    options = options | {"drop_last": drop_last, "rank": ranks // 2, "world_size": ranks}
    unbroken, stopped, resumed = (hr.Loader(dataset, batch_size, **options) for _ in range(3))
    for loader in (unbroken, stopped):
        loader.set_epoch(3)
    expected = steps_of(unbroken) + steps_of(unbroken)
    seen = steps_of(stopped, round(share * len(stopped)))
    resumed.load_state_dict(through_json(stopped.state_dict()))
    for epoch in range(resumed.epoch, 5):
        resumed.set_epoch(epoch)
        seen += steps_of(resumed)
    assert seen == expected


@settings(max_examples=20)
@given(
    layouts,
    st.lists(st.tuples(st.integers(1, 4), st.integers(1, 9), st.floats(0, 0.7)), min_size=3, max_size=3),
    order_options,
)
def test_other_world_sizes_get_exactly_the_unseen_rows(tmp_path_factory, device, layout, jobs, options):
    dataset, seen, state = layout.dataset(tmp_path_factory, device), [], None
    jobs[-1] = (*jobs[-1][:2], 1)
    for ranks, batch_size, share in jobs:
        loaders = rank_loaders(dataset, batch_size, ranks, **options)
        for loader in loaders if state else []:
            loader.load_state_dict(state)
        (left,) = {loader.steps_left for loader in loaders}
        assert left == -(-(layout.rows - len(seen)) // (ranks * batch_size))
        by_rank = [steps_of(loader, None if share == 1 else int(share * left)) for loader in loaders]
        assert {len(batches) for batches in by_rank} == {int(share * left)}
        seen += flat(flat(by_rank))
        (text,) = {json.dumps(loader.state_dict()) for loader in loaders}
        assert len(text) < 400
        state = json.loads(text)
    assert sorted(seen) == list(range(layout.rows))
    assert sorted(flat(flat(map(steps_of, loaders)))) == list(range(layout.rows))


@settings(max_examples=200)
@given(
    st.integers(0, 2000),
    st.lists(st.tuples(st.integers(1, 16), st.integers(1, 20), st.floats(0, 1)), min_size=1, max_size=6),
    st.booleans(),
)
def test_any_chain_of_restarts_is_scheduled_over_the_unseen_positions(rows, jobs, drop_last):
    unseen, phases = set(range(rows)), []
    for ranks, batch_size, share in jobs:
        schedule = schedule_of([*phases, Phase(ranks, batch_size, 0)], rows, drop_last)
        assert flat(schedule.positions) == sorted(unseen)
        done = int(share * schedule.steps)
        for rank in range(ranks):
            sizes, positions = list(schedule.batch_sizes(rank, 0)), flat(schedule.taken(rank, 0))
            assert list(schedule.batch_sizes(rank, done)) == sizes[done:]
            assert flat(schedule.taken(rank, done)) == positions[sum(sizes[:done]) :]
            for position in positions[: sum(sizes[:done])]:
                unseen.remove(position)
        phases.append(Phase(ranks, batch_size, done))


@pytest.mark.parametrize("done", [1, 17, 38])
def test_resuming_rereads_at_most_one_window(tmp_path, device, reads, done):
    dataset = numbered(tmp_path, [400, 400], device, 10)
    stopped, resumed = (hr.Loader(dataset, 20, shuffle=True, shuffle_window=80) for _ in range(2))
    steps_of(stopped, done)
    reads.clear()
    resumed.load_state_dict(stopped.state_dict())
    assert len(steps_of(resumed)) == 40 - done
    assert 0 < sum(span.rows for span in flat(reads)) - (800 - 20 * done) < 80


def test_the_state_brings_its_window_along(tmp_path, device):
    dataset = numbered(tmp_path, [200], device, 10)
    expected = steps_of(hr.Loader(dataset, 10, shuffle=True, shuffle_window=40))
    stopped, resumed = (
        hr.Loader(dataset, 10, shuffle=True, shuffle_window=40),
        hr.Loader(dataset, 10, shuffle=True),
    )
    seen = steps_of(stopped, 7)
    resumed.load_state_dict(stopped.state_dict())
    assert seen + steps_of(resumed) == expected


def test_a_batch_that_failed_is_not_counted(tmp_path, device):
    def fail_on_row_20(batch):
        if 20 in batch["id"].tolist():
            raise ZeroDivisionError
        return batch

    dataset = numbered(tmp_path, [40], device)
    failing, resumed = hr.Loader(dataset, 10, transforms=[fail_on_row_20]), hr.Loader(dataset, 10)
    with pytest.raises(ZeroDivisionError):
        list(failing)
    resumed.load_state_dict(failing.state_dict())
    assert flat(steps_of(resumed)) == list(range(20, 40))


@pytest.mark.parametrize("change", ["value", "row groups", "fewer files", "file order", "slice"])
def test_changed_data_is_refused(tmp_path, device, change):
    state = hr.Loader(numbered(tmp_path, [30, 30], device).slice(0, 50), 10).state_dict()
    first, second = files = sorted(tmp_path.iterdir())
    if change == "value":
        pq.write_table(numbered_table([*range(5), 9, *range(6, 30)]), first)
    elif change == "row groups":
        pq.write_table(numbered_table(range(30)), first, row_group_size=7)
    files = {"fewer files": [first], "file order": [second, first]}.get(change, files)
    changed = hr.Dataset(files, device=device).slice(*((10, 60) if change == "slice" else (0, 50)))
    with pytest.raises(hr.HeadraceError, match="saved over other data"):
        hr.Loader(changed, 10).load_state_dict(state)


def test_a_changed_frame_is_refused_and_moved_files_are_not(tmp_path, device):
    state = hr.Loader(hr.Dataset(pa.table({"id": [1, 2]}), device=device), 1).state_dict()
    with pytest.raises(hr.HeadraceError, match="saved over other data"):
        hr.Loader(hr.Dataset(pa.table({"id": [1, 3]}), device=device), 1).load_state_dict(state)
    stopped = hr.Loader(numbered(tmp_path / "here", [20], device), 10)
    steps_of(stopped, 1)
    moved = shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copyfile)
    resumed = hr.Loader(hr.Dataset(moved, device=device), 10)
    resumed.load_state_dict(stopped.state_dict())
    assert steps_of(resumed) == [list(range(10, 20))]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 5}, "Make the loader with seed=5"),
        ({"shuffle": True}, "Make the loader with shuffle=True"),
        ({"drop_last": True}, "Make the loader with drop_last=True"),
        ({"cache": True}, "Make the loader with cache=True"),
        ({"format": 2}, "newer Headrace"),
        ({"phases": [[1, 10, 3]]}, "more steps than its epoch"),
        ({"phases": [[1, 10]]}, "not a loader state"),
        ({"epoch": -1}, "epoch must be a whole number"),
    ],
)
def test_a_state_that_does_not_match_is_refused(change, message):
    loader = hr.Loader(hr.Dataset(numbered_table(range(20)), device="cpu"), 10)
    with pytest.raises(hr.HeadraceError, match=message):
        loader.load_state_dict(loader.state_dict() | change)


@pytest.mark.parametrize("name", ["streamed", "cached"])
def test_states_of_format_1_resume_in_the_order_they_were_saved_for(device, name):
    sample = json.loads((SAMPLE / f"{name}.json").read_text())
    dataset = hr.Dataset(SAMPLE / "rows.parquet", device=device)
    for rank, epochs in enumerate(sample["batches_by_rank_and_epoch"]):
        loader = hr.Loader(dataset, rank=rank, **sample["arguments"])
        loader.load_state_dict(sample["state"])
        assert [[batch["id"].tolist() for batch in loader] for _ in epochs] == epochs


def test_a_frame_whose_dictionary_changed_is_refused():
    def loader(values):
        return hr.Loader(hr.Dataset(pa.table({"id": pa.DictionaryArray.from_arrays([0, 1], values)})), 1)

    loader([5, 6]).load_state_dict(loader([5, 6]).state_dict())
    with pytest.raises(hr.HeadraceError, match="other data"):
        loader([5, 7]).load_state_dict(loader([5, 6]).state_dict())
