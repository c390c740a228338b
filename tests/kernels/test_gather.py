import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from headrace.kernels.gather import (
    TiledGather,
    Values,
    gather_block,
    gather_runs,
    host_gather,
    shuffled_positions,
)


@pytest.mark.parametrize("size", [1, 2, 3, 17, 1024, 1025, 100_003])
def test_the_shuffle_is_a_permutation_that_can_start_anywhere(device, size):
    whole = shuffled_positions(size, 2**62 + 5, 0, size, device)
    assert sorted(whole.tolist()) == list(range(size))
    assert torch.equal(shuffled_positions(size, 2**62 + 5, size // 3, size, device), whole[size // 3 :])
    assert torch.equal(whole.cpu(), shuffled_positions(size, 2**62 + 5, 0, size, torch.device("cpu")))


def test_the_shuffle_sends_rows_anywhere_and_parts_neighbours():
    keys = np.random.default_rng(0).integers(0, 2**63, 4000).tolist()
    orders = np.stack([shuffled_positions(37, key, 0, 37, torch.device("cpu")).numpy() for key in keys])
    assert chisquare(np.bincount(orders[:, 0])).pvalue > 1e-3
    assert chisquare(np.bincount((orders[:, 1] - orders[:, 0]) % 37)[1:]).pvalue > 1e-3


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.float32, torch.int64])
def test_a_block_takes_plain_and_coded_columns(device, dtype):
    values = torch.tensor([0, 1, 2, 0], device=device).to(dtype)
    codes = torch.tensor([3, 3, 1, 2], dtype=torch.int32, device=device)
    rows = torch.tensor([2, 0, 3], dtype=torch.int32, device=device)
    block = gather_block([Values(values), Values(values, codes)], rows)
    assert torch.equal(block.cpu(), torch.tensor([[2, 0, 0], [1, 0, 2]]).to(dtype))


@pytest.mark.parametrize("size", [1, 1 << 16, 200_003])
@pytest.mark.parametrize("dtype", [np.bool_, np.float16, np.float32, np.int64])
def test_a_gather_by_tiles_equals_numpys(size, dtype):
    random = np.random.default_rng(size)
    # With repeats, and with no row in the second tile.
    rows = random.integers(size, size=size, dtype=np.int32)
    rows[rows >> 16 == 1] = size - 1
    gather = TiledGather(torch.from_numpy(rows), size)
    for entries in (None, 1 << 16, (1 << 16) + 1):
        values = random.integers(2 if dtype is np.bool_ else 2000, size=entries or size).astype(dtype)
        codes = entries and np.append(random.integers(entries, size=size - 1), entries - 1).astype(np.int32)
        target = torch.from_numpy(np.empty(size, dtype))
        gather(target, Values(torch.from_numpy(values), torch.from_numpy(codes) if entries else None))
        np.testing.assert_array_equal(target, (values[codes] if entries else values)[rows])


def test_only_many_rows_of_many_long_columns_are_worth_sorting():
    rows = torch.arange(1 << 18, dtype=torch.int32)
    shapes = [(1 << 20, 40), (1 << 20, 1), (1 << 18, 40), (1 << 24, 40)]
    kinds = [isinstance(host_gather(rows, *shape), TiledGather) for shape in shapes]
    assert kinds == [True, False, False, False]


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.int32, torch.float64])
@pytest.mark.parametrize("count", [0, 5, 1 << 16, 100_001])
def test_runs_are_gathered_whether_or_not_their_rows_ascend(dtype, count):
    random = torch.Generator().manual_seed(count)
    values, parts = (torch.randint(size, (count,), generator=random) for size in (2000, 7))
    values, cuts = (values - 1000).relu().to(dtype), parts.bincount(minlength=9).cumsum(0).tolist()
    for rows in (parts.argsort(stable=True), torch.randperm(count, generator=random)):
        assert torch.equal(gather_runs(values, rows.int(), cuts), values[rows])
