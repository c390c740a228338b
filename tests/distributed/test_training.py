"""Every family on 1, 2 and 4 ranks. A job of two is killed, and goes on with others."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

import headrace as hr
from headrace import ops
from headrace.recipes.next_item.synthetic import browsing_events
from headrace.recipes.ranking.synthetic import click_logs
from tests.distributed import training_job as script
from tests.distributed.launching import torchrun
from tests.training.test_checkpoints import saved_group

VALID_ROWS = 101
SHARES_OF_FILES = [0, 0.1, 0.1, 0.85, 1]

pytestmark = [pytest.mark.timeout(600), pytest.mark.filterwarnings("ignore:.* does not read")]


def clicks():
    """The tags are lists of unequal lengths, and only some rows have the second target."""
    logs = click_logs(script.TRAIN_ROWS + VALID_ROWS)[0]
    rows, random = np.arange(len(logs)), np.random.default_rng(0)
    logs = logs.append_column("row", pa.array(rows))
    logs = logs.append_column("spent", pa.array(random.random(len(rows)), mask=rows % 7 < rows // 100))
    logs = logs.append_column("tags", pa.array([random.integers(9, size=row % 13) for row in rows]))
    ids, numbers = ["user_id", "item_id", "tags"] >> ops.Categorify(), ["price"] >> ops.Normalize()
    graph = ids + numbers + (["click"] >> ops.AddTags(["target"])) + ["row", "spent"]
    return graph, logs.slice(0, script.TRAIN_ROWS), logs.slice(script.TRAIN_ROWS)


def sessions():
    """Their lengths differ, and so do the ranks' numbers of targets."""
    parts = [browsing_events(count, items=40) for count in (script.TRAIN_ROWS, VALID_ROWS)]
    parts = [part.append_column("bought", pa.array(part["session_id"].to_numpy() % 2)) for part in parts]
    columns = (["item_id"] >> ops.Categorify() >> ops.TagAsItemID()) + ["session_id", "time", "bought"]
    aggs = {"item_id": "list", "bought": "max"}
    return columns >> ops.Groupby("session_id", sort_cols="time", aggs=aggs), *parts


def histories():
    """A user's target follows their last item."""
    random = np.random.default_rng(0)
    lists = [random.integers(30, size=2 + row % 6) for row in range(script.TRAIN_ROWS + VALID_ROWS)]
    users = pa.table({"item": lists, "target_items": [[(each[-1] + 1) % 30] for each in lists]})
    both = [["item", "target_items"]] >> ops.Categorify()
    graph = both["item"] + (both["target_items"] >> ops.AddTags(["target"]))
    return graph, users.slice(0, script.TRAIN_ROWS), users.slice(script.TRAIN_ROWS)


def write_inputs(folder, graph, train, valid):
    for part, table in {"train": train, "valid": valid}.items():
        (folder / part).mkdir(parents=True)
        cuts = [round(share * len(table)) for share in SHARES_OF_FILES]
        for number in range(len(cuts) - 1):
            pq.write_table(table[cuts[number] : cuts[number + 1]], folder / part / f"{number}.parquet")
    hr.Workflow(graph).fit(hr.Dataset(folder / "train", device="cpu")).save(folder / "workflow")


@pytest.fixture(scope="module")
def runs(device, tmp_path_factory):
    """For each kind of model, what one process found `alone`, and what each of `two` and `four` ranks did."""
    folder, runs = tmp_path_factory.mktemp("training"), {}
    for inputs in (clicks, sessions, histories):
        write_inputs(folder / inputs.__name__, *inputs())
    for kind in script.KINDS:
        job = script.Job(folder, kind, device)
        runs[kind] = SimpleNamespace(job=job, folder=job.folder)
        if kind in script.IN_DEPTH:
            job.fit("alone", epochs=1)
            job.one_step("step on 1")
            job.one_step("step on 1 in parts", accumulation=3)
            runs[kind].alone = job.measure("predicted on 1")
    for name, ranks, status in (("two", 2, 1), ("four", 4, 0)):
        output = torchrun(Path(script.__file__), folder, ranks_by_node=[ranks], device=device, status=status)
        assert ("SIGKILL" in output) == bool(status), output
        reports = [torch.load(folder / f"rank {rank} of {ranks}.pt") for rank in range(ranks)]
        for kind, run in runs.items():
            setattr(run, name, [report[kind] for report in reports])
            if status:
                shutil.copytree(run.folder / "whole batches", run.folder / "as killed")
    return runs


@pytest.fixture(params=script.IN_DEPTH)
def run(request, runs):
    return runs[request.param]


def assert_same_fit(found, expected, job):
    """AdamW makes whole steps of a gradient that is only rounding, so the weights are compared together."""
    # A GPU's steps are in bfloat16.
    tolerance, first = 1e-5 if job.device.type == "cpu" else 0.02, job.model(0.0).state_dict()
    losses = [
        [value for entry in each["history"] for name, value in entry.items() if "loss" in name]
        for each in (found, expected)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=tolerance)
    ours, theirs = (
        torch.cat(
            [(each["weights"][name] - first[name]).flatten() for name, _ in job.model(0.0).named_parameters()]
        )
        for each in (found, expected)
    )
    assert (ours - theirs).norm() < tolerance**0.5 * theirs.norm()


def gradients_by_autograd(job):
    model = job.model(0.0).to(job.device)
    with hr.Loader(job.train, script.TRAIN_ROWS) as loader:
        (batch,) = loader
    if job.kind == "DLRM":
        binary_cross_entropy_with_logits(model(batch), batch["click"].float()).backward()
    else:
        next_item, bought = model.losses(batch)
        targets = job.raw("train").num_rows - script.TRAIN_ROWS
        (next_item / targets + 0.5 * bought / script.TRAIN_ROWS).backward()
    return {name: weight.grad.cpu() for name, weight in model.named_parameters()}


def test_one_checkpoint_gives_the_same_metrics_on_1_2_and_4_ranks(run):
    assert [metrics["rows"] for metrics in run.alone] == [VALID_ROWS, 2]
    for report in run.two + run.four:
        assert report["metrics"] == [pytest.approx(each, rel=1e-5, nan_ok=True) for each in run.alone]


@pytest.mark.parametrize("split", ["1", "1 in parts", "2", "2 in parts", "4", "4 in parts"])
def test_the_gradient_of_a_batch_is_the_same_however_it_is_split(run, device, split):
    # A GPU's steps are in bfloat16.
    tolerance, folder = 1e-5 if device.type == "cpu" else 0.05, run.folder / f"step on {split}"
    expected, moments = gradients_by_autograd(run.job), saved_group(folder, "adamw")
    found = {name: moments[f"mean/{name}"] / 0.1 for name in expected if f"mean/{name}" in moments}
    for name, squares in saved_group(folder, "tables").items():
        # Adagrad has kept only each row's squared length, of the gradient of the summed loss.
        lengths = (script.TRAIN_ROWS * expected.pop(name)).square().sum(1)
        torch.testing.assert_close(squares, 100 + lengths, rtol=tolerance, atol=0)
    assert found.keys() == expected.keys()
    found, expected = (torch.cat([each.flatten() for each in named.values()]) for named in (found, expected))
    assert (found - expected).norm() < tolerance * expected.norm()


def test_an_interrupted_job_ends_with_the_weights_of_one_left_alone(run, device):
    resumed, unbroken = run.two[0]["resumed"], run.two[0]["unbroken"]
    steps_per_epoch = -(-script.TRAIN_ROWS // script.BATCH_SIZE)
    saved_step = script.SAVES_BEFORE_FATE * script.SAVE_EVERY
    assert steps_per_epoch < saved_step < 2 * steps_per_epoch
    done = script.TRAIN_ROWS + (saved_step - steps_per_epoch) * script.BATCH_SIZE
    assert unbroken["rows"] == script.EPOCHS * script.TRAIN_ROWS
    assert resumed["rows"] == run.four[0]["resumed"]["rows"] == unbroken["rows"] - done
    if device.type == "cpu":
        assert resumed["history"] == unbroken["history"]
        for group in ("weights", "adamw", "tables", "average", "best"):
            found, expected = (saved_group(run.folder / name, group) for name in ("broken", "unbroken"))
            torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_job_goes_on_inside_an_epoch_with_more_ranks(run):
    found, expected = run.four[0]["resumed"]["history"], run.two[0]["unbroken"]["history"]
    assert found[0] == pytest.approx(expected[0], rel=0.02, abs=0.02)
    assert [entry["epoch"] for entry in found] == [1, 2, 3]
    loss = next(name for name in found[0] if name.startswith("train_"))
    assert found[-1][loss] == pytest.approx(expected[-1][loss], rel=0.05)
    assert found[-1][loss] < found[0][loss]


@pytest.mark.parametrize("kind", script.KINDS)
def test_what_two_ranks_began_ends_on_four_or_one_as_in_one_process(runs, kind):
    run = runs[kind]
    expected, on_four = run.job.fit_in_whole_batches(None), run.four[0]["whole batches"]
    saved = min((run.folder / "as killed").glob("checkpoint-*"))
    assert {file.name.split("-")[1] for file in saved.glob("*.safetensors")} == {"0", "1"}
    for found in (on_four, run.job.fit_in_whole_batches("as killed")):
        assert found["rows"] == 2 * script.TRAIN_ROWS
        assert_same_fit(found, expected, run.job)
    for report in run.four:
        torch.testing.assert_close(report["whole batches"]["weights"], on_four["weights"], rtol=0, atol=0)
    if kind == "Custom":
        assert [on_four["weights"][name].eq(1).all() for name in ("first", "unused")] == [False, True]


@pytest.mark.parametrize("kind", script.GRAPHED)
def test_ranks_that_replay_graphs_at_different_steps_train_as_without_them(runs, kind, device):
    run, (rows, batch_size) = runs[kind], script.GRAPHED[kind]
    steps = 2 * -(-rows // batch_size)
    first, second = (report["graphed"] for report in run.two)
    assert_same_fit(first, run.two[0]["launched"], run.job)
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    # The update is replayed in all but the first two steps, and the backward pass where the batch allows.
    replays = [sorted(each["replays"]) for each in (first, second)]
    # So is the tables' update, but only on a GPU, since the stand-in cannot record a Numba kernel.
    on_gpu = device.type == "cuda"
    for *of_others, of_update in replays:
        assert of_update == steps - 2
        assert steps / 2 < sum(of_others) <= (1 + on_gpu) * (steps - 2)
    assert first["replays"] != second["replays"]


def reports_of_four(runs):
    return [torch.load(runs["DLRM"].folder.parent / f"rank {rank} of 4.pt") for rank in range(4)]


def test_four_ranks_compute_the_families_without_steps_as_one_process_does(runs, device):
    expected = script.fit_without_steps(device)
    for report in reports_of_four(runs):
        assert report["without steps"] == {
            name: pytest.approx(each, rel=1e-3) for name, each in expected.items()
        }


@pytest.mark.parametrize(("name", "dtype"), [("pooled", torch.bfloat16), ("mixed", torch.float32)])
def test_every_rank_gathers_every_use_of_a_table(runs, device, name, dtype):
    parts = [script.table_gradients(rank, device)[name].expanded(torch.float32) for rank in range(4)]
    expected = [torch.cat(each) for each in zip(*parts, strict=True)]
    for report in reports_of_four(runs):
        assert report["gathered"].keys() == {"pooled", "mixed"}
        assert report["gathered"][name][0] == dtype
        torch.testing.assert_close(report["gathered"][name][1], expected, rtol=0, atol=0)


def test_a_rank_without_rows_changes_nothing(run):
    assert_same_fit(run.four[0]["three rows"], run.job.fit_three_rows(), run.job)


@pytest.mark.parametrize("ranks", [2, 4])
def test_predictions_are_the_same_on_any_number_of_ranks(run, ranks):
    found, expected = (pq.read_table(run.folder / f"predicted on {each}") for each in (ranks, 1))
    assert len(found) == script.TRAIN_ROWS
    *exact, scores = found.column_names
    assert found.select(exact).equals(expected.select(exact))
    np.testing.assert_allclose(found[scores].to_pylist(), expected[scores].to_pylist(), rtol=1e-5, atol=1e-5)
