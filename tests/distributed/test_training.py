"""Both families of models on 1, 2 and 3 ranks. A job of two is killed, and goes on with two or three."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import binary_cross_entropy_with_logits

import headrace as hr
from headrace import ops
from headrace.recipes.next_item.synthetic import browsing_events
from headrace.recipes.ranking.synthetic import click_logs
from tests.distributed import training_job as script
from tests.distributed.launching import torchrun

VALID_ROWS = 101
SHARES_OF_FILES = [0, 0.1, 0.1, 0.85, 1]

pytestmark = pytest.mark.timeout(600)


def clicks():
    logs = click_logs(script.TRAIN_ROWS + VALID_ROWS)[0]
    logs = logs.append_column("row", pa.array(range(len(logs))))
    ids, numbers = ["user_id", "item_id", "category"] >> ops.Categorify(), ["price"] >> ops.Normalize()
    graph = ids + numbers + (["click"] >> ops.AddTags(["target"]))
    return graph, logs.slice(0, script.TRAIN_ROWS), logs.slice(script.TRAIN_ROWS)


def sessions():
    """Their lengths differ, and so do the ranks' numbers of targets."""
    parts = [browsing_events(count, items=40) for count in (script.TRAIN_ROWS, VALID_ROWS)]
    parts = [part.append_column("bought", pa.array(part["session_id"].to_numpy() % 2)) for part in parts]
    columns = (["item_id"] >> ops.Categorify() >> ops.TagAsItemID()) + ["session_id", "time", "bought"]
    aggs = {"item_id": "list", "bought": "max"}
    return columns >> ops.Groupby("session_id", sort_cols="time", aggs=aggs), *parts


def write_inputs(folder, graph, train, valid):
    for part, table in {"train": train, "valid": valid}.items():
        (folder / part).mkdir(parents=True)
        cuts = [round(share * len(table)) for share in SHARES_OF_FILES]
        for number in range(len(cuts) - 1):
            pq.write_table(table[cuts[number] : cuts[number + 1]], folder / part / f"{number}.parquet")
    hr.Workflow(graph).fit(hr.Dataset(folder / "train", device="cpu")).save(folder / "workflow")


@pytest.fixture(scope="module")
def launched(device, tmp_path_factory):
    folder, alone = tmp_path_factory.mktemp("training"), {}
    for kind, inputs in zip(script.KINDS, (clicks(), sessions()), strict=True):
        write_inputs(folder / kind, *inputs)
        job = script.Job(folder, kind, device)
        job.fit("alone")
        job.one_step("step on 1")
        job.one_step("step on 1 in parts", accumulation=3)
        alone[kind] = job.measure("predicted on 1")
    reports = {}
    for stage, ranks, status in (("first", 2, 1), ("again", 2, 0), ("wider", 3, 0)):
        output = torchrun(
            Path(script.__file__), folder, stage, ranks_by_node=[ranks], device=device, status=status
        )
        assert ("SIGKILL" in output) == bool(status), output
        reports[stage] = json.loads((folder / f"{stage}.json").read_text())
    return folder, alone, reports


@pytest.fixture(params=script.KINDS)
def run(request, launched, device):
    (folder, alone, reports), kind = launched, request.param
    own = {stage: [report[kind] for report in ranks] for stage, ranks in reports.items()}
    return SimpleNamespace(
        job=script.Job(folder, kind, device), folder=folder / kind, alone=alone[kind], **own
    )


def saved(folder, group):
    (file,) = folder.glob(f"checkpoint-*/{group}.safetensors")
    return load_file(file)


def gradients_by_autograd(job):
    model = job.model(0.0).to(job.device)
    with hr.Loader(job.features("train"), script.TRAIN_ROWS) as loader:
        (batch,) = loader
    if job.kind == "DLRM":
        binary_cross_entropy_with_logits(model(batch), batch["click"].float()).backward()
    else:
        next_item, bought = model.losses(batch)
        targets = job.raw("train").num_rows - script.TRAIN_ROWS
        (next_item / targets + 0.5 * bought / script.TRAIN_ROWS).backward()
    return {name: weight.grad.cpu() for name, weight in model.named_parameters()}


def test_one_checkpoint_gives_the_same_metrics_on_1_2_and_3_ranks(run):
    assert [metrics["rows"] for metrics in run.alone] == [VALID_ROWS, 2]
    for report in run.first + run.wider:
        assert report["metrics"] == [pytest.approx(each, rel=1e-5, nan_ok=True) for each in run.alone]


@pytest.mark.parametrize("split", ["1", "1 in parts", "2", "2 in parts", "3", "3 in parts"])
def test_the_gradient_of_a_batch_is_the_same_however_it_is_split(run, device, split):
    # A GPU's steps are in bfloat16.
    tolerance, folder = 1e-5 if device.type == "cpu" else 0.05, run.folder / f"step on {split}"
    expected, moments = gradients_by_autograd(run.job), saved(folder, "adamw")
    found = {name: moments[f"mean/{name}"] / 0.1 for name in expected if f"mean/{name}" in moments}
    for name, squares in saved(folder, "tables").items():
        # Adagrad has kept only each row's squared length, of the gradient of the summed loss.
        lengths = (script.TRAIN_ROWS * expected.pop(name)).square().sum(1)
        torch.testing.assert_close(squares, 100 + lengths, rtol=tolerance, atol=0)
    assert found.keys() == expected.keys()
    found, expected = (torch.cat([each.flatten() for each in named.values()]) for named in (found, expected))
    assert (found - expected).norm() < tolerance * expected.norm()


def test_a_killed_job_ends_with_the_weights_of_one_left_alone(run, device):
    resumed, unbroken = run.again[0]["resumed"], run.first[0]["unbroken"]
    steps_per_epoch = -(-script.TRAIN_ROWS // script.BATCH_SIZE)
    saved_step = script.LAST_STEP - script.LAST_STEP % script.SAVE_EVERY
    assert steps_per_epoch < saved_step < 2 * steps_per_epoch
    done = script.TRAIN_ROWS + (saved_step - steps_per_epoch) * script.BATCH_SIZE
    assert unbroken["rows"] == script.EPOCHS * script.TRAIN_ROWS
    assert resumed["rows"] == run.wider[0]["resumed"]["rows"] == unbroken["rows"] - done
    if device.type == "cpu":
        assert resumed["history"] == unbroken["history"]
        for group in ("weights", "adamw", "tables", "average", "best"):
            found, expected = (saved(run.folder / name, group) for name in ("broken", "unbroken"))
            torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_job_goes_on_with_more_ranks(run):
    found, expected = run.wider[0]["resumed"]["history"], run.first[0]["unbroken"]["history"]
    assert found[0] == pytest.approx(expected[0], rel=0.02, abs=0.02)
    assert [entry["epoch"] for entry in found] == [1, 2, 3]
    loss = next(name for name in found[0] if name.startswith("train_"))
    assert found[-1][loss] == pytest.approx(expected[-1][loss], rel=0.05)
    assert found[-1][loss] < found[0][loss]


@pytest.mark.parametrize("ranks", [2, 3])
def test_predictions_are_the_same_on_any_number_of_ranks(run, ranks):
    found, expected = (pq.read_table(run.folder / f"predicted on {each}") for each in (ranks, 1))
    assert len(found) == script.TRAIN_ROWS
    *exact, scores = found.column_names
    assert found.select(exact).equals(expected.select(exact))
    np.testing.assert_allclose(found[scores].to_pylist(), expected[scores].to_pylist(), rtol=1e-5, atol=1e-5)
