import numpy as np
import pytest
import torch
from torch.nn.functional import embedding_bag

from headrace.kernels.pooling import Bags, pool_rows

pytestmark = pytest.mark.gpu
IDS = 40


def random_bags(examples, flat):
    """Lists with repeated ids, padding, empty rows and spare room. One column has only empty lists."""
    random = np.random.default_rng(examples)
    values, offsets = [], []
    for longest, spare in ((3, 0), (0, 0), (70, 5), (1, 2)):
        offsets.append(torch.tensor([0, *random.integers(longest + 1, size=examples).cumsum()]))
        values.append(torch.tensor(random.zipf(1.3, int(offsets[-1][-1]) + spare) % IDS))
    singles = torch.tensor(random.integers(IDS, size=(examples, flat)))
    return Bags(singles, values, offsets, torch.arange(flat + len(values)) * IDS)


def in_pytorch(table, bags, mode):
    tables, flat = table.split(IDS), bags.flat.shape[1]
    singles = [own[ids] for own, ids in zip(tables, bags.flat.T, strict=False)]
    lists = [
        embedding_bag(values[: offsets[-1]], own, offsets[:-1], mode=mode, padding_idx=0)
        for own, values, offsets in zip(tables[flat:], bags.values, bags.offsets, strict=True)
    ]
    return torch.stack(singles + lists, dim=1)


def on_gpu(bags):
    values, offsets = ([each.cuda() for each in tensors] for tensors in (bags.values, bags.offsets))
    return Bags(bags.flat.cuda(), values, offsets, bags.first_rows.cuda())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize(("examples", "flat", "length"), [(1, 0, 1), (33, 2, 17), (100, 0, 128), (7, 1, 4)])
def test_pooled_rows_and_their_gradient_are_pytorchs(dtype, mode, examples, flat, length):
    torch.manual_seed(0)
    bags, reported = random_bags(examples, flat), []
    table = torch.randn(IDS * len(bags.first_rows), length, dtype=torch.float64, requires_grad=True)
    expected = in_pytorch(table, bags, mode)
    upstream = torch.randn(expected.shape).to(dtype)
    expected.backward(upstream.double())

    own = table.detach().float().cuda().requires_grad_()
    found = pool_rows(own, on_gpu(bags), mean=mode == "mean", dtype=dtype, report=reported.append)
    found.backward(upstream.cuda())
    rtol = 1e-5 if dtype == torch.float32 else 2**-8
    assert found.dtype == dtype
    torch.testing.assert_close(found.double().cpu(), expected, rtol=rtol, atol=1e-4)
    assert torch.equal(found, pool_rows(own, on_gpu(bags), mean=mode == "mean", dtype=dtype, report=None))

    (gradients,) = reported
    rows, values = (each.cpu() for each in gradients.expanded(torch.float64))
    assert own.grad is None
    torch.testing.assert_close(
        torch.zeros_like(table).index_add(0, rows, values), table.grad, rtol=1e-5, atol=1e-5
    )


def test_no_examples():
    table, bags = torch.ones(5 * IDS, 8, device="cuda"), on_gpu(random_bags(0, 1))
    assert pool_rows(table, bags, mean=True, dtype=torch.float32, report=None).shape == (0, 5, 8)
