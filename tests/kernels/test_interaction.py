from itertools import combinations

import pytest
import torch

from headrace.kernels.interaction import interact


def by_hand(lead, rows, lead_pairs):
    width = lead.shape[1]
    vectors = [lead] * lead_pairs + list(rows[:, :, :width].unbind(1))
    products = [(first * second).sum(1, keepdim=True) for first, second in combinations(vectors, 2)]
    return torch.cat([lead, *products], dim=1), rows[:, :, width:].sum((1, 2)).unsqueeze(1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("lead_pairs", [True, False])
@pytest.mark.parametrize(
    ("examples", "count", "width", "length"),
    [(19, 26, 16, 17), (3, 32, 5, 5), (2, 66, 35, 36), (9, 1, 1, 2), (4, 0, 4, 4), (0, 3, 4, 5)],
)
def test_features_and_gradients_equal_those_of_each_pair(
    device, dtype, lead_pairs, examples, count, width, length
):
    generator = torch.Generator().manual_seed(count)
    shapes = (examples, width), (examples, count, length)
    inputs = [torch.randn(shape, generator=generator).to(device).requires_grad_() for shape in shapes]
    exact = [each.detach().cpu().double().requires_grad_() for each in inputs]
    (features, weights), expected = (
        interact(*inputs, lead_pairs=lead_pairs, dtype=dtype),
        by_hand(*exact, lead_pairs),
    )
    size = expected[0].shape[1]
    assert features.dtype == dtype
    assert not features[:, size:].any()

    close = {"atol": 1e-4, "check_dtype": False, "check_device": False}
    torch.testing.assert_close((features[:, :size], weights), expected, rtol=torch.finfo(dtype).eps, **close)
    slopes = [torch.randint(-4, 5, each.shape, generator=generator) for each in expected]
    found = torch.autograd.grad(
        [features[:, :size], weights], inputs, [each.to(device).float() for each in slopes]
    )
    torch.testing.assert_close(
        found, torch.autograd.grad(expected, exact, [each.double() for each in slopes]), rtol=1e-5, **close
    )
