"""A plain DistributedDataParallel loop.

python examples/click_data.py clicks/
torchrun --nproc-per-node 2 examples/train_ddp.py clicks/
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from click_model import ClickModel, load_features
from torch.nn.parallel import DistributedDataParallel

import headrace as hr


def main(folder: Path) -> None:
    this = hr.init()
    train, valid = load_features(folder)
    torch.manual_seed(0)
    model = ClickModel(train.schema).to(this.device)
    parallel = DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

    with hr.Loader(train, 256, shuffle=True) as train_loader, hr.Loader(valid, 256) as valid_loader:
        for epoch in range(3):
            for batch in train_loader:
                # DDP averages over ranks, whose last batches may differ in size.
                rows = torch.tensor(batch.num_rows, device=this.device)
                dist.all_reduce(rows)
                optimizer.zero_grad()
                (parallel(batch) * this.world_size / rows).backward()
                optimizer.step()

            totals = torch.zeros(2, dtype=torch.float64, device=this.device)
            with torch.no_grad():
                for batch in valid_loader:
                    totals[0] += model(batch)
                    totals[1] += batch.num_rows
            dist.all_reduce(totals)
            if this.rank == 0:
                print(f"epoch {epoch}: log loss {totals[0] / totals[1]:.4f} over {totals[1]:.0f} rows")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
