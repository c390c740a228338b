"""NextItem's sparse item vectors on two ranks. This file is also the job that the ranks run."""

import sys
from pathlib import Path

import pyarrow as pa
import torch

import headrace as hr
from headrace.distributed.world import current_world


def item_vectors(device, epochs):
    """A step takes all rows, and the sample is so large that its softmax is nearly the full one."""
    lists = [[(row * step) % 11 for step in range(2 + row % 5)] for row in range(21)]
    torch.manual_seed(0)
    rows = hr.Workflow(["item"] >> hr.ops.Categorify()).fit_transform(hr.Dataset(pa.table({"item": lists})))
    head = hr.models.NextItemHead(softmax="sampled", samples=100_000, sparse=True, repeats=3)
    model = hr.models.NextItem(rows.schema, width=8, dropout=0.0, heads=[head])
    if epochs:
        hr.Trainer(model, epochs=epochs, batch_size=len(lists), device=device).fit(rows)
    return model.items.ids.weight.detach().cpu()


def test_two_ranks_take_the_steps_of_one_and_stay_equal(tmp_path):
    from tests.distributed.launching import torchrun

    torchrun(Path(__file__), tmp_path, ranks_by_node=[2], device="cpu")
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    start, alone = item_vectors("cpu", 0), item_vectors("cpu", 2)
    assert torch.equal(first, second)
    assert (first - alone).norm() < 0.02 * (alone - start).norm()


if __name__ == "__main__":
    vectors = item_vectors("cpu", 2)
    torch.save(vectors, Path(sys.argv[1], f"{current_world().rank}.pt"))
