import pytest
import torch.distributed as dist

import headrace as hr
from tests.loader.numbered import numbered_table


def test_init_is_harmless_in_a_plain_process(device):
    this = hr.init(device=device)
    assert (this.device, this.rank, this.world_size, dist.is_initialized()) == (device, 0, 1, False)


@pytest.mark.parametrize(("backend", "message"), [("nccl", "needs a GPU"), ("glue", "is unknown")])
def test_a_backend_that_cannot_work_is_named(backend, message):
    with pytest.raises(hr.HeadraceError, match=f"backend='{backend}' {message}"):
        hr.init(device="cpu", backend=backend)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANK": "first"}, "RANK is 'first'"),
        ({"RANK": "3"}, "RANK=3, which does not exist with WORLD_SIZE=1"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "MASTER_ADDR is not"),
    ],
)
def test_stray_launcher_variables_are_named(monkeypatch, variables, message):
    dataset = hr.Dataset(numbered_table(range(9)), device="cpu")
    for name in ("WORLD_SIZE", "MASTER_ADDR"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(hr.HeadraceError, match=message):
        hr.Workflow(["half"] >> hr.ops.Normalize()).fit(dataset)
