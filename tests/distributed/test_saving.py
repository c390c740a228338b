"""Every rank saves one workflow and one wrapped model to the same paths. Each rank runs this file."""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import headrace as hr
from headrace import ops

RANDOM = np.random.default_rng(0)
ROWS = pa.table({"item": RANDOM.integers(0, 50, 2000), "price": RANDOM.random(2000)})


def recommender(device):
    graph = (["item"] >> ops.Categorify()) + (["price"] >> ops.Normalize())
    workflow = hr.Workflow(graph).fit(hr.Dataset(ROWS, device=device))
    torch.manual_seed(0)
    return hr.Recommender(workflow, hr.models.DLRM(workflow.output_schema).to(device))


def scores(recommender):
    return recommender.predict(ROWS)["score"].to_pylist()


def main(folder, device):
    hr.init(device=device)
    plain = recommender(device)
    wrapped = hr.Recommender(plain.workflow, DistributedDataParallel(plain.model))
    for overwrite in (False, True):
        plain.workflow.save(folder / "workflow", overwrite=overwrite)
        assert hr.Workflow.load(folder / "workflow").transform(ROWS) == plain.workflow.transform(ROWS)
        wrapped.save(folder / "model", overwrite=overwrite)
        assert scores(hr.Recommender.load(folder / "model", device=device)) == scores(wrapped)
    with pytest.raises(hr.HeadraceError, match="already exists"):
        hr.Workflow(["item"] >> ops.HashBucket(5)).save(folder / "workflow")


def test_all_ranks_save_once(device, tmp_path):
    from tests.distributed.launching import torchrun

    torchrun(__file__, tmp_path / "saved", device.type, ranks_by_node=[2], device=device)
    assert sorted(entry.name for entry in (tmp_path / "saved").iterdir()) == ["model", "workflow"]
    loaded = hr.Recommender.load(tmp_path / "saved/model", device="cpu")
    assert scores(loaded) == pytest.approx(scores(recommender("cpu")), abs=1e-4)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
