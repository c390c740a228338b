"""`headrace update`: its folders, a kill, two at once, and several ranks."""

import json
import signal
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch

import headrace as hr
from headrace.inference.storage import recommender_version
from tests.distributed.launching import run_python, torchrun
from tests.update.logs import day, days, trained

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
SAMPLE = HERE.parent / "samples" / "updatable_v1"


@pytest.fixture
def folder():
    trained("popularity", torch.device("cpu")).save("model")
    for number in (1, 2):
        pyarrow.csv.write_csv(day(number), f"day{number}.csv")
    return Path("model")


def rows_learnt(folder):
    return hr.Recommender.load(folder, device="cpu").parts["ledger"]["rows"].to_pylist()


def test_a_folder_is_updated_in_place_or_into_another(folder, headrace):
    assert "New ids: 4 in 'item'" in headrace("update model day1.csv --out ./model/").out
    version = recommender_version("model")
    assert headrace("update model day2.csv --out other").status == 0
    assert (rows_learnt("model"), rows_learnt("other")) == ([480] * 2, [480] * 3)
    assert json.loads(Path("other/metrics.json").read_text())["update"]["rows"] == 480

    pq.write_table(day(1), "renamed.parquet")
    pq.write_table(days(1, 2), "both.parquet")
    for line, advice in {
        "model renamed.parquet --out model": "--force",
        "model both.parquet --out model": "--skip-old",
        "model day2.csv --out other": "--overwrite",
        "nowhere day2.csv --out nowhere": "is not a saved recommender",
    }.items():
        refused = headrace(f"update {line}")
        assert refused.status == 2
        assert advice in " ".join(refused.err.split())
    assert recommender_version("model") == version
    assert headrace("update model both.parquet --out model --skip-old").status == 0
    assert Path("model/weights.safetensors").read_bytes() == Path("other/weights.safetensors").read_bytes()
    assert not list(Path().glob(".*"))


def test_a_kill_leaves_the_old_model_and_a_waiting_update_builds_on_the_one_before_it(folder, headrace):
    version, job = recommender_version(folder), HERE / "update_job.py"
    run_python([job, "killed"], device="cpu", status=-signal.SIGKILL)
    assert list(Path().glob(".model.unfinished-*/weights.safetensors"))
    assert recommender_version(folder) == version
    assert rows_learnt(folder) == [480]

    run_python([job, "first"], [job, "second"], device="cpu")
    assert rows_learnt(folder) == [480] * 3
    assert not list(Path().glob(".*"))


def test_a_model_that_is_saved_during_an_update_is_not_replaced(folder, headrace, monkeypatch):
    def fit(trainer, rows):
        trained("ease", torch.device("cpu")).save(folder, overwrite=True)
        return {"rows": 0}

    trained("ease", torch.device("cpu"))
    monkeypatch.setattr(hr.Trainer, "fit", fit)
    assert "Another model was saved" in headrace("update model day1.csv --out model").err
    assert isinstance(hr.Recommender.load(folder).model, hr.models.EASE)


def test_two_ranks_update_as_one_process_does(device):
    kinds = ["ranking", "next-item", "two-tower", "ease"]
    pq.write_table(day(1), "day1.parquet")
    for kind in kinds:
        trained(kind, device).save(kind)
    torchrun(HERE / "update_job.py", "ranks", *kinds, ranks_by_node=[2], device=device)
    for kind in kinds:
        alone, together = (
            trained(kind, device).update("day1.parquet"),
            hr.Recommender.load(kind, device=device),
        )
        assert together.workflow.transform(day(1)).equals(alone.workflow.transform(day(1)))
        assert together.parts["ledger"].equals(alone.parts["ledger"])
        if kind == "ease":
            torch.testing.assert_close(together.model.state_dict(), alone.model.state_dict())
        else:
            loss = "train_logloss" if kind == "ranking" else "train_loss"
            # The ranks draw other dropout, and the ranking model's loss is near 0.
            expected = pytest.approx(alone.metrics["update"][loss], rel=0.2, abs=0.03)
            assert together.metrics["update"][loss] == expected


@pytest.mark.parametrize("kind", ["ranking", "ease"])
def test_the_saved_sample_knows_its_data_and_is_updated(kind):
    old = hr.Recommender.load(SAMPLE / kind, device="cpu")
    rows = pq.read_table(SAMPLE / "rows.parquet")
    with pytest.raises(hr.HeadraceError, match="already learnt from the 40 rows"):
        old.update(rows[80:120])
    with pytest.raises(hr.HeadraceError, match=r"already learnt from some|are older"):
        old.update(rows[100:])
    assert old.update(rows[120:]).parts["ledger"]["rows"].to_pylist()[1:] == [40, 40]
