"""Two ranks under Lightning's own launcher: an unbroken run, then runs from two of its checkpoints."""

import json
import sys
from pathlib import Path

import lightning
import pyarrow as pa
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment

import headrace as hr
from headrace.distributed.world import current_world

ROWS, BATCH_SIZE, EPOCHS = 37, 5, 3
# Inside the second epoch, and at its end.
RESUMED_STEPS = (6, 8)


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.steps = torch.nn.Parameter(torch.zeros(1)), []

    def training_step(self, batch):
        self.steps.append(batch["id"].tolist())
        return (self.weight * batch["id"]).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def run(folder, environment, checkpoint):
    # In the first run this is made before the ranks exist.
    loader = hr.Loader(hr.Dataset(pa.table({"id": range(ROWS)})), BATCH_SIZE, shuffle=True)
    saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=0 if checkpoint else -1)
    trainer = lightning.Trainer(
        max_epochs=EPOCHS, devices=2, strategy="ddp", plugins=environment, callbacks=saving, logger=False
    )
    task = Task()
    trainer.fit(task, loader, ckpt_path=checkpoint)
    return task.steps


def main(folder):
    environment = LightningEnvironment()
    checkpoints = [None, *(folder / f"step={step}.ckpt" for step in RESUMED_STEPS)]
    runs = [run(folder, environment, checkpoint) for checkpoint in checkpoints]
    assert current_world().local_size == 2
    (folder / f"report-{environment.global_rank()}.json").write_text(json.dumps(runs))
    torch.distributed.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
