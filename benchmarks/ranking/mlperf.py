"""Train DCN-v2 at the shape of MLPerf's recommendation benchmark, beside the same model in plain PyTorch.

Ids are log-uniform over Criteo's id spaces, capped at 2M, where MLPerf's tables are whole. Headrace is timed
in `Trainer.fit`, reading Parquet and shuffling included, from the end of its first steps, which compile
kernels and capture the CUDA graph. The peer gets resident batches, EmbeddingBag, bfloat16 and sparse SGD.
The exit status is 1 if the two models differ, or if a GPU trains on under 1.7M rows a second.
"""

import argparse
import math
import statistics
import sys
import time
from itertools import islice
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, embedding_bag, linear

import headrace as hr
from benchmarks.arguments import positive
from benchmarks.criteo_shaped import CATEGORICAL, CONTINUOUS, ID_SPACES, LABEL
from benchmarks.results import add_json_flag, write_result
from benchmarks.steps import WARM_UP_STEPS, rows_per_second

TARGET_ON_GPU = 1.7e6
LIST_LENGTHS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
SHAPE = {
    "width": 128,
    "bottom_layers": (512, 256),
    "cross_layers": 3,
    "cross_rank": 512,
    "top_layers": (1024, 1024, 512, 256),
    "pooling": "sum",
    "plain": True,
}


def written_rows(folder: str, count: int, max_ids: int, device: torch.device) -> hr.Dataset:
    """Encoded rows in Parquet files, whose label follows from a number and an id."""
    random = torch.Generator(device).manual_seed(0)
    numbers = torch.randn(len(CONTINUOUS), count, generator=random, device=device).cpu().numpy()
    columns, sizes = dict(zip(CONTINUOUS, numbers, strict=True)), [min(each, max_ids) for each in ID_SPACES]
    for name, length, size in zip(CATEGORICAL, LIST_LENGTHS, sizes, strict=True):
        ids = (size ** torch.rand(count * length, generator=random, device=device)).int().clamp(1, size - 1)
        offsets = np.arange(count + 1, dtype=np.int32) * length
        columns[name] = pa.ListArray.from_arrays(offsets, ids.cpu().numpy())
    columns[LABEL] = numbers[0] + columns["C3"].values.to_numpy() % 2 + numbers[1] * numbers[2] > 1.5
    vocabularies = {
        name: pa.array(np.arange(size, dtype=np.int32)) for name, size in zip(CATEGORICAL, sizes, strict=True)
    }
    graph = (
        (CATEGORICAL >> hr.ops.Categorify(vocabs=vocabularies))
        + (CONTINUOUS >> hr.ops.AddTags(["continuous"]))
        + ([LABEL] >> hr.ops.AddTags(["target"]))
    )
    hr.Workflow(graph).fit_transform(hr.Dataset(pa.table(columns), device=device)).to_parquet(folder)
    return hr.Dataset(folder, device=device)


class PlainDCN(nn.Module):
    """The same function, on the same weights, in PyTorch's own operations."""

    def __init__(self, model: hr.models.DCN) -> None:
        super().__init__()
        self.model = model

    def forward(self, numbers: Tensor, rows: Tensor, offsets: Tensor) -> Tensor:
        model, first = self.model, self.model.bottom[0]
        bottom = model.bottom[1:](linear(numbers, first.weight, first.bias))
        pooled = embedding_bag(rows, model.embedding.table.weight, offsets, mode="sum", sparse=True)
        crossed = original = torch.cat([bottom, pooled.view(len(numbers), -1).to(bottom.dtype)], dim=1)
        for layer in model.cross:
            crossed = torch.addcmul(crossed, original, layer.up(layer.down(crossed)))
        return model.top(crossed).squeeze(1).float()

    def inputs(self, batch: hr.Batch) -> tuple[Tensor, Tensor, Tensor]:
        firsts = self.model.embedding.first_rows
        lists = [batch[name].values.view(batch.num_rows, -1) for name in CATEGORICAL]
        rows = torch.cat([ids.long() + first for ids, first in zip(lists, firsts, strict=True)], dim=1)
        lengths = torch.tensor(LIST_LENGTHS, device=rows.device).repeat(batch.num_rows)
        return batch.stack(CONTINUOUS).contiguous(), rows.flatten(), lengths.cumsum(0) - lengths


def plain_rows_per_second(peer: PlainDCN, batches: list[hr.Batch]) -> list[float]:
    ready = [(peer.inputs(batch), batch[LABEL].float()) for batch in batches]
    optimizer, seconds = torch.optim.SGD(peer.parameters(), lr=0.01), []
    for _ in range(4):
        began = time.perf_counter()
        for inputs, labels in ready:
            with torch.autocast(labels.device.type, torch.bfloat16, enabled=labels.is_cuda):
                loss = binary_cross_entropy_with_logits(peer(*inputs), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        loss.item()
        seconds.append(time.perf_counter() - began)
    return [sum(batch.num_rows for batch in batches) / each for each in seconds[1:]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=positive, default=400, help="default: %(default)s")
    parser.add_argument("--batch-size", type=positive, default=8192, help="default: %(default)s")
    parser.add_argument("--max-ids", type=positive, default=2_000_000, help="default: %(default)s")
    parser.add_argument("--runs", type=positive, default=3, help="default: %(default)s")
    parser.add_argument(
        "--device", type=torch.device, default="cpu", help="cpu (the default), cuda or cuda:N"
    )
    add_json_flag(parser)
    arguments = parser.parse_args()
    if arguments.steps <= WARM_UP_STEPS:
        parser.error(f"--steps must be more than {WARM_UP_STEPS}.")

    with TemporaryDirectory() as folder:
        count = arguments.steps * arguments.batch_size
        train = written_rows(f"{folder}/rows", count, arguments.max_ids, arguments.device)
        return compare(train, arguments)


def compare(train: hr.Dataset, arguments: argparse.Namespace) -> int:
    device, size, speeds = train.device, arguments.batch_size, []
    for _ in range(arguments.runs):
        torch.manual_seed(0)
        model = hr.models.DCN(train.schema, **SHAPE, table_device=device)
        trainer = hr.Trainer(model, epochs=1, batch_size=size, learning_rate=3e-4, device=device)
        began = time.perf_counter()
        speeds.append(rows_per_second(trainer, train))
        seconds, loss = time.perf_counter() - began, trainer.history[-1]["train_logloss"]
        print(
            f"{speeds[-1] / 1e6:.2f}M rows/s; the fit took {seconds:.1f} s; log loss {loss:.4f}", flush=True
        )

    with hr.Loader(train, size) as loader:
        batches, peer = list(islice(loader, 8)), PlainDCN(model)
    with torch.no_grad():
        agrees = torch.allclose(model(batches[0]), peer(*peer.inputs(batches[0])), rtol=1e-3, atol=1e-3)
    by_engine = {"headrace": speeds, "plain": plain_rows_per_second(peer, batches)}
    failed = not agrees or not math.isfinite(loss)
    write_result(
        arguments,
        [{"engine": name, "rows_per_second": own, "failed": failed} for name, own in by_engine.items()],
    )
    ours, theirs = map(statistics.median, by_engine.values())
    print(f"Headrace {ours / 1e6:.2f}M rows/s, plain PyTorch {theirs / 1e6:.2f}M: {ours / theirs:.1f}x")
    print("The logits agree." if agrees else "WRONG: the logits differ.")
    return int(failed or (device.type == "cuda" and ours < TARGET_ON_GPU))


if __name__ == "__main__":
    sys.exit(main())
