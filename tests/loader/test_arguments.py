import pyarrow as pa
import pytest
from torch.utils.data import DataLoader

import headrace as hr
from tests.loader.numbered import flat, numbered, steps_of


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dataset": "rows.parquet"}, r"hr\.Dataset\(source\)"),
        ({"batch_size": 0}, "batch_size must be a whole number"),
        ({"seed": -1}, "seed must be a whole number"),
        ({"shuffle_window": 0.5}, "shuffle_window must be a whole number"),
        ({"columns": ["idd"]}, "Did you mean 'id'"),
        ({"columns": []}, "no columns to load"),
        ({"world_size": 2}, "without `rank`"),
        ({"rank": 2, "world_size": 2}, "rank=2 does not exist"),
        ({"memory_limit": "lots"}, "memory_limit='lots'"),
        ({"device": "cuda:99"}, "asked for"),
        ({"transforms": hr.Pad(2)}, "must be a list of functions"),
        ({"transforms": None}, "must be a list of functions"),
        ({"transforms": ["pad"]}, "must be a list of functions"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    good = {"dataset": hr.Dataset(pa.table({"id": [1]}), device="cpu"), "batch_size": 1}
    with pytest.raises(hr.HeadraceError, match=message):
        hr.Loader(**good | arguments)


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.slow
def test_dataloader_workers_are_refused(tmp_path, start_method):
    loader = hr.Loader(numbered(tmp_path, [10], "cpu"), 5)
    wrapped = DataLoader(loader, batch_size=None, num_workers=1, multiprocessing_context=start_method)
    batches = iter(wrapped)
    with pytest.raises(hr.HeadraceError, match="cannot run in DataLoader workers"):
        next(batches)
    # Left to the garbage collector, the worker holds up a later test for seconds.
    batches._shutdown_workers()


def test_a_dataloader_without_workers_passes_batches_on(tmp_path, device):
    wrapped = DataLoader(hr.Loader(numbered(tmp_path, [10], device), 4), batch_size=None)
    assert (len(wrapped), flat(steps_of(wrapped))) == (3, list(range(10)))
