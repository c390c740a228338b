import pytest
import torch

from headrace.kernels.softmax import softmax_rows


@pytest.mark.parametrize("length", [8, 13, 8216, 20_000, 43_080])
def test_it_equals_the_softmax_in_float32(device, length):
    logits = (4 * torch.randn(4, length, generator=torch.Generator().manual_seed(0))).bfloat16()
    logits[1, 1:], logits[2, ::2], logits[3, 5] = -1e4, -1e4, torch.nan
    found = softmax_rows(logits.to(device, copy=True)).float().cpu()
    torch.testing.assert_close(found, logits.float().softmax(1), rtol=0.01, atol=1e-30, equal_nan=True)
