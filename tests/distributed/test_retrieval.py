"""`train_retrieval` on two ranks. This file is also the job that the ranks run."""

import sys
from pathlib import Path

import pytest
import torch

import headrace as hr
from headrace.distributed.world import current_world
from headrace.recipes.retrieval.synthetic import shop
from headrace.tasks import two_tower


def trained(device, out=None):
    """The item vectors and metrics of a full softmax and of a sampled one."""
    events, items = shop(100, seed=0)
    arguments = {
        "user": "user_id",
        "item": "item_id",
        "time": "time",
        "width": 16,
        "epochs": 3,
        "device": device,
    }
    full = hr.train_retrieval(events, **arguments, batch_size=32, test=events[-200:], out=out)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(two_tower, "_MAX_ITEMS_IN_FULL", {"cpu": 0, "cuda": 0})
        sampled = hr.train_retrieval(events, **arguments, items=items)
    return [(each.model.item_vectors().cpu(), each.metrics) for each in (full, sampled)]


@pytest.mark.slow
def test_two_ranks_agree_with_each_other_and_with_one(device, tmp_path):
    from tests.distributed.launching import torchrun

    torchrun(Path(__file__), tmp_path, device, ranks_by_node=[2], device=device)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert hr.Recommender.load(tmp_path / "run", device="cpu").metrics == first[0][1]
    for (_, own), (_, alone) in zip(first, trained(device), strict=True):
        for part in ("valid", "test"):
            assert own["popularity"][part] == pytest.approx(alone["popularity"][part])
            assert own[part]["recall@20"] == pytest.approx(alone[part]["recall@20"], abs=0.15)


if __name__ == "__main__":
    torch.save(
        trained(sys.argv[2], Path(sys.argv[1], "run")), Path(sys.argv[1], f"{current_world().rank}.pt")
    )
