from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

import headrace as hr

TRAIN = "train ranking logs.csv --epochs 1 --out run"


@pytest.fixture(autouse=True)
def logs(headrace, monkeypatch):
    monkeypatch.setattr("headrace.recipes.run.can_report", lambda: False)
    rows = [f"{row % 2},{row % 2},{row % 3},{row % 5},{row % 7},{row % 4 // 2}\n" for row in range(40)]
    Path("logs.csv").write_text('click,buy,a,b,c,"x,y"\n' + "".join(rows))


@pytest.mark.parametrize("labels", ["--label click --label buy", "--label click,buy", "--label 'Click, BUY'"])
def test_several_labels_are_all_predicted_and_none_is_a_feature(headrace, labels):
    assert headrace(f"{TRAIN} {labels}").status == 0
    assert set(hr.Recommender.load("run").model.schema.names) == {"a", "b", "c", "x,y"}
    assert headrace("predict run logs.csv --out scores").status == 0
    assert pq.read_table("scores").column_names == ["score", "score_click", "score_buy"]


def test_the_flags_of_targets_reach_the_model(headrace):
    assert headrace(f"{TRAIN} --label click --regression b,a --weight c --group buy").status == 0
    loaded = hr.Recommender.load("run")
    assert loaded.model.targets.columns == ("click", "b", "a", "c")
    assert {"group_auc_click", "rmse_a"} <= loaded.metrics["test"].keys()


def test_a_label_may_have_a_comma_in_its_name(headrace):
    assert headrace(f"{TRAIN} --label x,y").status == 0
    assert hr.Workflow.load("run/workflow").output_schema.tagged("target").names == ["x,y"]


def test_repeated_lists_of_columns_add_up(headrace):
    flags = "--label click --label click --ignore buy --ignore a --continuous b --continuous c --epochs 1"
    assert headrace(f"{TRAIN} {flags}").status == 0
    outputs = hr.Workflow.load("run/workflow").output_schema
    assert set(outputs.names) == {"b", "c", "x,y", "click"}
    assert outputs.tagged("continuous").names == ["b", "c"]
    assert headrace("predict run logs.csv --keep a --keep buy,b --out scores").status == 0
    assert pq.read_table("scores").column_names == ["a", "buy", "b", "score"]

    flags = "--session a --item b --time c --time click --features buy --features buy --width 8 --epochs 1"
    assert headrace(f"train next-item logs.csv {flags} --out next").status == 0
    assert set(hr.Workflow.load("next/workflow").input_schema.names) == {"a", "b", "c", "click", "buy"}


@pytest.mark.parametrize(
    ("line", "flag"),
    [
        (f"{TRAIN} --label click --test logs.csv --test other.csv", "--test"),
        (f"{TRAIN} --label click --epochs=2", "--epochs"),
        ("train ctr logs.csv --label click --out a --out b", "--out"),
        ("train next-item logs.csv --session a --session b --item c --out run", "--session"),
        ("predict run logs.csv --out top --exclude-seen --include-seen", "--exclude-seen/--include-seen"),
        ("inspect logs.csv --null-words a --null-words b", "--null-words"),
    ],
)
def test_any_other_flag_is_refused_with_two_values(headrace, line, flag):
    assert headrace(line) == (
        2,
        "",
        f"Error: {flag} is given more than once, but takes one value. Keep one.\n",
    )


def test_a_saved_index_is_a_column_only_if_a_flag_names_it(headrace):
    index = "__index_level_0__"
    pd.read_csv("logs.csv").sample(frac=1, random_state=0).to_parquet("logs.parquet")
    train = "train ranking logs.parquet --label click --epochs 1 --overwrite --out run"
    for flag, is_feature in (("", False), (f"--ignore {index}", False), (f"--continuous {index}", True)):
        assert headrace(f"{train} {flag}").status == 0
        assert (index in hr.Workflow.load("run/workflow").input_schema) == is_feature
    assert headrace(f"predict run logs.parquet --keep {index} --out scores").status == 0
    assert pq.read_table("scores")[index] == pq.read_table("logs.parquet")[index]


def test_a_file_that_is_opened_again_gives_its_warning_once(headrace):
    rows = [f"{'about 3' if row == 7 else row + 0.5},{['no', 'yes'][row % 2]}\n" for row in range(60)]
    Path("logs.csv").write_text("price,click\n" + "".join(rows))
    lines = headrace(f"{TRAIN} --label click").err.splitlines()
    assert any("'about 3'" in line for line in lines)
    assert len(lines) == len(set(lines))


def test_the_advice_for_a_word_among_fitted_integer_ids_works(headrace):
    assert headrace(f"{TRAIN} --label click --ignore buy --categorical a").status == 0
    Path("word.csv").write_text('a,b,c,"x,y"\n1,1,1,1\nguest,1,1,1\n')
    Path("empty.csv").write_text('a,b,c,"x,y"\n1,1,1,1\n,1,1,1\n')
    status, _, error = headrace("predict run word.csv --out word")
    assert status != 0
    assert "--null-words=guest" in error.split("Error:")[1]
    assert headrace("predict run word.csv --out word --null-words=guest").status == 0
    assert headrace("predict run empty.csv --out empty").status == 0
    assert pq.read_table("word") == pq.read_table("empty")
