import json
import logging
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch

import headrace as hr
from headrace.cli.app import app
from headrace.recipes.next_item.synthetic import browsing_events
from headrace.recipes.ranking.synthetic import click_logs
from tests.distributed.launching import torchrun
from tests.recipes.unlike_arguments_job import of_positives

LOGS = click_logs(400)[0]
EVENTS = browsing_events(40, items=20)
COLUMNS = {"session": "session_id", "item": "item_id", "time": "time"}


def assert_same_model(found, expected):
    # A GPU adds in no fixed order, and Adam makes a whole step of a gradient that is only rounding.
    on_gpu = next(found.model.parameters()).is_cuda
    close = {"rtol": 0, "atol": 0.02} if on_gpu else {}
    torch.testing.assert_close(found.model.state_dict(), expected.model.state_dict(), equal_nan=True, **close)
    assert found.model.schema == expected.model.schema
    assert found.metrics["test"] == pytest.approx(expected.metrics["test"], abs=0.06 if on_gpu else 1e-5)


def test_the_function_and_the_command_give_the_same_ranking_model(device):
    pyarrow.csv.write_csv(LOGS, "logs.csv")
    flags = f"--label click --ignore platform,user_id --model dcn --epochs 2 --seed 3 --device {device}"
    app(f"train ranking logs.csv {flags} --sep , --out command".split(), standalone_mode=False)
    arguments = {"ignore": ["platform", "user_id"], "model": "dcn", "epochs": 2, "seed": 3, "sep": ","}
    trained = hr.train_ranking("logs.csv", label="click", device=device, out=Path("function"), **arguments)
    assert trained.metrics == json.loads(Path("function/metrics.json").read_text())
    expected = hr.Recommender.load("command", device=device)
    assert_same_model(trained, expected)
    assert trained.predict(LOGS) == hr.Recommender.load("function", device=device).predict(LOGS)


def test_the_function_and_the_command_give_the_same_next_item_model(device):
    items = pa.table({"item_id": [f"sku-{each:04d}" for each in range(20)], "tags": ["a|b", "b"] * 10})
    pq.write_table(EVENTS, "events.parquet")
    pq.write_table(items, "items.parquet")
    flags = "--session session_id --item item_id --time time --items items.parquet --multi-valued tags"
    line = f"train next-item events.parquet {flags} --width 8 --epochs 2 --device {device} --out command"
    app(line.split(), standalone_mode=False)
    arguments = {"items": items.to_pandas(), "multi_valued": "tags", "width": 8, "epochs": 2}
    trained = hr.train_next_item(EVENTS, **COLUMNS, **arguments, device=device)
    expected = hr.Recommender.load("command", device=device)
    assert_same_model(trained, expected)


def test_every_kind_of_input_gives_the_same_model_and_nothing_is_written_or_printed(device, capsys, caplog):
    words = LOGS.set_column(6, "click", pa.array(["no", "yes"]).take(LOGS["click"]))
    pq.write_table(words[:150], "a.parquet")
    pq.write_table(words[150:320], "b.parquet")
    pq.write_table(words[320:360], "valid.parquet")
    before = sorted(Path().iterdir())
    with caplog.at_level(logging.INFO, "headrace"):
        expected = hr.train_ranking(LOGS, label="click", epochs=1, device=device)
    assert "Training on 320 rows" in caplog.text
    for data, valid, test in [
        (["a.parquet", Path("b.parquet")], LOGS[320:360].to_pandas(), hr.Dataset(words[360:])),
        (hr.Dataset(words[:320], device="cpu"), Path("valid.parquet"), words[360:]),
    ]:
        found = hr.train_ranking(data, valid=valid, test=test, label=["click"], epochs=1, device=device)
        assert_same_model(found, expected)
    assert sorted(Path().iterdir()) == before
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"label": None}, "with label="),
        ({"ignore": "prize"}, "no column 'prize' in the frame given as data, but ignore= names it"),
        ({"ignore": [3]}, "ignore= must name columns"),
        ({"label": ["click", "platform"]}, "label 'platform' must be 0 or 1"),
        ({"dtypes": {"prize": "float32"}}, "no column 'prize'.*dtypes= names it"),
        ({"model": "wide"}, "model= must be one of 'dlrm', 'dcn'"),
        ({"preset": "avazu"}, "preset= must be one of 'criteo'"),
        ({"epochs": 0}, "epochs must be a whole number"),
        ({"epoch": 1}, "no argument 'epoch'"),
        ({"sep": ";"}, "sep.* not to a frame"),
        ({"resume": True}, "resume= needs the out="),
        ({"test": LOGS.drop_columns("price")}, "no column 'price' in the frame given as test"),
    ],
)
def test_a_mistake_is_explained_in_the_terms_of_python(arguments, message):
    with pytest.raises(hr.HeadraceError, match=message):
        hr.train_ranking(LOGS, **{"label": "click"} | arguments)


def test_each_input_takes_the_dtypes_of_its_own_columns(device):
    Path("events.csv").write_text("s,i\n" + "".join(f"{row // 5},{row % 3}\n" for row in range(50)))
    Path("items.csv").write_text("i,size\n0,1.5\n1,1.5\n2,2.5\n")
    arguments = {"items": "items.csv", "dtypes": {"s": "string", "size": "string"}, "width": 8, "epochs": 1}
    trained = hr.train_next_item("events.csv", session="s", item="i", device=device, **arguments)
    assert trained.workflow.input_schema["s"].dtype == pa.string()
    assert trained.model.items.table_schema.tagged("categorical").names == ["size"]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_ranks_with_unlike_arguments_all_stop_and_name_the_argument(device, tmp_path):
    torchrun(Path(__file__).with_name("unlike_arguments_job.py"), tmp_path, ranks_by_node=[2], device=device)
    first, second = (json.loads(Path(f"{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    assert first.pop("ranking")["rows"] == 20, "unlike budgets are ordinary"
    assert first.pop("positives") == pytest.approx(of_positives(), rel=1e-4)
    assert first.pop("next")["rows"] > 0
    assert "'price' is 1e+300 in row 160" in first.pop("huge")
    for argument, message in first.items():
        assert f"different arguments: {argument} is " in message


def test_a_run_that_was_interrupted_resumes_to_the_same_model(device, monkeypatch, caplog):
    def train(**more):
        return hr.train_next_item(EVENTS, **COLUMNS, width=8, epochs=2, device=device, **more)

    def interrupted(*arguments, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(hr.Trainer, "evaluate", interrupted)
        with pytest.raises(KeyboardInterrupt):
            train(out="run")
    with pytest.raises(hr.HeadraceError, match="Go on with resume=, or start afresh with overwrite="):
        train(out="run")
    with caplog.at_level(logging.INFO, "headrace"):
        assert_same_model(train(out="run", resume=True), train())
    assert "Resuming after step" in caplog.text
    assert [path.name for path in Path().iterdir()] == ["run"]
