import numpy as np
import torch

from headrace.kernels.adagrad import RowGradients
from headrace.training.optimisers import RowAdagrad


def test_row_adagrad_sums_repeated_ids_and_leaves_other_rows_alone(device):
    random = np.random.default_rng(0)
    start = random.normal(size=(20, 3)).astype(np.float32)
    table = torch.tensor(start, device=device)
    optimizer = RowAdagrad(table, torch.tensor(0.5, device=device))
    expected, squares = start.astype(float), np.full(20, 100.0)
    for uses in (300, 1, 0, 40):
        ids, slopes = random.integers(15, size=uses), random.normal(size=(uses, 3)).astype(np.float32)
        optimizer.step(RowGradients(torch.tensor(ids, device=device), torch.tensor(slopes, device=device)))

        gradient = np.zeros((20, 3))
        np.add.at(gradient, ids, slopes)
        squares += (gradient**2).sum(1)
        expected -= 0.5 * gradient / np.sqrt(squares)[:, None]
    found = table.cpu().numpy()
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)
    np.testing.assert_array_equal(found[15:], start[15:])
