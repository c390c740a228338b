import numpy as np
import pytest
import torch

from headrace.training.optimizers import RowAdagrad


@pytest.mark.parametrize("sparse", [True, False])
def test_row_adagrad_sums_repeated_ids_and_leaves_other_rows_alone(device, sparse):
    random = np.random.default_rng(0)
    start = random.normal(size=(20, 3)).astype(np.float32)
    table = torch.nn.Embedding.from_pretrained(
        torch.tensor(start, device=device), freeze=False, sparse=sparse
    )
    optimizer = RowAdagrad(table.weight, 0.5)
    expected, squares = start.astype(float), np.full(20, 100.0)
    for uses in (300, 1, 0, 40):
        ids, slopes = random.integers(15, size=uses), random.normal(size=(uses, 3)).astype(np.float32)
        (table(torch.tensor(ids, device=device)) * torch.tensor(slopes, device=device)).sum().backward()
        optimizer.step()
        table.zero_grad()

        gradient = np.zeros((20, 3))
        np.add.at(gradient, ids, slopes)
        squares += (gradient**2).sum(1)
        expected -= 0.5 * gradient / np.sqrt(squares)[:, None]
    found = table.weight.detach().cpu().numpy()
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)
    np.testing.assert_array_equal(found[15:], start[15:])
