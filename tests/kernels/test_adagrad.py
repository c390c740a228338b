import numpy as np
import pytest
import torch

from headrace.kernels.adagrad import RowGradients, sum_of_gradients, update_rows


def stepped(table, squares, rows, gradients, device):
    table, squares = table.to(device, copy=True), squares.to(device, copy=True)
    update_rows(table, squares, table.new_tensor(0.5), RowGradients(rows.to(device), gradients.to(device)))
    return table.cpu(), squares.cpu()


def test_a_step_worked_by_hand(device):
    gradients = torch.tensor([[1.0, 4.0], [0.0, 3.0], [2.0, 0.0]])
    squares = torch.tensor([16.0, 1.0, 75.0])
    table, squares = stepped(torch.ones(3, 2), squares, torch.tensor([2, 0, 2]), gradients, device)
    assert squares.tolist() == [25, 1, 100]
    torch.testing.assert_close(table, torch.tensor([[1.0, 0.7], [1.0, 1.0], [0.85, 0.8]]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("count", "length"), [(0, 4), (1, 1), (32, 17), (33, 32), (64, 3), (5000, 70), (333, 256), (99, 1100)]
)
@pytest.mark.parametrize("table_rows", [1, 2000])
def test_skewed_rows_move_as_with_a_dense_gradient(device, dtype, count, length, table_rows):
    random = np.random.default_rng(count)
    rows = random.zipf(1.3, count) % table_rows
    gradients, table = random.normal(size=(count, length)), random.normal(size=(table_rows, length))
    dense = np.zeros_like(table)
    np.add.at(dense, rows, gradients)
    squares = 1 + (dense**2).sum(1)

    table_in, gradients_in = torch.tensor(table, dtype=dtype), torch.tensor(gradients, dtype=dtype)
    arguments = table_in, torch.ones(table_rows, dtype=dtype), torch.tensor(rows), gradients_in, device
    result = stepped(*arguments)
    np.testing.assert_allclose(result[0], table - 0.5 * dense / np.sqrt(squares)[:, None], atol=1e-5)
    np.testing.assert_allclose(result[1], squares, rtol=1e-5)
    assert all(map(torch.equal, result, stepped(*arguments)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("count", "length"), [(3, 4), (64, 17), (4000, 128)])
@pytest.mark.parametrize("with_own_values", [False, True])
def test_uses_share_values_and_may_be_skipped(device, dtype, count, length, with_own_values):
    random = np.random.default_rng(count)
    rows, sources = random.zipf(1.3, count) % 300 - 2, random.integers(50, size=count, dtype=np.int32)
    rows, values = rows.clip(-1), torch.tensor(random.normal(size=(50, length))).to(dtype)
    dense = np.zeros((300, length))
    np.add.at(dense, rows[rows >= 0], values.double().numpy()[sources[rows >= 0]])
    parts = [(torch.tensor(rows).int(), values, torch.tensor(sources))]
    if with_own_values:
        parts.append((torch.tensor([0, 7, 0]), torch.ones(3, length)))
        np.add.at(dense, [0, 7, 0], 1)

    gradients = sum_of_gradients([RowGradients(*(each.to(device) for each in part)) for part in parts])
    table, squares = torch.zeros(300, length, device=device), torch.ones(300, device=device)
    update_rows(table, squares, table.new_tensor(0.5), gradients)
    expected = 1 + (dense**2).sum(1)
    np.testing.assert_allclose(squares.cpu(), expected, rtol=1e-5)
    np.testing.assert_allclose(table.cpu(), -0.5 * dense / np.sqrt(expected)[:, None], atol=1e-5)
