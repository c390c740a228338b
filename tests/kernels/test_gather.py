import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from headrace.kernels.gather import Values, gather_block, shuffled_positions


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
