import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import headrace as hr
from headrace import ops
from headrace.recipes.ranking.synthetic import click_logs

SAMPLE = Path(__file__).parents[1] / "samples" / "recommender_v1"

LOGS = click_logs(5000)[0].append_column("seen", pa.array([["a", "b"], [], None, ["c"], ["a"]] * 1000))
UNLABELLED = LOGS.drop_columns("click")


def new_workflow():
    ids = ["user_id", "item_id", "seen"] >> ops.Categorify()
    numbers = ["price", "past_visits"] >> ops.LogOp() >> ops.Normalize()
    return hr.Workflow(ids + numbers + (["click"] >> ops.AddTags(["target"])))


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


@pytest.fixture(scope="module")
def recommender(device):
    raw = hr.Dataset(LOGS, device=device)
    workflow = new_workflow().fit(raw)
    model = hr.models.DLRM(workflow.output_schema, width=8, top_layers=[16], dropout=0.2)
    hr.Trainer(model, epochs=1, batch_size=500, device=device).fit(workflow.transform(raw))
    return hr.Recommender(workflow, model)


@pytest.fixture(scope="module")
def expected(recommender, device):
    """The scores by way of the loader."""
    features = recommender.workflow.transform(hr.Dataset(LOGS, device=device))
    with hr.Loader(features, 777) as loader, torch.no_grad():
        scores = torch.cat([recommender.model.eval()(batch) for batch in loader]).sigmoid().cpu().numpy()
    recommender.model.train()
    return scores


def test_predict_needs_no_label_and_returns_the_same_kind_of_frame(recommender, expected):
    assert_close(recommender.predict(UNLABELLED)["score"], expected)
    frame = UNLABELLED.to_pandas().iloc[[7, 3]]
    scores = recommender.predict(frame)
    assert isinstance(scores, pd.DataFrame)
    assert list(scores.index) == [7, 3]
    assert_close(scores["score"], expected[[7, 3]])
    assert recommender.predict(LOGS.slice(0, 0)).num_rows == 0
    assert recommender.model.training


def test_unseen_and_missing_values_get_a_probability(recommender):
    row = {"user_id": [1], "item_id": [None], "seen": [["z"]], "price": [float("inf")], "past_visits": [None]}
    assert 0 <= recommender.predict(pa.table(row))["score"][0].as_py() <= 1


def test_scores_stream_to_parquet_in_order_beside_raw_columns(recommender, expected, device, tmp_path):
    copies = 8
    pq.write_table(pa.concat_tables([UNLABELLED] * copies), tmp_path / "raw.parquet", row_group_size=3000)
    raw = hr.Dataset(tmp_path / "raw.parquet", device=device, memory_limit="16MB")
    keep = ["item_id", "platform", "user_id", "seen"]
    assert recommender.predict_to_parquet(raw, tmp_path / "scores", keep=keep).num_rows == raw.num_rows
    written = pq.read_table(tmp_path / "scores")
    assert written.column_names == [*keep, "score"]
    assert written.select(keep).to_pylist() == LOGS.select(keep).to_pylist() * copies
    assert_close(written["score"], np.tile(expected, copies))


def test_a_saved_folder_can_be_moved_and_loaded_on_any_device(recommender, expected, device, tmp_path):
    recommender.save(tmp_path / "run", metrics={"test": {"auc": float("nan")}})
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert json.loads((moved / "metrics.json").read_text()) == {"test": {"auc": None}}
    assert {path.suffix for path in moved.rglob("*.*")} == {".json", ".safetensors", ".parquet"}
    for place in {device, torch.device("cpu")}:
        loaded = hr.Recommender.load(moved, device=place)
        assert next(loaded.model.parameters()).device == place
        assert_close(loaded.predict(LOGS)["score"], expected)


def test_the_first_format_still_loads_and_gives_its_scores(device):
    known = pa.Table.from_pylist(json.loads((SAMPLE / "scored_rows.json").read_text()))
    assert_close(hr.Recommender.load(SAMPLE, device=device).predict(known)["score"], known["score"])


def test_a_next_item_model_of_the_first_format_gives_its_recommendations(device):
    sample = SAMPLE.with_name("next_item_v1")
    known = json.loads((sample / "recommended.json").read_text())
    top = hr.Recommender.load(sample, device=device).predict(pa.table(known["events"]), top_k=3).to_pydict()
    np.testing.assert_allclose(top.pop("scores"), known["top"].pop("scores"), atol=1e-4)
    assert top == known["top"]


def test_only_an_earlier_recommender_is_overwritten_and_only_on_request(recommender, tmp_path):
    recommender.save(tmp_path / "run", metrics={})
    with pytest.raises(hr.HeadraceError, match="already exists"):
        recommender.save(tmp_path / "run")
    recommender.save(tmp_path / "run", overwrite=True)
    assert not (tmp_path / "run" / "metrics.json").exists()

    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "config.json").write_text("precious")
    with pytest.raises(hr.HeadraceError, match="not overwritten"):
        recommender.save(tmp_path / "mine", overwrite=True)
    assert (tmp_path / "mine" / "config.json").read_text() == "precious"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mine", "run"]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("config.json", lambda data: data[:40], "config.json is missing or damaged"),
        ("config.json", lambda data: data.replace(b'"format": 1', b'"format": 2'), "newer Headrace"),
        ("config.json", lambda data: data.replace(b'"width": 4', b'"width": 5'), "size mismatch"),
        ("weights.safetensors", lambda data: data[:-10], "weights.safetensors is missing or damaged"),
    ],
)
def test_a_damaged_folder_is_refused(tmp_path, name, damage, message):
    file = shutil.copytree(SAMPLE, tmp_path / "run") / name
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(hr.HeadraceError, match=message):
        hr.Recommender.load(tmp_path / "run", device="cpu")


def test_mistakes_are_refused_before_anything_is_written(recommender, device, tmp_path):
    for table, keep, message in [
        (LOGS.drop_columns("price"), [], "no column 'price'"),
        (LOGS, ["usr_id"], "Did you mean 'user_id'"),
        (LOGS.append_column("score", LOGS["price"]), ["score"], "'score' cannot be kept"),
    ]:
        with pytest.raises(hr.HeadraceError, match=message):
            recommender.predict_to_parquet(hr.Dataset(table, device=device), tmp_path / "scores", keep=keep)
    assert not list(tmp_path.iterdir())


def test_the_workflow_must_be_the_models_own(recommender, device):
    with pytest.raises(hr.HeadraceError, match="not fitted"):
        hr.Recommender(new_workflow(), recommender.model)
    with pytest.raises(hr.HeadraceError, match="the workflow that the model was built from"):
        hr.Recommender(new_workflow().fit(hr.Dataset(LOGS.slice(0, 9), device=device)), recommender.model)


def test_a_module_of_the_users_own_predicts_but_is_not_saved(recommender, device, tmp_path):
    class ByPrice(torch.nn.Linear):
        def forward(self, batch):
            return batch["price"]

    own = hr.Recommender(recommender.workflow, ByPrice(1, 1).to(device))
    price = np.log1p(LOGS["price"].to_numpy())
    assert_close(
        own.predict(UNLABELLED)["score"], 1 / (1 + np.exp((price.mean() - price) / price.std(ddof=1)))
    )
    with pytest.raises(hr.HeadraceError, match="ByPrice is not one of Headrace's models"):
        own.save(tmp_path / "run")


def test_ids_that_were_text_are_found_when_they_come_as_integers(device, tmp_path):
    text = pa.table({"item": ["12", "7", "x", "7", "007"], "seen": [["7"], ["x", "12"], [], [], []]})
    workflow = hr.Workflow(["item", "seen"] >> ops.Categorify()).fit(text)
    recommender = hr.Recommender(workflow, hr.models.DLRM(workflow.output_schema).to(device))
    for copies in (1, 100):
        numbers = pa.table({"item": [7, 12, 8, None] * copies, "seen": [[12], [7, 8], [], None] * copies})
        expected = workflow.transform(numbers.cast(text.schema))
        assert expected["item"].to_pylist()[:4] == [3, 5, 2, 1]
        assert workflow.transform(numbers).equals(expected)
    raw, scores = hr.Dataset(numbers, device=device), recommender.predict(numbers.cast(text.schema))["score"]
    assert workflow.transform(raw).to_arrow().equals(expected)
    assert_close(recommender.predict(numbers)["score"], scores)
    assert_close(recommender.predict_to_parquet(raw, tmp_path).to_arrow()["score"], scores)
    assert workflow.partial_fit(raw).decode("item", [7]).tolist() == ["8"]
