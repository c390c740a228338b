import json
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import headrace as hr
from headrace import ops
from headrace.recipes.ranking.synthetic import click_logs
from tests.ops import own_code


def metrics_in(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def test_train_predict_and_transform(headrace, device):
    logs, probability = click_logs(10_000)
    pyarrow.csv.write_csv(logs, "logs.csv")
    trained = headrace("train ctr logs.csv --label click --ignore platform --out run")
    assert trained.status == 0, trained.err
    for role in ("user_id +int64 +categorical", "price +double +continuous", "platform +string +ignore"):
        assert re.search(role, trained.out)
    assert f"8,000 rows, on {device}" in trained.out
    assert all(line.startswith("Epoch ") for line in trained.err.splitlines())

    pyarrow.csv.write_csv(logs.drop_columns(["click", "platform"]), "new.csv")
    assert headrace("predict run new.csv --keep user_id,item_id --out scores").status == 0
    scores = pq.read_table("scores")
    assert scores.drop_columns("score").to_pydict() == logs.select(["user_id", "item_id"]).to_pydict()
    labels, scores = logs["click"].to_numpy(), scores["score"].to_numpy().astype(float)
    for part, rows in {"valid": slice(8000, 9000), "test": slice(9000, None)}.items():
        auc, loss = roc_auc_score(labels[rows], scores[rows]), log_loss(labels[rows], scores[rows])
        assert metrics_in("run")[part] == pytest.approx({"rows": 1000, "auc": auc, "logloss": loss}, abs=1e-4)
        assert auc > roc_auc_score(labels[rows], probability[rows]) - 0.1

    assert headrace("transform run logs.csv --out features").status == 0
    price = pq.read_table("features")["price"].to_numpy()
    assert abs(price[:8000].mean()) < 1e-5 < abs(price.mean()), "only the training rows are fitted"


def test_held_out_files_and_new_rows_are_read_in_the_types_of_the_training_data(headrace):
    Path("train.csv").write_text("1,12,3\n0,ab,4\n" * 50)
    Path("digits.csv").write_text("1,12,2.5\n1,34,\n")
    options = "--names y,code,n --epochs 1 --label y --continuous n"
    trained = headrace(f"train ctr train.csv {options} --valid digits.csv --test digits.csv --out run")
    assert "Training on 100 rows" in trained.out
    assert metrics_in("run")["test"]["rows"] == 2
    assert metrics_in("run")["test"]["auc"] is None
    assert headrace("transform run/workflow digits.csv --names y,code,n --out features").status == 0
    assert pq.read_table("features")["code"].to_pylist() == [3, 2]
    assert headrace("predict run digits.csv --names y,code,n --out features --overwrite").status == 0
    assert pq.read_table("features").column_names == ["score"]


def test_the_criteo_preset_reads_ids_as_text_with_or_without_the_label(headrace):
    rows = ["\t".join([""] + ["-1"] * 12 + [code] * 25 + [""]) for code in ("12345678", "12345679")]
    Path("day").write_text("".join(f"{label}\t{row}\n" for label, row in enumerate(rows)) * 20)
    Path("new").write_text("\n".join(rows) + "\n")
    assert headrace("train ctr day --preset criteo --ignore C2 --epochs 1 --out run").status == 0
    inputs = hr.Workflow.load("run/workflow").input_schema
    assert inputs["C1"].dtype == pa.string()
    assert "C2" not in inputs
    assert headrace("predict run new --preset criteo --out scores").status == 0
    assert pq.read_table("scores").num_rows == 2
    assert "new has no label" in headrace("train ctr new --preset criteo --out other").err


def test_criteo_from_raw_logs_to_predictions(headrace, public_data):
    criteo = public_data / "criteo"
    assert headrace(f"train ctr '{criteo}/sample.train' --preset criteo --out run").status == 0
    assert metrics_in("run")["test"]["auc"] >= 0.73
    assert headrace(f"predict run '{criteo}/sample.test' --preset criteo --out scores").status == 0
    scores = pq.read_table("scores")["score"].to_numpy()
    assert len(scores) == 10_000
    assert np.all((scores > 0) & (scores < 1))

    # The same rows with commas, a header and CRLF give the same features.
    assert headrace(f"transform run '{criteo}/sample.train' --preset criteo --out from_tabs").status == 0
    assert headrace(f"transform run '{criteo}/train.tiny.csv' --preset criteo --out from_commas").status == 0
    from_commas = pq.read_table("from_commas")
    assert from_commas.shape == (1999, 39)
    assert from_commas.equals(pq.read_table("from_tabs").select(from_commas.column_names).slice(0, 1999))


def test_demo_says_that_it_is_synthetic_and_leaves_nothing(headrace, monkeypatch):
    monkeypatch.setattr("headrace.cli.demo._ROWS", 500)
    monkeypatch.setattr("headrace.cli.demo._SESSIONS", 100)
    monkeypatch.setattr("headrace.cli.demo._USERS", 60)
    outcome = headrace("demo")
    assert outcome.status == 0
    assert "synthetic" in outcome.out
    assert all(shown in outcome.out for shown in ("AUC", "NDCG@10", "sku-", "two-tower", "music-3"))
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train ctr absent.csv --label y --out new", "absent.csv does not exist"),
        ("train ctr logs.csv --out new", "--label"),
        ("train ctr logs.csv --label yy --out new", "no column 'yy' in logs.csv.*Did you mean 'y'"),
        ("train ctr logs.csv --label y --categorical nope --out new", "no column 'nope'.*--categorical"),
        ("train ctr logs.csv --label stars --out new", "'stars' must be 0 or 1.*row 20 of logs.csv it is 5"),
        ("train ctr logs.csv --label gaps --out new", "row 20 of logs.csv it is empty"),
        ("train ctr logs.csv --label item --out new", "'item' must be 0 or 1"),
        ("train ctr logs.csv --label late --out new", "is 0 in all 16 training rows"),
        ("train ctr logs.csv --label y --test short.csv --out new", "no column 'item' in short.csv"),
        ("train ctr logs.csv --label y --test words.csv --out new", "words.csv.*'many'"),
        ("train ctr short.csv --label y --out new", "short.csv has 1 rows, too few"),
        ("train ctr logs.csv --preset criteo --out new", "5 fields, but Criteo's logs have 40"),
        ("train ctr logs.csv --label y --device cuda:99 --out new", "was asked for"),
        ("train ctr logs.csv --label y --memory-limit lots --out new", "not a size"),
        ("train ctr logs.csv --label y --out taken", "taken already exists"),
        ("train ctr logs.csv --label y --out taken --overwrite", "holds notes.txt"),
        ("train ctr logs.csv --label y --out logs.csv/new", "not a writable folder"),
        ("predict absent logs.csv --out new", "absent is not a saved recommender"),
        ("predict absent logs.csv --out taken", "taken already exists"),
        ("transform unfitted logs.csv --out new", "not fitted"),
        ("transform taken logs.csv --out new", "taken is not a saved workflow"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(headrace, line, message):
    Path("logs.csv").write_text(
        "y,stars,gaps,late,item\n" + "0,0,0,0,a\n1,1,1,0,b\n" * 9 + "0,0,0,1,a\n1,5,,1,b\n"
    )
    Path("short.csv").write_text("y,stars,gaps,late\n1,1,1,1\n")
    Path("words.csv").write_text("y,stars,gaps,late,item\n1,many,1,1,a\n")
    Path("taken").mkdir()
    Path("taken/notes.txt").write_text("precious")
    hr.Workflow(["item"] >> ops.Categorify()).save("unfitted")

    def everything():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    before = everything()
    status, out, err = headrace(line)
    assert (status, out) == (2, "")
    assert re.fullmatch(f"Error: .*{message}.*\n", err)
    assert everything() == before


@pytest.mark.slow
def test_help_answers_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "headrace", "--help"]
    source = {"PYTHONPATH": str(Path(hr.__file__).parents[1])}
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | source, check=True)
    assert "predict" in done.stdout
    assert not re.search(r"\| +(torch|pyarrow|numba)$", done.stderr, re.MULTILINE)


@pytest.mark.parametrize("function", [own_code.plus_one, lambda column: column + 1])
def test_a_workflows_own_code_is_used_only_if_allowed(headrace, function):
    table = pa.table({"x": [1, 2], "click": [0, 1]})
    pq.write_table(table, "rows.parquet")
    graph = (["x"] >> ops.LambdaOp(function) >> ops.Categorify()) + (["click"] >> ops.AddTags("target"))
    workflow = hr.Workflow(graph).fit(table)
    hr.Recommender(workflow, hr.models.DLRM(workflow.output_schema, width=4)).save("run")
    for command in ("transform", "predict"):
        refused = headrace(f"{command} run rows.parquet --out {command}")
        assert (refused.status, "--allow-imports" in refused.err) == (2, True)
        assert headrace(f"{command} run rows.parquet --out {command} --allow-imports").status == 0
    assert pq.read_table("transform")["x"].to_pylist() == [3, 4]
    assert pq.read_table("predict").num_rows == 2


def test_predict_reads_text_as_training_did_and_warns_of_unseen_ids(headrace):
    rows = "".join(f"u{row % 7};{row % 3}.{row % 2 * 5}00;{row % 2}\n" for row in range(200))
    Path("train.csv").write_text(f"user;price;click\nu1;1.234,5;1\n{rows}".replace(";0.", ";3."))
    Path("new.csv").write_text("user;price\n" + "nobody;2.500\n" * 20)
    headrace("train ctr train.csv --label click --continuous price --epochs 1 --out run")
    with warnings.catch_warnings():
        warnings.simplefilter("default")
        shown = headrace("predict run new.csv --keep price --out scores")
    assert pq.read_table("scores")["price"].to_pylist() == [2500] * 20
    assert "Warning: Many ids were not seen in training: 'user' (100%)." in shown.err
