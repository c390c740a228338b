"""TorchRec's own DLRM and training pipeline, fed by Headrace's loader.

python examples/click_data.py clicks/
torchrun --nproc-per-node 2 examples/train_torchrec.py clicks/
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from click_model import load_features
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.optimizers import in_backward_optimizer_filter

import headrace as hr

WIDTH = 8


def sharded_dlrm(schema: hr.Schema, device: torch.device) -> DistributedModelParallel:
    tables = hr.torchrec_tables(schema, width=WIDTH)
    bags = EmbeddingBagCollection(tables, device=torch.device("meta"))
    model = DLRMTrain(DLRM(bags, len(schema.tagged("continuous")), [WIDTH], [16, 1], dense_device=device))
    _apply_optimizer_in_backward(RowWiseAdagrad, bags.parameters(), {"lr": 0.2})
    planner = EmbeddingShardingPlanner(
        Topology(dist.get_world_size(), device.type),
        constraints={table.name: ParameterConstraints(sharding_types=["table_wise"]) for table in tables},
    )
    return DistributedModelParallel(model, device=device, plan=planner.collective_plan(model))


def outputs(pipeline: TrainPipelineSparseDist, loader: hr.Loader) -> Iterator[tuple[torch.Tensor, ...]]:
    """One pass. Each step gives the mean loss, the logits and the labels."""
    batches = (batch.to_torchrec() for batch in loader)
    for _ in range(len(loader)):
        yield pipeline.progress(batches)


def main(folder: Path) -> None:
    this = hr.init()
    train, valid = load_features(folder)
    torch.manual_seed(0)
    model = sharded_dlrm(train.schema, this.device)
    dense = [parameter for _, parameter in in_backward_optimizer_filter(model.named_parameters())]
    pipeline = TrainPipelineSparseDist(model, torch.optim.Adam(dense, lr=0.01), this.device)

    # DLRMTrain takes the mean over a rank's rows, so training batches should be of one size.
    with hr.Loader(train, 128, shuffle=True, drop_last=True) as train_loader:
        for _ in range(3):
            for _ in outputs(pipeline, train_loader):
                pass

    model.eval()
    totals = torch.zeros(2, dtype=torch.float64, device=this.device)
    with hr.Loader(valid, 128) as valid_loader, torch.no_grad():
        for loss, _, labels in outputs(pipeline, valid_loader):
            totals[0] += loss * len(labels) if len(labels) else 0
            totals[1] += len(labels)
    dist.all_reduce(totals)
    if this.rank == 0:
        print(f"log loss {totals[0] / totals[1]:.4f} over {totals[1]:.0f} rows")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
