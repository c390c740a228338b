import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace.recipes.next_item.synthetic import browsing_events

TRAIN = "train next-item events.csv --session session_id --item item_id --time time --out run"


def metrics_in(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def write_events(sessions, *, items=60):
    events = browsing_events(sessions, items=items)
    pyarrow.csv.write_csv(events, "events.csv")
    return events.to_pandas().sort_values("time", kind="stable")


def test_the_reported_metrics_are_those_of_the_predictions_and_of_counting(headrace):
    events = write_events(500)
    trained = headrace(f"{TRAIN} --exclude-seen --width 32 --epochs 8")
    assert trained.status == 0, trained.err
    assert re.search(r"test +model .*\n +popularity", trained.out)
    metrics = metrics_in("run")
    assert metrics["test"]["ndcg@10"] > 1.5 * metrics["popularity"]["test"]["ndcg@10"]

    from_end = events.groupby("session_id").cumcount(ascending=False)
    counts = events[from_end >= 2]["item_id"].value_counts()
    for part, held_out in {"valid": 1, "test": 0}.items():
        history, targets = events[from_end > held_out], events[from_end == held_out].set_index("session_id")
        history.sample(frac=1, random_state=0).to_csv("history.csv", index=False)
        assert headrace(f"predict run history.csv --top-k 20 --out {part}").status == 0
        predicted = pq.read_table(part).to_pylist()
        seen = history.groupby("session_id")["item_id"].agg(set)
        ranks, by_counts = [], []
        for row in predicted:
            items, target = row["items"], targets["item_id"][row["session_id"]]
            assert len(items) == 20
            assert not seen[row["session_id"]] & set(items)
            assert row["scores"] == sorted(row["scores"], reverse=True)
            ranks.append(items.index(target) + 1 if target in items else np.inf)
            unseen = counts[~counts.index.isin(seen[row["session_id"]])]
            by_counts.append((unseen >= unseen[target]).sum() if target in unseen else np.inf)
        for found, own in (
            (metrics[part], np.array(ranks)),
            (metrics["popularity"][part], np.array(by_counts)),
        ):
            expected = {"rows": 500}
            for k in (10, 20):
                expected[f"hr@{k}"] = np.mean(own <= k)
                expected[f"ndcg@{k}"] = np.mean((own <= k) / np.log2(own + 1))
                expected[f"mrr@{k}"] = np.mean((own <= k) / own)
            assert {name: found[name] for name in expected} == pytest.approx(expected, abs=2e-3)

    strangers = pd.DataFrame({"session_id": [7, 7], "item_id": ["new", "newer"], "time": events["time"][:2]})
    (row,) = hr.Recommender.load("run", device="cpu").predict(strangers, top_k=3).to_dict("records")
    assert counts[list(row["items"])].tolist() == counts[:3].tolist()


def test_features_of_events_sessions_and_items_are_learnt(headrace):
    """An event's `hint` names the next item's kind, and nothing else tells anything."""
    random = np.random.default_rng(0)
    items = random.integers(40, size=(300, 6))
    events = {
        "s": np.repeat(np.arange(300), 5),
        "i": items[:, :5].flatten(),
        "hint": items[:, 1:].flatten() % 4,
    }
    events |= {"price": random.random(1500), "country": np.repeat(random.choice(["de", "fr"], 300), 5)}
    pd.DataFrame(events).to_csv("events.csv", index=False)
    table = {"i": range(45), "kinds": [f"k{each % 4}|all" for each in range(45)], "title": ["x"] * 45}
    pq.write_table(pa.table(table | {"vector": random.random((45, 3)).tolist()}), "items.parquet")
    sides = (
        "--features hint,price --context country --items items.parquet --multi-valued kinds --ignore title"
    )
    trained = headrace(
        f"train next-item events.csv --session s --item i {sides} --width 32 --epochs 8 --out run"
    )
    assert trained.status == 0, trained.err
    for role in (
        "hint .* categorical",
        "price .* continuous",
        "kinds .* lists of ids",
        "vector .* pretrained",
    ):
        assert re.search(role, trained.out)
    assert metrics_in("run")["test"]["hr@10"] > 0.8 > 0.4 > metrics_in("run")["popularity"]["test"]["hr@10"]

    new = pa.table({"s": [1], "i": [5], "hint": [2], "price": [0.5], "country": ["it"]})
    (best,) = hr.Recommender.load("run", device="cpu").predict(new, top_k=3)["items"].to_pylist()
    assert [item % 4 for item in best] == [2, 2, 2]


def test_given_files_are_evaluated_on_their_last_items(headrace):
    Path("train.csv").write_text("".join(f"{session},{item}\n" for session in range(30) for item in "1a2b"))
    Path("digits.csv").write_text("7,1\n7,2\n8,2\n8,9\n9,1\n")
    options = "--names s,i --session s --item i --model gru --epochs 1 --valid digits.csv --test digits.csv"
    trained = headrace(f"train next-item train.csv {options} --out run")
    assert "120 events in 30 sessions" in trained.out, trained.err
    assert "causal gru" in trained.out
    test = metrics_in("run")["test"]
    assert (test["rows"], test["hr@10"]) == (2, 0.5), "the unknown item is a miss"


def test_time_windows(headrace):
    events = write_events(400)
    trained = headrace(f"{TRAIN} --window 1d --width 32 --epochs 6")
    assert trained.status == 0, trained.err
    metrics = metrics_in("run")
    lengths = events.groupby([events["time"].dt.strftime("%Y-%m-%d"), "session_id"]).size()
    days = lengths[lengths > 1].groupby(level=0).size()
    assert {day: own["rows"] for day, own in metrics["windows"].items()} == days[1:].to_dict()
    figures = [own["ndcg@10"] for own in metrics["windows"].values()]
    reported = [metrics[part]["ndcg@10"] for part in ("valid", "test", "mean")]
    assert reported == pytest.approx([np.mean(figures[:-1]), figures[-1], np.mean(figures)])
    assert figures[-1] > max(figures[0], 1.5 * metrics["popularity"]["test"]["ndcg@10"])


def test_raw_diginetica_to_recommendations_in_two_commands(headrace, public_data):
    views = public_data / "diginetica" / "sample_train-item-views.csv"
    columns = "--session session_id --item item_id --time timeframe"
    trained = headrace(f"train next-item {views} {columns} --epochs 2 --width 32 --out run")
    assert trained.status == 0, trained.err
    assert headrace(f"predict run {views} --out top").status == 0

    raw, top, metrics = pd.read_csv(views, sep=";"), pq.read_table("top").to_pydict(), metrics_in("run")
    assert top["session_id"] == sorted(set(raw["session_id"]))
    assert {len(items) for items in top["items"]} == {10}
    assert set().union(*top["items"]) <= set(raw["item_id"])
    assert metrics["test"]["rows"] == (raw["session_id"].value_counts() >= 3).sum()
    assert metrics["test"]["hr@10"] > 5 * metrics["popularity"]["test"]["hr@10"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--session ss --item i", "no column 'ss' in events.csv.*--session.*Did you mean 's'"),
        ("--session s --item s", "both --session and --item"),
        ("--session t --item i", "No session of events.csv has 3 events"),
        ("--session s --item i --time day", "'May 9' in events.csv is neither a number nor a date"),
        ("--session s --item i --window 1", "needs the time of each event"),
        ("--session s --item i --time t --window 1d", "1d does not suit 't'"),
        ("--session s --item i --time t --window 100", "start in 1 windows"),
        ("--session s --item i --time t --window 1 --test events.csv", "Leave out --valid and --test"),
        ("--session s --item i --continuous t", "no column 't' in --features"),
        ("--session s --item i --multi-valued t", "Give it with --items"),
        ("--session s --item i --items events.csv", "several rows for the item 'a'"),
        ("--session s --item i --test other.csv", "no column 'i' in other.csv"),
        ("--session s --item i --width 15", "attention_heads"),
        ("--session s --item i --model bert --objective causal", "causal"),
    ],
)
def test_a_mistake_is_explained_and_writes_nothing(headrace, options, message):
    rows = [f"{time // 4},{item},{time},May 9\n" for time, item in enumerate("abcdabce")]
    Path("events.csv").write_text("s,i,t,day\n" + "".join(rows))
    Path("other.csv").write_text("s,j\n1,2\n")
    outcome = headrace(f"train next-item events.csv {options} --out run")
    assert outcome.status == 2
    assert re.search(message, outcome.err), outcome.err
    assert sorted(path.name for path in Path().iterdir()) == ["events.csv", "other.csv"]
