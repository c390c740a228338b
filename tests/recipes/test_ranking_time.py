"""`train_ranking` with a time: splits in its order, and features of each row's past."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace.errors import HeadraceError
from headrace.recipes.ranking import recipe
from headrace.recipes.ranking.later_rows import labelled_rows
from headrace.recipes.ranking.negatives import EVENT
from headrace.recipes.ranking.splits import split_by_times
from headrace.recipes.ranking.time_features import HISTORY_LENGTH
from headrace.recipes.splits import Split

KEYS = {"user": "who", "item": "what", "time": "when"}
QUICK = {"epochs": 2, "search": False, "batch_size": 128}
CUT = 700
SAMPLE = Path(__file__).parents[1] / "samples" / "ranking_log_v1"


def impressions(rows=2000, seed=0):
    """Rows out of order, with ties. Each item is liked in every other season, by a phase of its own."""
    random = np.random.default_rng(seed)
    when, item = random.integers(800, size=rows), random.integers(6, size=rows)
    is_in_season = (when + 37 * item) // 110 % 2 == 0
    click = random.random(rows) < np.where(is_in_season, 0.9, 0.1)
    return pa.table({"who": random.integers(30, size=rows), "what": item, "when": when, "click": click * 1})


LOG = impressions()


def train_and_keep_rows(log, **arguments):
    """The recommender, and the raw and the encoded rows of each part."""
    kept = []
    with pytest.MonkeyPatch.context() as patch:
        finish = recipe._train_and_finish
        patch.setattr(recipe, "_train_and_finish", lambda *given: kept.extend(given[1:3]) or finish(*given))
        trained = hr.train_ranking(log, **KEYS, **QUICK | arguments)
    raw = [part.dataset.to_arrow() for part in kept[0].splits]
    return trained, raw, [getattr(kept[1], part).to_arrow() for part in ("train", "valid", "test")]


@pytest.fixture(scope="module")
def at_cut():
    return train_and_keep_rows(LOG, label="click", split_at=CUT, device="cpu")


def check_is_past(raw, encoded, label, *, counts_all):
    """Compare with a plain loop. Counts are standardised logarithms."""
    raw, encoded = pa.concat_tables(raw).to_pydict(), pa.concat_tables(encoded).to_pydict()
    who, what, when, positive = (np.array(raw[name]) for name in ("who", "what", "when", label))
    ids, order = np.array(encoded["what"]), np.argsort(when, kind="stable")
    counts = []
    for row in range(len(who)):
        earlier = when < when[row]
        counts.append(
            (earlier & (when >= when[row] - 20) & (what == what[row]) & (positive | counts_all)).sum()
        )
        liked = order[(earlier & (who == who[row]) & (positive == 1))[order]]
        assert encoded["what_history"][row] == ids[liked[-HISTORY_LENGTH:]].tolist()
    assert np.corrcoef(np.log1p(counts), encoded[f"what_{label}_count_20"])[0, 1] > 1 - 1e-6


def test_rows_of_every_part_get_their_true_past(at_cut):
    trained, (train, valid, test), encoded = at_cut
    assert pc.max(train["when"]).as_py() < pc.min(valid["when"]).as_py()
    assert pc.max(valid["when"]).as_py() < CUT == pc.min(test["when"]).as_py()
    assert len(train) + len(valid) + len(test) == len(LOG)
    check_is_past((train, valid, test), encoded, "click", counts_all=True)
    assert trained.metrics["test"]["auc"] > 0.7


def test_sampled_negatives_are_in_nobodys_past(device):
    positives = impressions(500).drop_columns("click")
    _, raw, encoded = train_and_keep_rows(positives, negatives=2, device=device)
    assert sum(map(len, raw)) == 1500
    check_is_past(raw, encoded, EVENT, counts_all=False)


def test_nothing_that_is_saved_depends_on_rows_after_the_cut(at_cut):
    later = impressions(300, seed=1).to_pydict() | {"when": [CUT] * 300, "what": [99] * 300}
    other = pa.concat_tables([LOG.filter(pc.field("when") < CUT), pa.table(later)])
    again = hr.train_ranking(other, **KEYS, **QUICK, label="click", split_at=CUT, device="cpu")
    rows = at_cut[1][2].drop_columns("click")
    assert again.predict(rows).equals(at_cut[0].predict(rows))


def test_one_later_row_gets_the_value_that_training_gave_it(at_cut, device, tmp_path):
    trained, raw, encoded = at_cut
    trained.save(tmp_path / "model")
    loaded = hr.Recommender.load(tmp_path / "model", device=device)
    firsts = np.flatnonzero(raw[2]["when"].to_numpy() == CUT)
    for part, row in [(2, firsts[0]), (1, 5), (0, 300)]:
        found = loaded.workflow.transform(raw[part].slice(row, 1).drop_columns("click"))
        for name, value in found.to_pylist()[0].items():
            assert value == pytest.approx(encoded[part][name][row].as_py(), abs=1e-5, nan_ok=True), name
    metrics = pytest.importorskip("sklearn.metrics")
    loss = metrics.log_loss(raw[2]["click"], loaded.predict(raw[2])["score"])
    assert loss == pytest.approx(trained.metrics["test"]["logloss"], rel=1e-4)


def test_an_interrupted_run_with_negatives_resumes_to_the_same_model(monkeypatch, caplog):
    def train(**more):
        return hr.train_ranking(
            LOG.slice(0, 200).drop_columns("click"), **KEYS, **QUICK, negatives=1, device="cpu", **more
        )

    with monkeypatch.context() as patch:
        patch.setattr(hr.Trainer, "evaluate", None)
        with pytest.raises(TypeError):
            train(out="run")
    with caplog.at_level("INFO"):
        resumed = train(out="run", resume=True)
    assert "Resuming after step" in caplog.text
    assert resumed.predict(LOG.drop_columns("click")).equals(train().predict(LOG.drop_columns("click")))


def test_a_model_of_the_first_format_scores_and_samples_as_it_did():
    """It has joined tables, negatives and features of the past."""
    loaded = hr.Recommender.load(SAMPLE / "model", device="cpu")
    expected = pq.read_table(SAMPLE / "expected.parquet")
    rows = labelled_rows(
        loaded, Split(hr.Dataset(expected.filter(expected[EVENT]).select(KEYS.values())), "log")
    )
    assert rows.dataset.to_arrow()["what"].equals(expected["what"])
    np.testing.assert_allclose(loaded.predict(expected)["score"], expected["score"], atol=1e-5)


def test_the_command_takes_times_as_text_and_saves_the_latest_events(headrace):
    days = np.datetime64("2024-01-01") + LOG["when"].to_numpy()[:400]
    log = LOG.slice(0, 400).set_column(2, "when", pa.array([f"{day}T09:00:00Z" for day in days]))
    hr.Dataset(log).to_parquet("log")
    flags = "--label click --user who --item what --time when --epochs 1 --no-search"
    outcome = headrace(f"train ranking log {flags} --out model")
    assert outcome.status == 0, outcome.err
    assert "with the windows 30d and 180d" in outcome.out
    pyarrow.csv.write_csv(log.slice(100, 50).drop_columns("click"), "some.csv")
    assert headrace("predict model some.csv --out scores").status == 0
    row = pa.table({"who": [3], "what": [1], "when": ["2030-01-01T00:00:00Z"]})
    history = hr.Recommender.load("model").workflow.transform(row)["what_history"][0]
    assert len(history) == len(log.filter((pc.field("who") == 3) & (pc.field("click") == 1)))


@pytest.mark.parametrize(
    ("times", "sizes"),
    [
        (list(range(100, 0, -1)), [80, 10, 10]),
        ([1] * 5 + [2] * 5 + [3] * 90, [5, 5, 90]),
        ([3, None, 2, 1], [1] * 3),
    ],
)
def test_the_latest_tenths_are_held_out_and_ties_stay_together(times, sizes, device):
    splits = split_by_times(Split(hr.Dataset(pa.table({"t": times}), device=device), "the log"), {}, "t")
    parts = [sorted(part.dataset.to_arrow()["t"].to_pylist()) for part in splits]
    assert list(map(len, parts)) == sizes
    assert [each for part in parts for each in part] == sorted(filter(None, times))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"valid": LOG.slice(0, 50)}, "some rows of the frame given as valid are older.*time_features=False"),
        ({"split_at": 900}, "leaves no rows to test on"),
        ({"split_at": 1}, "'when' has 1 different values"),
        ({"split_at": CUT, "time": None}, "split_at= needs the time of each row"),
        ({"test": LOG.drop_columns("when")}, "'when'"),
    ],
)
def test_bad_times_are_refused_before_training(arguments, message, monkeypatch):
    monkeypatch.setattr(hr.Trainer, "fit", None)
    with pytest.raises(HeadraceError, match=message):
        hr.train_ranking(LOG, label="click", **KEYS | arguments)
