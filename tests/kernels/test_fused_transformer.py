"""The transformer's fused kernels and their gradients, against PyTorch's own operations."""

import pytest
import torch
from torch.nn.functional import layer_norm, pad, silu

from headrace.kernels import transformer as kernels
from tests.models.next_item.sessions import batch_of, random_lists, stirred_model

pytestmark = pytest.mark.gpu
DEVICE = "cuda"
FIRST = [0, 1, 1, *[3] * 12, 15, 15, 15, 18]
TOKENS = len(FIRST)
every_dropout = pytest.mark.parametrize("dropout", [0.0, 0.3])


def drawn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype).requires_grad_()


def factors(dropout, *shape):
    """Dropout's factors in the next call of a kernel."""
    torch.manual_seed(1)
    bits = (
        torch.arange(torch.Size(shape).numel()) * 0x9E3779B1 + torch.randint(2**32, (1,), device=DEVICE).cpu()
    )
    torch.manual_seed(1)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = bits % 2**32
        bits = (bits ^ bits >> shift) * factor
    kept = bits >= int(dropout * 2**32)
    assert kept.float().mean() == pytest.approx(1 - dropout, abs=0.1)
    return (kept / (1 - dropout)).view(shape).to(DEVICE)


def assert_same(ours, expected, inputs):
    results = ours if isinstance(ours, tuple) else (ours,)
    weights = [torch.randn_like(each) for each in results]
    gradients = torch.autograd.grad(results, inputs, weights)
    wanted = torch.autograd.grad(expected, inputs, sum(each.float() for each in weights))
    for one, other in zip([*results, *gradients], [*[expected] * len(results), *wanted], strict=True):
        assert (one.float() - other.float()).norm() < 0.01 * other.float().norm()


@every_dropout
def test_shift(dropout):
    inputs, shares, first = drawn(TOKENS, 36), drawn(3, 36), torch.tensor(FIRST, device=DEVICE)
    states, places = inputs * 6 * factors(dropout, TOKENS, 36), torch.arange(TOKENS, device=DEVICE) - first
    expected = states + sum(
        pad(states, (0, 0, lag, -lag)) * shares[3 - lag] * (places >= lag).unsqueeze(1) for lag in (1, 2, 3)
    )
    assert_same(kernels.shift(inputs, shares, first, dropout), expected, [inputs, shares])


@every_dropout
def test_gate(dropout):
    inputs = drawn(TOKENS, 48, dtype=torch.bfloat16)
    gates, values = inputs.float().chunk(2, dim=1)
    expected = silu(gates) * values * factors(dropout, TOKENS, 24)
    assert_same(kernels.gate(inputs, dropout), expected, [inputs])


@every_dropout
@pytest.mark.parametrize("width", [12, 136, 512])
def test_add_norm(dropout, width):
    inputs = [drawn(TOKENS, width), drawn(TOKENS, width, dtype=torch.bfloat16), drawn(width), drawn(width)]
    expected = layer_norm(inputs[0] + inputs[1] * factors(dropout, TOKENS, width), [width], *inputs[2:])
    assert_same(kernels.add_norm(*inputs, dropout), expected, inputs)


@every_dropout
@pytest.mark.parametrize(("heads", "width"), [(3, 8), (2, 128)])
def test_attend(dropout, heads, width):
    inputs, limit = drawn(TOKENS, 3 * heads * width, dtype=torch.bfloat16), 7
    first, slopes = torch.tensor(FIRST, device=DEVICE), torch.rand(heads, device=DEVICE)
    queries, keys, values = inputs.float().view(TOKENS, 3, heads, width).unbind(1)
    lags = torch.arange(limit, device=DEVICE)
    seen = torch.arange(TOKENS, device=DEVICE).unsqueeze(1) - lags
    logits = torch.einsum("thw,tlhw->thl", queries, keys[seen]) / width**0.5 - slopes.unsqueeze(1) * lags
    weights = logits.masked_fill((seen < first.unsqueeze(1)).unsqueeze(1), -torch.inf).softmax(2)
    expected = torch.einsum("thl,tlhw->thw", weights * factors(dropout, TOKENS, heads, limit), values[seen])
    assert_same(kernels.attend(inputs, first, slopes, limit, dropout), expected.flatten(1), [inputs])


def test_a_fused_model_has_the_loss_and_gradients_of_the_plain_one(monkeypatch):
    model, batch = stirred_model(DEVICE, layers=2), batch_of(random_lists([3, 9, 1, 0, 20]), DEVICE, slack=4)
    calls, attend = [], kernels.attend
    monkeypatch.setattr(kernels, "attend", lambda *given: calls.append(1) or attend(*given))

    def step(*, rounded):
        with torch.autocast(DEVICE, torch.bfloat16, rounded):
            loss = model.losses(batch).sum()
        return loss.detach(), torch.cat(
            [each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))]
        )

    for ours, expected in zip(step(rounded=True), step(rounded=False), strict=True):
        assert (ours - expected).norm() < 0.05 * expected.norm()
    assert len(calls) == 2
