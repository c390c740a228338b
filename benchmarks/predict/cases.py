"""The models and their requests. It uses only what every release has, since each version imports it."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import torch

import headrace as hr
from benchmarks.next_item import beauty

SESSION_LENGTH = 20
_CRITEO_IDS = [f"C{number}" for number in range(1, 27)]
_CRITEO = ["label", *(f"I{number}" for number in range(1, 14)), *_CRITEO_IDS]
_TOPICS = 2000


def criteo_rows(data: Path) -> pa.Table:
    return pyarrow.csv.read_csv(
        data / "criteo" / "sample.train",
        pyarrow.csv.ReadOptions(column_names=_CRITEO),
        pyarrow.csv.ParseOptions(delimiter="\t"),
        pyarrow.csv.ConvertOptions(
            strings_can_be_null=True, column_types=dict.fromkeys(_CRITEO_IDS, pa.string())
        ),
    )


def train(case: str, data: Path, folder: Path) -> None:
    """With the command's defaults, for one epoch: the time of a prediction does not depend on the weights."""
    file = folder.with_suffix(".parquet")
    if case == "criteo":
        rows, command = criteo_rows(data), ["ctr", file, "--label=label"]
    else:
        rows = beauty.events(data / "amazon-beauty", None)
        command = ["next-item", file, "--session=user", "--item=item", "--time=time", "--exclude-seen"]
    pq.write_table(rows, file)
    options = ["--epochs=1", "--device=cpu", "--out", folder]
    subprocess.run(
        [sys.executable, "-m", "headrace", "train", *command, *options], check=True, stdout=sys.stderr
    )


def make_catalogue(items: int, width: int, folder: Path) -> None:
    """An untrained next-item model. An item's vector is that of one of 2,000 topics, plus as much noise."""
    events = pa.table({"user": np.arange(items) // SESSION_LENGTH, "item": np.arange(items)})
    events = events.append_column("time", events["item"])
    ids = ["user", "time"] + (["item"] >> hr.ops.Categorify())
    grouped = ids >> hr.ops.Groupby("user", "time", {"item": "list"})
    workflow = hr.Workflow(grouped).fit(hr.Dataset(events, device="cpu"))
    torch.manual_seed(0)
    model = hr.models.NextItem(workflow.output_schema.select(["item_list"]), width=width, exclude_seen=True)
    with torch.no_grad():
        vectors = model.items.ids.weight
        topics = torch.randn(_TOPICS, width) * vectors[:10_000].std()
        for part in vectors.split(1 << 16):
            part += topics[torch.randint(_TOPICS, (len(part),))]
    hr.Recommender(workflow, model).save(folder)


def requests_of(case: str, data: Path, items: int, size: int, count: int) -> list[pa.Table]:
    """`count` different requests, each of `size` rows or sessions."""
    random = np.random.default_rng(size)
    if case == "criteo":
        rows = criteo_rows(data).drop_columns("label")
        return [rows.take(random.integers(len(rows), size=size)) for _ in range(count)]
    if case == "beauty":
        histories = beauty.histories(data / "amazon-beauty", None).values()
        sessions = np.array([each[-SESSION_LENGTH:] for each in histories if len(each) >= SESSION_LENGTH])
    else:
        sessions = random.integers(items, size=(4096, SESSION_LENGTH))
    users, times = np.divmod(np.arange(size * SESSION_LENGTH), SESSION_LENGTH)
    return [
        pa.table({"user": users, "item": random.choice(sessions, size).flatten(), "time": times})
        for _ in range(count)
    ]
