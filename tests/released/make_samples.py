"""Makes tests/samples/released_*. It must be run with the first release (commit eee8b02), and no other:

    PYTHONPATH=<a checkout of that commit>/src python -m tests.released.make_samples

It reaches into that release to catch fits and jobs midway. Samples that exist are left as they are.
"""

import json
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import torch
from headrace.dataset.shelf import Shelf
from safetensors.torch import save_file

import headrace as hr
from headrace.cli import main as run_command
from headrace.training.checkpoints import Checkpoints
from tests.released import cases

STEPS_DONE, PARTS_DONE = 3, 2


def write_json(file, content):
    file.write_text(json.dumps(content) + "\n")


def make_data(folder):
    random = np.random.default_rng(0)
    rows = [
        {
            "session": time // 6,
            "time": time,
            "item": f"item{random.integers(12)}",
            "shop": ["north", "south", "café"][time // 6 % 3],
            "price": None if time % 17 == 4 else int(random.integers(1, 80)) / 4,
            "click": int(random.random() < 0.4),
            "labels": ["new", "red", "big"][time % 2 : 1 + time % 3],
        }
        for time in range(120)
    ]
    table = pa.Table.from_pylist(rows)
    folder.mkdir()
    (folder / "events.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    pq.write_table(table, folder / "events.parquet", row_group_size=40)
    pq.write_to_dataset(table, folder / "hive", ["click"], basename_template="part-{i}.parquet")
    pyarrow.csv.write_csv(table.drop_columns("labels"), folder / "events.csv")
    lines = ["An export"]
    for row in rows:
        price = "" if row["price"] is None else str(row["price"]).replace(".", ",")
        item = "none" if row["time"] % 31 == 9 else row["item"]
        day = f"{1 + row['time'] % 11:02}/02/2024"
        lines.append(f"{row['session']};{row['time']};{item};{row['shop']};{price};{row['click']};{day}")
    (folder / "european.csv").write_text("\n".join(lines) + "\n", "latin-1")


def after_each(owner, method, then):
    original = getattr(owner, method)

    def wrapped(self, *arguments):
        original(self, *arguments)
        then(self, *arguments)

    return patch.object(owner, method, wrapped)


def make_checkpoint(folder, scratch):
    def copy(checkpoints, state, groups):
        if state["progress"]["steps"] == STEPS_DONE:
            assert state["loader"]["phases"], "not inside an epoch"
            shutil.copytree(checkpoints.folder, folder / "checkpoints")

    with after_each(Checkpoints, "save", copy):
        trainer = cases.FITS[folder.name].run(scratch, weights_seed=0)
    weights = {name: tensor.contiguous().clone() for name, tensor in trainer.model.state_dict().items()}
    save_file(weights, folder / "final.safetensors")
    write_json(folder / "history.json", trainer.history)


def make_recommender(folder, scratch):
    graph, build = cases.MODELS[folder.name]
    workflow = hr.Workflow(graph())
    rows = workflow.fit_transform(cases.frame())
    torch.manual_seed(0)
    model = build(rows.schema)
    hr.Trainer(model, epochs=2, batch_size=10, learning_rate=0.02, device="cpu").fit(rows)
    recommender = hr.Recommender(workflow, model)
    recommender.save(folder)
    write_json(folder / "predictions.json", cases.predictions(recommender))


def make_own_ops(folder, scratch):
    workflow = hr.Workflow(cases.own_graph()).fit(cases.events().slice(0, 60))
    workflow.save(folder / "workflow")
    fitted = workflow.transform(cases.events()).to_pydict()
    extended = workflow.partial_fit(cases.events().slice(60)).transform(cases.events()).to_pydict()
    write_json(folder / "outputs.json", {"fitted": fitted, "extended": extended})


def make_job(folder, scratch):
    job, receipts = cases.JOB_CASES[folder.name], []

    def copy(shelf, receipt):
        """What a kill would leave, less the parts that are still being written."""
        receipts.append(receipt)
        if len(receipts) == PARTS_DONE:
            kept = [name for each in receipts for name in shelf.names_of(each)]
            draft = folder / "out" / shelf.folder.name
            draft.mkdir(parents=True)
            for name in ("_job.json", "_claim", *kept):
                shutil.copy(shelf.folder / name, draft)
            shutil.copy(shelf.folder.parent / "UNFINISHED.parquet", draft.parent)

    with (
        patch("headrace.inference.job.CHUNK_ROWS", 5 if "next_item" in folder.name else 20),
        patch("headrace.dataset.checkpoints.CHECKPOINT_SECONDS", 0),
        after_each(Shelf, "add_durably", copy),
    ):
        output = job.run(cases.DATA, scratch)
    assert len(receipts) > PARTS_DONE, receipts
    write_json(folder / "output.json", cases.as_json(output.to_arrow()))
    if job.file:
        _, fingerprint, options = job.source(cases.DATA)._lineage.steps
        write_json(folder / "input.json", [options(), fingerprint()])


def make_command(folder, scratch):
    def copy(checkpoints, state, groups):
        if not (folder / "unfinished").exists():
            shutil.copytree(
                checkpoints.folder, folder / "unfinished" / checkpoints.folder.relative_to(scratch)
            )

    command = ["headrace", *cases.training_command(folder.name, scratch / "model")]
    with after_each(Checkpoints, "save", copy), patch.object(sys, "argv", command), suppress(SystemExit):
        run_command()
    shutil.copytree(scratch / "model", folder / "model", ignore=shutil.ignore_patterns("report.html"))
    recommender = hr.Recommender.load(folder / "model", device="cpu")
    write_json(folder / "predictions.json", cases.predictions(recommender))


def main():
    if not cases.DATA.exists():
        make_data(cases.DATA)
    samples = [
        (make_own_ops, cases.OWN_OPS),
        *((make_checkpoint, cases.CHECKPOINTS / name) for name in cases.FITS),
        *((make_recommender, cases.RECOMMENDERS / name) for name in cases.MODELS),
        *((make_job, cases.JOBS / name) for name in cases.JOB_CASES),
        *((make_command, cases.COMMANDS / name) for name in cases.TRAINING_FLAGS),
    ]
    for make, folder in samples:
        if not folder.exists():
            with tempfile.TemporaryDirectory() as scratch:
                make(folder, Path(scratch).resolve())


if __name__ == "__main__":
    main()
