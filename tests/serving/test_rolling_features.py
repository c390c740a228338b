"""Posted events in the temporal features of a ranking model."""

from datetime import timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import headrace as hr
from headrace import ops
from headrace.serving import recent_events
from headrace.serving.messages import RowsBody
from tests.serving.harness import events, in_one_batch, offline, serving, wait_until, without

PAST, LATER = events(600), events(150, seed=1, first_hour=600)
NOW = LATER[-1]["time"] + timedelta(hours=1)
CANDIDATES = [
    {"user": user, "item": f"i{item}", "time": NOW} for user in (1, 2, 99) for item in range(0, 20, 3)
]


def recommender_for(rows, earlier=None):
    """With an `earlier` one, only the temporal ops differ from it."""
    item = ["item"] >> ops.Categorify(vocabs={"item": pa.array([f"i{each}" for each in range(60)])})
    counts = (
        (["click"] >> ops.Rolling("item", "time", windows="5d", aggs=["count", "decayed"]))
        + (["dwell"] >> ops.Rolling("user", "time", windows="9d", aggs="count", where="buy"))
        + ops.SinceLast("user", "time")
    )
    graph = (
        item + (item >> ops.History("user", "time", length=3)) + (counts >> ops.FillMissing() >> ops.LogOp())
    )
    workflow = hr.Workflow(graph).fit(pa.Table.from_pylist(rows))
    if earlier is not None:
        return hr.Recommender(workflow, earlier.model)
    torch.manual_seed(0)
    model = hr.models.DCN(workflow.output_schema)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    return hr.Recommender(workflow, model)


@pytest.fixture(scope="module")
def model():
    return recommender_for(PAST)


@pytest.fixture
def folder(model, tmp_path):
    model.save(tmp_path / "shop")
    return tmp_path / "shop"


def scores_after(model, posted, rows=CANDIDATES):
    return pytest.approx(offline(model, posted + rows)["score"][len(posted) :], abs=1e-5)


def test_each_posted_event_counts_in_the_next_request_of_every_worker(model, folder, device, monkeypatch):
    monkeypatch.setattr(recent_events, "_MIN_RUN", 2)
    with serving(folder, device=str(device)) as client, serving(folder, device=str(device)) as other:
        seen = [client.post("score", rows=CANDIDATES)["scores"]]
        assert seen[0] == scores_after(model, [])
        # The second lot arrives late.
        posted = []
        for lot in (LATER[30:130], LATER[:30], LATER[130:140], LATER[140:141], LATER[141:]):
            other.post("events", rows=lot)
            posted += lot
            seen.append(client.post("score", rows=CANDIDATES)["scores"])
            assert seen[-1] == scores_after(model, posted)
        assert seen[0] != scores_after(model, LATER)
        assert other.post("score", rows=CANDIDATES)["scores"] == scores_after(model, LATER)
        assert "'click'" in client.refusal("events", {"rows": without(LATER, "click")})
        assert "'dwell'" in client.refusal("events", {"rows": [LATER[0] | {"dwell": 1e300}]})


def test_late_events_take_their_place_among_those_of_earlier_runs(model, folder, device, monkeypatch):
    monkeypatch.setattr(recent_events, "_MIN_RUN", 1)
    monkeypatch.setattr(recent_events, "_RUN_RATIO", 1)
    rows = [row | {"user": 1 + place % 2} for place, row in enumerate(LATER[:40])]
    posted = []
    with serving(folder, device=str(device)) as client:
        for lot in (rows[:10] + rows[36:], rows[10:16] + rows[34:36], rows[20:23]):
            client.post("events", rows=lot)
            posted += lot
            assert client.post("score", rows=CANDIDATES)["scores"] == scores_after(model, posted)
        own = [rows[25], rows[27], *CANDIDATES]
        assert client.post("score", rows=own)["scores"] == scores_after(model, posted, own)


def test_rows_are_events_for_their_own_request_alone(model, folder):
    posted, logged = LATER[1:60:2], LATER[:60:2]
    requests = [
        logged,
        without(logged, "click", "dwell", "buy"),
        *([row] for row in LATER[60:90]),
        CANDIDATES,
    ]
    with serving(folder) as client:
        assert client.post("score", rows=PAST)["scores"] == scores_after(model, [], PAST)
        client.post("events", rows=posted)
        replies = in_one_batch(client, RowsBody, [{"rows": rows} for rows in requests])
    for rows, reply in zip(requests, replies, strict=True):
        assert reply["scores"] == scores_after(model, posted, rows)


def test_events_that_a_new_model_has_saved_do_not_count_twice(model, folder):
    with serving(folder) as client:
        old = client.post("events", rows=LATER[:120])["model"]
        recommender_for(PAST + LATER[:100], model).save(folder, overwrite=True)
        wait_until(lambda: client.get("/healthz")["model"] != old)
        assert client.post("score", rows=CANDIDATES)["scores"] == scores_after(model, LATER[:120])
        late = [row | {"user": 1} for row in LATER[90:93]]
        client.post("events", rows=LATER[120:] + late)
        assert client.post("score", rows=CANDIDATES)["scores"] == scores_after(model, LATER + late)
    with serving(folder) as client:
        assert client.post("score", rows=CANDIDATES)["scores"] == scores_after(model, LATER + late)


def test_a_history_may_overlap_both_training_and_the_posted_events(model, folder, tmp_path):
    with serving(folder) as client:
        client.post("events", rows=LATER[50:])
    pq.write_table(pa.Table.from_pylist(PAST[300:] + LATER[:100]), tmp_path / "past.parquet")
    with serving(folder, history=str(tmp_path / "past.parquet")) as client:
        assert client.post("score", rows=CANDIDATES)["scores"] == scores_after(model, LATER)


def test_a_day_may_come_in_parts(model, tmp_path):
    day = [row | {"time": LATER[0]["time"], "user": place % 15} for place, row in enumerate(LATER[:30])]
    recommender_for(PAST + day[:1], model).save(folder := tmp_path / "shop")
    pq.write_table(pa.Table.from_pylist(PAST + day), history := tmp_path / "past.parquet")
    expected = scores_after(model, day)
    with serving(folder, history=str(history)) as client:
        assert client.post("score", rows=CANDIDATES)["scores"] == expected
    model.save(folder, overwrite=True)
    with serving(folder) as client:
        for known, posted in ((10, day[:10]), (20, day[10:])):
            old = client.post("events", rows=posted)["model"]
            recommender_for(PAST + day[:known], model).save(folder, overwrite=True)
            wait_until(lambda old=old: client.get("/healthz")["model"] != old)
        assert client.post("score", rows=CANDIDATES)["scores"] == expected


@pytest.mark.parametrize("family", ["joined", "negatives"])
def test_a_recipes_model_with_posted_events_and_items_before_and_after_an_update(copied, family, device):
    model = hr.Recommender.load(folder := copied(family), device=device)
    names = ["user", "item", "time", *["dwell", "count", "click"] * (family == "joined")]
    logged = [{name: row[name] for name in names} for row in LATER]
    rows = [row | {"dwell": 3.0, "count": 2} for row in [*CANDIDATES, CANDIDATES[0] | {"item": "new"}]]
    items = [{"item": "new", "brand": "b", "price": 3.0}, {"item": "i3", "brand": "c", "price": 6.0}]

    def expected(model, posted):
        return scores_after(model.with_items(items), [row | {"headrace_event": True} for row in posted], rows)

    with serving(folder, device=str(device)) as client:
        assert client.post("score", rows=rows)["scores"] == scores_after(model, [], rows)
        client.post("items", rows=items)
        assert client.post("score", rows=rows)["scores"] == expected(model, [])
        old = client.post("events", rows=logged)["model"]
        reply = client.post("score", rows=rows)["scores"]
        assert reply == expected(model, logged)
        assert reply != expected(model, [])
        updated = model.update(pa.Table.from_pylist(logged[:100]), epochs=1)
        updated.save(folder, overwrite=True)
        wait_until(lambda: client.get("/healthz")["model"] != old)
        assert client.post("score", rows=rows)["scores"] == expected(updated, logged[100:])
