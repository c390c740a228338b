"""The loader under PyTorch Lightning, which sets its epoch and keeps its position in checkpoints.

python examples/click_data.py clicks/
python examples/train_lightning.py clicks/ --devices 2
"""

import argparse
from pathlib import Path

import lightning
import torch
from click_model import ClickModel, load_features

import headrace as hr


class ClickTask(lightning.LightningModule):
    def __init__(self, schema: hr.Schema) -> None:
        super().__init__()
        self.model = ClickModel(schema)

    def training_step(self, batch: hr.Batch) -> torch.Tensor:
        # Gradients are averaged over ranks, whose last batches may differ in size.
        mean_rows = self.trainer.strategy.reduce(torch.tensor(float(batch.num_rows), device=self.device))
        return self.model(batch) / mean_rows

    def validation_step(self, batch: hr.Batch) -> None:
        loss = self.model(batch) / max(batch.num_rows, 1)
        self.log("log_loss", loss, batch_size=batch.num_rows, sync_dist=True)
        self.log("rows", float(batch.num_rows), batch_size=batch.num_rows, sync_dist=True, reduce_fx="sum")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.05)


def main(folder: Path, devices: int) -> None:
    train, valid = load_features(folder)
    lightning.seed_everything(0)
    trainer = lightning.Trainer(max_epochs=3, devices=devices, logger=False, enable_checkpointing=False)
    trainer.fit(ClickTask(train.schema), hr.Loader(train, 256, shuffle=True), hr.Loader(valid, 256))
    metrics = trainer.callback_metrics
    if trainer.is_global_zero:
        print(f"log loss {metrics['log_loss']:.4f} over {metrics['rows']:.0f} rows")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--devices", type=int, default=1)
    main(**vars(parser.parse_args()))
