import pytest
import torch

from headrace.kernels.cross import CrossWeights, cross

pytestmark = pytest.mark.gpu


def in_pytorch(original, layers):
    crossed = original
    for down, up, bias in layers:
        crossed = crossed + original * (crossed @ down.T @ up.T + bias)
    return crossed


@pytest.mark.parametrize("depth", [1, 2, 4])
@pytest.mark.parametrize(("examples", "size", "rank"), [(1, 12, 3), (70, 36, 8), (129, 1032, 64)])
def test_the_output_and_all_gradients_are_pytorchs_within_rounding(depth, examples, size, rank):
    torch.manual_seed(0)
    shapes = [(examples, size), *[(rank, size), (size, rank), (size,)] * depth]
    inputs = [(torch.randn(shape) / shape[-1] ** 0.25 / 2).bfloat16() for shape in shapes]
    upstream = torch.randn(examples, size).bfloat16()

    def results(function, **form):
        original, *weights = leaves = [each.to(**form).requires_grad_() for each in inputs]
        output = function(original, [CrossWeights(*weights[at : at + 3]) for at in range(0, 3 * depth, 3)])
        given = upstream.to(**form)
        gradients = torch.autograd.grad(output, leaves, given)
        assert torch.equal(given.cpu().bfloat16(), upstream)
        return [each.detach().cpu().double() for each in (output, *gradients)]

    exact = results(in_pytorch, dtype=torch.float64)
    for found, expected in zip(results(cross, device="cuda"), exact, strict=True):
        assert (found - expected).norm() < 0.02 * expected.norm()
