"""`train_two_stage` and its update on two ranks. This file is also the job that the ranks run."""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

import headrace as hr
from headrace.distributed.world import current_world


def trained(device):
    random = np.random.default_rng(0)
    users, days = random.integers(40, size=900), np.arange(900) // 10
    events = pa.table({"user": users, "item": 3 * random.integers(9, size=900) + users % 3, "day": days})
    model = hr.train_two_stage(
        events, user="user", item="item", time="day", split_at=80, epochs=1, device=device
    )
    updated = model.update(events[800:], epochs=1)
    return model.metrics["test"], {name: each.cpu() for name, each in updated.model.state_dict().items()}


def test_two_ranks_agree_with_each_other_and_with_one(device, tmp_path):
    from tests.distributed.launching import torchrun

    torchrun(Path(__file__), tmp_path, device, ranks_by_node=[2], device=device)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert first[0] == pytest.approx(second[0])
    torch.testing.assert_close(first[1], second[1], rtol=0, atol=0)
    torch.testing.assert_close(first, trained(device), rtol=1e-3, atol=1e-3)


if __name__ == "__main__":
    result = trained(sys.argv[2])
    assert torch.distributed.is_initialized()  # Without a group, no rank would get the first one's weights.
    torch.save(result, Path(sys.argv[1], f"{current_world().rank}.pt"))
