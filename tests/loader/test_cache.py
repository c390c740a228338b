import numpy as np
import pyarrow as pa
import pytest

import headrace as hr
from tests.loader.numbered import flat, numbered, rank_loaders, steps_of

CACHED = {"shuffle": True, "shuffle_window": 40, "cache": True}


def test_each_rank_reads_its_rows_once_and_reshuffles_all_of_them(tmp_path, device, reads):
    loaders = rank_loaders(numbered(tmp_path, [250, 0, 350], device, 20), 30, 2, **CACHED)
    epochs = [[flat(steps_of(loader)) for loader in loaders] for _ in range(3)]
    assert sum(span.rows for span in flat(reads)) == 600
    assert sorted(flat(epochs[0])) == list(range(600))
    for first, *later in zip(*epochs, strict=True):
        for rows in later:
            assert sorted(rows) == sorted(first)
            # Rows that came together before are now spread far beyond one window.
            places = [rows.index(row) for row in first[:20]]
            assert max(places) - min(places) > 150


def test_the_cache_outlives_set_epoch_after_a_state_with_another_window(tmp_path, device, reads):
    dataset = numbered(tmp_path, [100], device, 20)
    loader = hr.Loader(dataset, 30, shuffle=True, cache=True)
    loader.load_state_dict(hr.Loader(dataset, 30, **CACHED).state_dict())
    for epoch in (0, 5, 9):
        loader.set_epoch(epoch)
        assert sorted(flat(steps_of(loader))) == list(range(100))
    assert sum(span.rows for span in flat(reads)) == 100


@pytest.mark.parametrize("cache", [False, True])
def test_writing_to_a_batch_changes_neither_the_cache_nor_the_frame(device, cache):
    table = pa.table({"id": [1, 2], "items": [[3], [4, 5]]})
    loader = hr.Loader(hr.Dataset(table, device=device), 2, cache=cache)
    for _ in range(2):
        (batch,) = loader
        assert (batch["id"].tolist(), batch["items"].tolist()) == ([1, 2], [[3], [4, 5]])
        for tensor in (batch["id"], batch["items"].values, batch["items"].offsets):
            tensor.zero_()


def test_rows_that_do_not_fit_are_refused_until_there_are_enough_ranks(device):
    columns = {name: np.arange(100_000) for name in "abcd"}
    dataset = hr.Dataset(pa.table(columns), device=device, memory_limit="2MB")
    with pytest.raises(hr.HeadraceError, match=r"cache=True needs .* 100,000 rows.*more ranks"):
        hr.Loader(dataset, 500, cache=True, shuffle_window=1000)
    loader = hr.Loader(dataset, 500, cache=True, shuffle_window=1000, rank=0, world_size=4)
    assert sum(batch.num_rows for batch in loader) == 25_000
