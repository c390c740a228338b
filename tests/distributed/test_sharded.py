"""Tables sharded by TorchRec on real ranks, against the same work in one process without TorchRec."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

import headrace as hr
from headrace import ops
from headrace.recipes.ranking.synthetic import click_logs
from headrace.training.parallel.sharded_embedding import place_columns
from tests.distributed import sharded_job as job
from tests.distributed.launching import torchrun
from tests.models.ranking_rows import SCHEMA

RANKS = 2
FILE_ROWS = {"train": [100, 700, 0, 31, 370], "valid": [3, 198], "later": [300], "one row": [1]}
IDS = ["user_id", "item_id", "category", "platform", "seen"]
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def write_inputs(folder):
    rows = sum(map(sum, FILE_ROWS.values()))
    logs = click_logs(rows)[0].append_column("row", pa.array(range(rows)))
    items, start = logs["item_id"].to_pylist(), 0
    seen = [None if row % 11 == 0 else items[row : row + row % 5] for row in range(rows)]
    logs = logs.append_column("seen", pa.array(seen)).append_column("earlier", pa.array(seen[::-1]))
    for part, file_rows in FILE_ROWS.items():
        (folder / part).mkdir()
        for number, count in enumerate(file_rows):
            table, start = logs.slice(start, count), start + count
            if part == "later":
                table = table.set_column(0, "user_id", pa.array(np.arange(count) % 7))
            pq.write_table(table, folder / part / f"{number}.parquet")
    numbers = ["price", "past_visits"] >> ops.LogOp() >> ops.Normalize()
    ids = [[name, "earlier"] if name == "item_id" else name for name in IDS] >> ops.Categorify()
    history = ids["earlier"] >> ops.AddProperties({"history_of": "item_id"})
    workflow = hr.Workflow(ids[IDS] + history + numbers + (["click"] >> ops.AddTags(["target"])))
    workflow.fit(hr.Dataset(folder / "train", device="cpu")).save(folder / "workflow")
    workflow.partial_fit(hr.Dataset(folder / "later", device="cpu")).save(folder / "grown workflow")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    if not find_spec("torchrec"):
        pytest.skip("needs TorchRec")
    folder, alone = tmp_path_factory.mktemp("sharded"), {}
    write_inputs(folder)
    for kind in ("MMoE", "DCN", "DLRM"):
        trainer = job.trainer_for(folder, kind)
        alone[kind] = job.fit(trainer, folder)
        job.recommender_of(trainer, folder).save(folder / f"plain {kind}")
    job.leave_checkpoint(folder, "plain checkpoints")
    torchrun(Path(job.__file__), folder, ranks_by_node=[RANKS], device="cpu")
    reports = json.loads((folder / "reports.json").read_text())
    return SimpleNamespace(folder=folder, alone=alone, trainer=trainer, reports=reports)


def weights_in(folder):
    return load_file(folder / "weights.safetensors")


def test_each_column_is_on_one_rank(run):
    held = [report["columns"] for report in run.reports]
    assert all(held)
    assert sorted(name for names in held for name in names) == sorted(IDS)


@pytest.mark.parametrize("kind", ["DLRM", "DCN", "MMoE"])
def test_training_and_evaluation_agree_with_one_process(run, kind):
    trained, plain = weights_in(run.folder / f"sharded {kind}"), weights_in(run.folder / f"plain {kind}")
    torch.testing.assert_close(trained, plain, **CLOSE)
    table, untrained = "embedding.table.weight", job.trainer_for(run.folder, kind).model.state_dict()
    assert (trained[table] - untrained[table]).abs().max() > 0.01
    assert [report[kind] for report in run.reports] == [pytest.approx(run.alone[kind], rel=1e-4)] * RANKS


def test_small_steps_agree_with_replicated_tables_on_the_same_ranks(run):
    sharded, whole = (weights_in(run.folder / f"{name} in small steps") for name in ("sharded", "replicated"))
    torch.testing.assert_close(sharded, whole, **CLOSE)


def test_a_rank_without_rows_still_serves_its_columns(run):
    expected = run.trainer.evaluate(job.features(run.folder, "valid").slice(0, 1))["logloss"]
    assert [report["one row"] for report in run.reports] == pytest.approx([expected] * RANKS, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "part"), [("scores", "train"), ("loaded scores", "train"), ("one score", "one row")]
)
def test_every_row_is_scored_once_as_in_one_process(run, name, part):
    raw, written = pq.read_table(run.folder / part), pq.read_table(run.folder / name)
    assert written["row"].to_pylist() == raw["row"].to_pylist()
    for saved in ("plain DLRM", "sharded DLRM"):
        expected = hr.Recommender.load(run.folder / saved, device="cpu").predict(raw)["score"]
        np.testing.assert_allclose(written["score"], expected, **CLOSE)


def test_a_model_that_the_user_sharded_predicts_too(run):
    workflow = hr.Workflow.load(run.folder / "workflow")
    whole = hr.Recommender(workflow, job.OwnModel(workflow.output_schema))
    expected = whole.predict(pq.read_table(run.folder / "train"))["score"]
    np.testing.assert_allclose(pq.read_table(run.folder / "own scores")["score"], expected, **CLOSE)


def test_checkpoints_pass_between_world_sizes_and_layouts(run):
    trainer, metrics = job.resume(run.folder, "sharded checkpoints")
    unbroken = weights_in(run.folder / "plain DLRM")
    torch.testing.assert_close(dict(trainer.model.state_dict()), unbroken, **CLOSE)
    torch.testing.assert_close(weights_in(run.folder / "resumed"), unbroken, **CLOSE)
    expected = pytest.approx(
        run.alone["DLRM"] | {"rows trained": 1201 * (job.EPOCHS - job.SAVE_AT_STEP)}, rel=1e-4
    )
    assert [metrics, *(report["resumed"] for report in run.reports)] == [expected] * (1 + RANKS)


def test_growing_keeps_known_ids_and_training_goes_on(run):
    before, after = (
        hr.Recommender.load(run.folder / name, device="cpu") for name in ("sharded DLRM", "grown")
    )
    assert after.model.schema["user_id"].cardinality == before.model.schema["user_id"].cardinality + 7
    with hr.Loader(job.features(run.folder, "train"), 2000) as loader:
        (batch,) = loader
    torch.testing.assert_close(after.model(batch), before.model(batch))
    assert 0 < run.reports[0]["grown"]["logloss"] < 0.7


def test_a_table_on_the_meta_device_is_drawn_alike_at_any_world_size(run):
    alone = job.trainer_for(run.folder, table_device="meta", shard_tables=True).model.state_dict()
    torch.testing.assert_close(weights_in(run.folder / "drawn"), dict(alone))
    assert alone["embedding.table.weight"][:, :-1].std() == pytest.approx(0.03, rel=0.2)


def test_no_rank_holds_the_whole_table(run):
    whole = job.LARGE_COLUMNS * job.LARGE_IDS * (job.LARGE_WIDTH + 1) * 4
    peaks = [peak for report in run.reports for peak in report["memory"].values()]
    assert 0.5 * whole / RANKS < min(peaks) <= max(peaks) < 0.85 * whole


def test_accumulation_is_refused(run):
    assert "Leave out accumulation=2" in run.reports[0]["accumulation"]


def test_ranks_share_the_columns_and_then_the_rows():
    sizes = {"a": 90, "b": 50, "c": 40, "d": 3, "e": 2, "f": 1}
    schema = hr.Schema(hr.ColumnSchema(name, pa.int32(), {"categorical"}, ids) for name, ids in sizes.items())
    owners = place_columns(hr.models.DLRM(schema).embedding.shape, 2)
    assert owners == {"a": 0, "b": 1, "c": 1, "d": 0, "e": 1, "f": 0}


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchrec.distributed", None)
    with pytest.raises(hr.HeadraceError, match=r"headrace\[torchrec\]"):
        hr.Trainer(hr.models.DLRM(SCHEMA), device="cpu", shard_tables=True)


def test_only_ranking_models_are_sharded():
    with pytest.raises(hr.HeadraceError, match="not for Linear"):
        hr.Trainer(torch.nn.Linear(1, 1), device="cpu", shard_tables=True)
