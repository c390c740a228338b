import json
import tomllib
from pathlib import Path

import pytest

import headrace as hr

CONFIG = """
data = "events.csv"
user = "who"
item = "what"
time = "day"
split-at = 2024-05-04
model = "item-knn"
exclude_seen = true
sep = ";"
"""


@pytest.fixture(autouse=True)
def files(headrace):
    rows = [f"{user};i{(user + day) % 7};2024-05-0{day}" for user in range(20) for day in range(1, 6)]
    Path("events.csv").write_text("\n".join(["Who;what;day", *rows]))
    Path("mine.toml").write_text(CONFIG)


def saved(run):
    return tomllib.loads(Path(run, "run.toml").read_text()), json.loads(Path(run, "metrics.json").read_text())


def test_flags_win_and_run_toml_repeats_the_run(headrace, monkeypatch):
    assert headrace("train retrieval --config mine.toml --include-seen --seed 3 --out first").status == 0
    run, metrics = saved("first")
    expected = {
        "user": "Who",
        "model": "item-knn",
        "exclude_seen": False,
        "seed": 3,
        "split_at": "2024-05-04",
    }
    assert expected.items() <= run.items()
    monkeypatch.chdir("first")
    assert headrace("train retrieval --config run.toml --out ../second").status == 0
    assert saved("../second") == (run, metrics)
    assert hr.train_retrieval(config="run.toml").metrics == metrics


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("epoks = 3", "the key 'epoks', which `train retrieval` does not know. Did you mean 'epochs'?"),
        ("[training]\nepochs = 3", "outside any [table]"),
        ('resume = "no"', "must be true or false"),
        ('recipe = "ranking"', "is for `train ranking`"),
        ('give_again = ["items"]', "Give --items again"),
        ("epochs =", "mine.toml is not TOML"),
    ],
)
def test_a_mistake_in_the_file_is_named(headrace, line, message):
    Path("mine.toml").write_text(CONFIG + line)
    outcome = headrace("train retrieval --config mine.toml --out run")
    assert outcome.status == 2
    assert message in " ".join(outcome.err.split())


def test_what_neither_the_file_nor_the_flags_give_is_asked_for(headrace):
    assert "Missing option '--out'" in headrace("train retrieval --config mine.toml").err
    assert "cannot be read" in headrace("train retrieval --config none.toml --out run").err
