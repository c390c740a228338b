"""For every family, the answer over HTTP is the one that `predict` gives offline."""

import json
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace import ops
from headrace.errors import HeadraceError
from headrace.serving.messages import RecommendBody, RowsBody, SimilarBody, encode
from tests.serving.harness import assert_same_items, events, in_one_batch, offline, serving, without

PAST, LATER = events(600), events(120, seed=1, first_hour=600)
RECOMMENDERS = ["next-item", "two-tower", "ease", "two-stage"]
OPTIONS = [
    {},
    {"top_k": 3, "exclude_seen": True},
    {"allow": ["i1", "i7", "i30", "unknown"]},
    {"block": [f"i{each}" for each in range(0, 60, 2)]},
    {"block": [f"i{each}" for each in range(55)]},
    {"where": [["stock", ">", 0], ["brand", "in", ["a", "b"]]], "top_k": 60},
    {"where": [[["price", "<", 2]], [["brand", "==", "c"]]], "block": ["i2"]},
]


def of_user(rows, user):
    return [row for row in rows if row["user"] == user]


@pytest.mark.parametrize("family", ["ranking", "multi-task"])
def test_scores(trained, family, device):
    rows = without(LATER[:20], "click", "buy")
    expected = offline(hr.Recommender.load(trained(family), device=device), rows)
    with serving(trained(family), device=str(device)) as client:
        reply = client.post("score", rows=rows)
        assert reply.pop("model") == client.get("/readyz")["model"]
        assert list(reply) == ["scores", *list(expected)[1:]]
        for own, name in zip(reply.values(), expected, strict=True):
            assert own == pytest.approx(expected[name], abs=1e-5)
        assert client.post("score", rows=[])["scores"] == []
        assert "/v1/score" in client.refusal("recommend", {}, 400)
        assert "no past events" in client.refusal("events", {"rows": rows}, 400)
    assert not trained(family).with_suffix(".state").exists()


def test_a_batch_keeps_its_requests_apart(trained):
    row, model = LATER[0], hr.Recommender.load(trained("ranking"), device="cpu")
    sound = [
        LATER[1:4],
        [row | {"user": str(row["user"]), "count": "7"}],
        [],
        [row | {"count": 7.5, "dwell": 3}],
        [row | {"user": float(row["user"]), "item": 5, "dwell": None}],
        [row, {"item": "i1"}],
    ]
    faulty = {
        "count": row | {"count": "many"},
        "dwell": without([row], "dwell")[0],
        "item": row | {"item": ["a"]},
    }
    bodies = [{"rows": rows} for rows in [*sound[:3], *([each] for each in faulty.values()), *sound[3:]]]
    with serving(trained("ranking")) as client:
        replies = in_one_batch(client, RowsBody, bodies)
    for name, error in zip(faulty, replies[3:6], strict=True):
        assert isinstance(error, HeadraceError)
        assert repr(name) in str(error)
    for rows, reply in zip(sound, replies[:3] + replies[6:], strict=True):
        assert reply["scores"] == pytest.approx(offline(model, rows)["score"], abs=1e-6)


@pytest.mark.parametrize("family", RECOMMENDERS)
def test_recommendations_alone_and_in_a_batch(copied, family, device):
    model = hr.Recommender.load(folder := copied(family), device=device)
    # Every request names the same user, as those of a careless client would.
    histories = [[row | {"user": 1} for row in of_user(PAST, user)[::-1]] for user in (2, 3)]
    bodies = [{"events": rows, **options} for options in OPTIONS for rows in histories]
    with serving(folder, device=str(device)) as client:
        replies = in_one_batch(client, RecommendBody, [*bodies, {"events": [LATER[0] | {"time": "noon"}]}])
        assert "'time'" in str(replies.pop())
        for body, reply in zip(bodies, replies, strict=True):
            options = {name: value for name, value in body.items() if name != "events"}
            assert_same_items(reply, expected := offline(model, body["events"], **options))
            assert_same_items(client.post("recommend", **body), expected)
        assert "/v1/recommend" in client.refusal("score", {"rows": []}, 400)
        assert "one value of 'user'" in client.refusal("recommend", {"events": LATER[:9]})


@pytest.mark.parametrize("family", RECOMMENDERS)
def test_similar_items(copied, family, device):
    model = hr.Recommender.load(folder := copied(family), device=device)
    bodies = [{"item": item, "top_k": 4, "where": [["stock", ">", 0]]} for item in ("i3", "new", "i8", 5)]
    with serving(folder, device=str(device)) as client:
        for body, reply in zip(bodies, in_one_batch(client, SimilarBody, bodies), strict=True):
            expected = model.similar_items([body["item"]], top_k=4, where=body["where"]).to_pydict()
            assert_same_items(reply, expected)
            assert_same_items(client.post("similar", **body), expected)


@pytest.mark.parametrize("family", RECOMMENDERS)
def test_history_and_posted_events_count_in_the_next_request(copied, family, device, tmp_path):
    model = hr.Recommender.load(folder := copied(family), device=device)
    pyarrow.csv.write_csv(pa.Table.from_pylist(PAST), history := tmp_path / "past.csv")
    newcomer = [row | {"user": 777} for row in LATER[:3]]
    with serving(folder, device=str(device), history=str(history)) as client:
        before = client.post("recommend", user=5)
        assert_same_items(before, offline(model, of_user(PAST, 5)))
        assert client.post("events", rows=LATER + newcomer)["stored"] == len(LATER) + 3
        assert client.post("recommend", user=5) != before
        users = [5, "6", 777, 5]
        replies = in_one_batch(client, RecommendBody, [{"user": user} for user in users])
        for user, reply in zip(users, replies, strict=True):
            assert_same_items(reply, offline(model, of_user(PAST + LATER + newcomer, int(user))))
        latest = events(1, first_hour=999)[0] | {"user": 5}
        expected = offline(model, [*of_user(PAST + LATER, 5), latest])
        assert_same_items(client.post("recommend", user=5, events=[latest]), expected)

    # The next export of the history has some of the posted events too.
    pq.write_table(pa.Table.from_pylist(PAST + LATER[:90]), history := tmp_path / "past.parquet")
    with serving(folder, device=str(device), history=str(history)) as client:
        assert_same_items(client.post("recommend", user=5), offline(model, of_user(PAST + LATER, 5)))


@pytest.mark.parametrize("family", RECOMMENDERS)
def test_a_user_without_history_gets_popular_items(copied, family):
    model = hr.Recommender.load(folder := copied(family), device="cpu")
    stranger = [LATER[0] | {"item": "never sold"}]
    with serving(folder) as client:
        for body in (
            {},
            {"user": 12345},
            {"user": " "},
            {"events": []},
            {"events": [LATER[0] | {"item": None}]},
        ):
            assert_same_items(client.post("recommend", **body), offline(model, stranger))
        assert client.post("recommend", allow=["i5"])["items"] == ["i5"]
        best = client.post("recommend")["items"]
    sales = [sum(row["item"] == item for row in PAST) for item in best]
    assert sum(sales) / len(sales) > len(PAST) / 60


def test_an_approximate_index_gives_its_recall_and_honours_filters(copied):
    pytest.importorskip("faiss")
    model, rows = hr.Recommender.load(folder := copied("two-tower"), device="cpu"), of_user(PAST, 2)
    indexed = model.with_index(recall=0.9).with_items(change := [{"item": "i4", "stock": 9}])
    with serving(folder, index_recall=0.9) as client:
        assert client.get("/readyz")["index_recall"] == indexed.index.recall >= 0.9
        client.post("items", rows=change)
        for options in OPTIONS:
            assert_same_items(
                client.post("recommend", events=rows, **options), offline(indexed, rows, **options)
            )


def test_context_and_the_order_of_events_without_times(copied):
    model, rows = hr.Recommender.load(folder := copied("next-item"), device="cpu"), of_user(PAST, 2)
    with serving(folder) as client:
        reply = client.post(
            "recommend", events=without(rows, "user", "time", "device"), context={"device": "desk"}
        )
        assert_same_items(reply, offline(model, [row | {"device": "desk"} for row in rows]))
        assert reply != client.post("recommend", events=rows)
        assert "Did you mean 'device'" in client.refusal("recommend", {"context": {"devise": "desk"}})
        assert "'dwell'" in client.refusal("recommend", {"events": without(rows, "dwell")})


@pytest.mark.parametrize("family", RECOMMENDERS)
def test_posted_items_count_in_the_next_request_and_after_a_restart(copied, family, device):
    model, rows = hr.Recommender.load(folder := copied(family), device=device), of_user(PAST, 2)
    new = {"item": "new", "brand": "a", "price": 2.5, "stock": 3}
    changes = [
        [new],
        [{"item": "i1", "stock": 0}],
        [{"item": "i4", "stock": 9}],
        [{"item": "new", "stock": 8}],
    ]
    options = {"where": [["stock", ">", 0]], "top_k": 100}
    for change in changes:
        model = model.with_items(change)
    expected = offline(model, rows, **options)
    assert {"new", "i4", "i1"} & set(expected["items"][0]) == {"new", "i4"}
    with serving(folder, device=str(device)) as client, serving(folder, device=str(device)) as other_worker:
        client.post("items", rows=changes[0] + changes[1])
        other_worker.post("items", rows=changes[2] + changes[3])
        assert "'stock'" in client.refusal("items", {"rows": [{"item": "i2", "stock": "few"}]})
        assert "'item'" in client.refusal("items", {"rows": [{"stock": 1}]})
        for each in (client, other_worker):
            assert_same_items(each.post("recommend", events=rows, **options), expected)
    with serving(folder, device=str(device)) as client:
        assert_same_items(client.post("recommend", events=rows, **options), expected)


def test_an_event_that_the_model_cannot_read_is_not_stored(copied):
    sound = LATER[0]
    with serving(copied("two-tower")) as client:
        before = client.post("recommend", user=sound["user"])
        for name, value in [
            ("count", -1),
            ("time", None),
            ("time", " "),
            ("time", 5),
            ("user", 1.5),
            ("item", None),
        ]:
            assert name in client.refusal("events", {"rows": [sound, sound | {name: value}]})
        assert client.post("recommend", user=sound["user"]) == before


@pytest.mark.parametrize(
    ("as_id", "as_json", "as_time"),
    [
        (lambda n: pa.scalar(n, pa.int8()), int, lambda n: n),
        (lambda n: pa.scalar(2**63 + n, pa.uint64()), int, lambda n: date(2024, 1, 1 + n % 28)),
        (lambda n: pa.scalar(uuid.UUID(int=n)), str, lambda n: datetime.fromtimestamp(n, UTC)),
        (lambda n: pa.scalar(Decimal(n), pa.decimal128(9, 0)), str, lambda n: f"2024-01-{1 + n % 28:02}"),
        (lambda n: pa.scalar(bytes([255, n])), lambda raw: json.loads(encode(raw)), lambda n: n / 2),
    ],
    ids=["int8", "uint64", "uuid", "decimal", "bytes"],
)
def test_ids_and_times_of_other_types(tmp_path, as_id, as_json, as_time):
    def column(numbers):
        values = [as_id(each) for each in numbers]
        return pa.array([each.as_py() for each in values], values[0].type)

    table = pa.table(
        {
            "user": column(row["user"] for row in PAST),
            "item": column(int(row["item"][1:]) for row in PAST),
            "time": [as_time(each) for each in range(len(PAST))],
        }
    )
    model = hr.train_retrieval(table, user="user", item="item", time="time", model="item-knn", device="cpu")
    model.save(tmp_path / "shop")
    own = table.filter(pa.array(row["user"] == 3 for row in PAST))
    rows = json.loads(encode(own.to_pylist()))
    expected = offline(model, own)
    expected["items"] = [[as_json(each) for each in expected["items"][0]]]
    with serving(tmp_path / "shop") as client:
        assert len(client.post("recommend")["items"]) == 10
        client.post("events", rows=rows)
        for reply in in_one_batch(client, RecommendBody, [{"user": rows[0]["user"]}, {"events": rows}]):
            assert_same_items(reply, expected)
        best, second = expected["items"][0][:2]
        assert client.post("recommend", events=rows, block=[best])["items"][0] == second
        client.post("items", rows=[{"item": second, "new": True}])
        assert client.post("recommend", where=[["new", "==", True]])["items"] == [second]
        assert len(client.post("similar", item=best)["items"]) == 10


def test_rows_that_the_workflow_drops_get_null(tmp_path):
    graph = (["item"] >> ops.Categorify()) + (["dwell"] >> ops.Normalize()) >> ops.Dropna()
    workflow = hr.Workflow(graph).fit(pa.Table.from_pylist(PAST))
    model = hr.Recommender(workflow, hr.models.DCN(workflow.output_schema))
    model.save(tmp_path / "shop")
    with serving(tmp_path / "shop") as client:
        first, second = in_one_batch(client, RowsBody, [{"rows": LATER[3:6]}, {"rows": LATER[:1]}])
    assert first["scores"].pop(1) is None
    assert first["scores"] + second["scores"] == pytest.approx(
        offline(model, LATER[3:6] + LATER[:1])["score"]
    )


@pytest.mark.parametrize("shape", ["lists", "encoded session", "user as a feature"])
def test_a_next_item_workflow_built_by_hand(tmp_path, shape):
    items = ["item"] >> ops.Categorify() >> ops.TagAsItemID(["sequence"])
    if shape == "lists":
        graph = items
    elif shape == "encoded session":
        graph = (["user"] >> ops.Categorify() >> ops.TagAsUserID()) + items >> ops.Groupby("user")
    else:
        who = ["user"] >> ops.Rename(name="who") >> ops.Categorify() >> ops.AddTags(["context"])
        graph = items + who + "user" >> ops.Groupby("user", aggs={"item": "list", "who": "first"})

    def raw(rows):
        return [{"item": [row["item"] for row in rows]}] if shape == "lists" else rows

    workflow = hr.Workflow(graph).fit(pa.Table.from_pylist(raw(PAST)))
    model = hr.Recommender(
        workflow, hr.models.NextItem(workflow.output_schema.excluding_by_name("user"), width=8)
    )
    model.save(tmp_path / "shop")
    histories = [of_user(PAST, 1), of_user(PAST, 2), of_user(LATER, 1)]
    histories += [
        [row | {"user": user} for row in rows] for user, rows in zip((98, 99), histories, strict=False)
    ]
    with serving(tmp_path / "shop") as client:
        *replies, popular = in_one_batch(
            client, RecommendBody, [*({"events": rows} for rows in histories), {}]
        )
    for rows, reply in zip(histories, replies, strict=True):
        assert_same_items(reply, offline(model, raw(rows)))
    assert len(popular["items"]) == 10
