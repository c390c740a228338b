"""Reloading, overload, keys, metrics and the OpenAPI document."""

import asyncio
import gc
import re
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

import headrace as hr
from headrace.inference.storage import recommender_version
from headrace.serving import batcher, messages
from headrace.serving.batcher import RequestBatcher
from headrace.serving.errors import UnavailableError
from tests.serving.harness import events, offline, serving, wait_until

ROWS = events(3, seed=1)
MANUAL = (Path(__file__).parents[2] / "docs" / "serving.md").read_text()


def samples(client):
    families = text_string_to_metric_families(client.get("/metrics").decode())
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def nudged(recommender):
    with torch.no_grad():
        for weight in recommender.model.parameters():
            weight += 0.01
    return recommender


def test_no_request_fails_or_mixes_models_while_the_folder_is_replaced(copied, device):
    model = hr.Recommender.load(folder := copied("ranking"), device=device)
    expected, replies, is_done = {}, [], threading.Event()

    def ask():
        while not is_done.wait(0.02):
            replies.append(client.post("score", rows=ROWS))

    with serving(folder, device=str(device)) as client, ThreadPoolExecutor(2) as pool:
        first = weakref.ref(client.service.model.saved.model)
        askers = [pool.submit(ask) for _ in range(2)]
        try:
            for swap in range(4):
                if swap:
                    nudged(model).save(folder, overwrite=True)
                expected[recommender_version(folder)] = offline(model, ROWS)["score"]
                wait_until(lambda: replies and replies[-1]["model"] == list(expected)[-1])
        finally:
            is_done.set()
        for each in askers:
            each.result()
        gc.collect()
        assert first() is None
    for reply in replies:
        assert reply["scores"] == pytest.approx(expected[reply["model"]], abs=1e-5)


def test_a_damaged_model_is_logged_and_the_old_one_stays(copied, tmp_path, caplog):
    folder = copied("ranking")
    nudged(hr.Recommender.load(folder, device="cpu")).save(new := tmp_path / "new")
    with serving(folder) as client:
        before = client.post("score", rows=ROWS)
        shutil.copy(new / "config.json", folder)
        wait_until(lambda: "weights.safetensors" in caplog.text)
        assert f"Model {before['model']} stays in use" in caplog.text
        assert samples(client)["headrace_reloads_total", "failed"] >= 1
        assert client.post("score", rows=ROWS) == before
        shutil.copy(new / "weights.safetensors", folder)
        wait_until(lambda: client.get("/readyz")["model"] == recommender_version(new))
        shutil.rmtree(folder)
        wait_until(lambda: "does not exist" in caplog.text)
        assert client.post("score", rows=ROWS)["model"] == recommender_version(new)


def test_a_link_may_move_to_another_family_and_the_state_stays(trained, tmp_path):
    (link := tmp_path / "current").symlink_to(trained("two-tower"))
    rows = [row | {"user": 500} for row in ROWS]
    with serving(link) as client:
        client.post("events", rows=rows)
        client.post("items", rows=[{"item": "i1", "stock": 77}])
        (tmp_path / "next").symlink_to(trained("ease"))
        (tmp_path / "next").replace(link)
        wait_until(lambda: client.get("/readyz")["model"] == recommender_version(trained("ease")))
        assert client.post("recommend", user=500) == client.post("recommend", events=rows)
        assert client.post("recommend", where=[["stock", "==", 77]])["items"] == ["i1"]


def test_a_posted_value_yields_only_to_a_table_that_has_changed_it(copied, tmp_path, caplog):
    model = hr.Recommender.load(folder := copied("ease"), device="cpu")
    pq.write_table(pa.Table.from_pylist(ROWS), history := tmp_path / "past.parquet")

    def stocked(client, stock):
        return sorted(client.post("recommend", where=[["stock", "==", stock]])["items"])

    with serving(folder, history=str(history)) as client:
        old = client.post("items", rows=[{"item": each, "stock": 77} for each in ("i1", "i2")])["model"]
        # The new model arrives while its history is being exported.
        history.rename(away := tmp_path / "away")
        model.with_items([{"item": "i1", "stock": 50}]).save(folder, overwrite=True)
        wait_until(lambda: "past.parquet" in caplog.text)
        away.rename(history)
        wait_until(lambda: client.get("/healthz")["model"] != old)
        assert (stocked(client, 50), stocked(client, 77)) == (["i1"], ["i2"])
        client.post("items", rows=[{"item": "i1", "stock": 77}])
    with serving(folder) as client:
        assert stocked(client, 77) == ["i1", "i2"]


def test_a_posted_column_keeps_its_type_and_an_id_is_no_flag(copied):
    with serving(folder := copied("ease")) as client:
        for offer, tags in (("none", []), (5, ["new"])):
            client.post("items", rows=[{"item": "i1", "offer": offer, "tags": tags}])
        assert "rows[0].user" in client.refusal("events", {"rows": [ROWS[0] | {"user": True}]})
        assert "rows[0].item" in client.refusal("events", {"rows": [ROWS[0] | {"item": "i" * 1025}]})
    with serving(folder) as client:
        assert client.post("recommend", where=[["offer", "==", "5"]])["items"] == ["i1"]


def test_what_was_posted_to_a_model_with_other_columns_is_reported(trained, tmp_path, caplog):
    renamed = pa.Table.from_pylist(events(99)).select(["user", "item", "time"]).rename_columns({"time": "at"})
    stock = pa.table({"item": ["i1", "i2"], "size": pa.nulls(2, pa.int64())})
    model = hr.train_retrieval(renamed, user="user", item="item", time="at", items=stock, model="popularity")
    model.save(tmp_path / "other")
    with serving(trained("ease"), state=str(tmp_path / "state")) as client:
        client.post("events", rows=ROWS)
        client.post("items", rows=[{"item": "i1", "size": "large"}, {"item": "i2", "size": "7"}])
    with serving(tmp_path / "other", state=str(tmp_path / "state")) as client:
        assert "'at'" in client.refusal("recommend", {"user": ROWS[0]["user"]}, 409)
        assert client.post("recommend", where=[["size", ">", 5]])["items"] == ["i2"]
    assert "1 posted items, such as 'i1', are left out" in caplog.text


def test_jobs_that_arrive_meanwhile_form_one_batch_and_a_full_or_slow_queue_refuses(monkeypatch):
    batches, has_begun, may_finish = [], threading.Event(), threading.Event()
    monkeypatch.setattr(batcher, "MAX_WAIT_SECONDS", 1e9)

    def work(jobs):
        has_begun.set()
        may_finish.wait()
        batches.append(jobs)
        return [ValueError() if job == 2 else -job for job in jobs]

    async def scenario():
        queue = RequestBatcher("test", work, max_queue=4)
        futures = [queue.submit(0, 1)]
        await asyncio.to_thread(has_begun.wait)
        futures += [queue.submit(job, 1) for job in (1, 2, 3)]
        monkeypatch.setattr(batcher, "MAX_WAIT_SECONDS", -1)
        with pytest.raises(UnavailableError):
            queue.submit(9, 1)
        monkeypatch.setattr(batcher, "MAX_WAIT_SECONDS", 1e9)
        futures.append(queue.submit(4, batcher.MAX_BATCH_ROWS))
        with pytest.raises(UnavailableError):
            queue.submit(9, 1)
        may_finish.set()
        return await asyncio.gather(*futures, return_exceptions=True)

    try:
        results = asyncio.run(scenario())
    finally:
        may_finish.set()
    assert isinstance(results.pop(2), ValueError)
    assert results == [0, -1, -3, -4]
    assert batches == [[0], [1, 2, 3], [4]]


def test_overload_gets_a_503_while_the_model_is_still_busy(trained, monkeypatch):
    has_begun, may_finish = threading.Event(), threading.Event()
    with serving(trained("ranking"), max_queue=1) as client, ThreadPoolExecutor(3) as pool:
        answer = client.service.model.answer
        monkeypatch.setattr(
            client.service.model,
            "answer",
            lambda jobs: has_begun.set() or (may_finish.wait() and answer(jobs)),
        )
        try:
            asked = [pool.submit(client.request, "POST", "/v1/score", {"rows": ROWS})]
            has_begun.wait()
            asked += [pool.submit(client.request, "POST", "/v1/score", {"rows": ROWS}) for _ in range(2)]
            refused = wait_until(lambda: [each for each in asked if each.done()])
            assert (refused[0].result()[0], client.headers["retry-after"]) == (503, "1")
            client.get("/healthz")
        finally:
            may_finish.set()
        assert sorted(each.result()[0] for each in asked) == [200, 200, 503]


def test_a_key_guards_all_but_the_probes(trained):
    with serving(trained("ranking"), api_key="open sesame") as client:
        for path, methods in client.request("GET", "/openapi.json", None, {"X-API-Key": "open sesame"})[1][
            "paths"
        ].items():
            is_probe = re.search("(healthz|readyz|live|ready)$", path)
            for headers in ({}, {"Authorization": "Bearer open"}, {"X-API-Key": "é"}):
                status = client.request(next(iter(methods)).upper(), path, None, headers)[0]
                assert (status == 401) == (not is_probe)
        headers = {"Authorization": "Bearer open sesame", "Origin": "http://127.0.0.1"}
        assert client.request("POST", "/v1/score", {"rows": ROWS}, headers)[0] == 200
    with serving(trained("ranking")) as client:
        assert client.request("POST", "/v1/score", {"rows": ROWS}, headers)[0] == 403


def test_metrics_count_by_route_and_hold_no_text_of_callers(copied):
    with serving(copied("ease")) as client:
        model = client.post("events", rows=ROWS)["model"]
        client.post("recommend", user=1)
        client.refusal("recommend", {'odd"\n': 1})
        assert client.request("GET", "/odd")[0] == client.request("GET", "/v2/models/odd")[0] == 404
        assert client.request("GET", "/v1/score")[0] == 405
        found = samples(client)
    assert {key[1:]: count for key, count in found.items() if key[0] == "headrace_requests_total"} == {
        ("/v1/events", "200"): 1,
        ("/v1/recommend", "200"): 1,
        ("/v1/recommend", "422"): 1,
        ("/v2/models/{name}", "404"): 1,
        ("other", "404"): 1,
        ("/v1/score", "405"): 1,
    }
    assert found["headrace_stored_rows_total", "events"] == 3
    assert found["headrace_model_info", model] == 1
    assert found["headrace_request_seconds_count", "/v1/recommend"] == 2
    assert "odd" not in str(found)


def test_the_openapi_document_has_the_routes_and_their_limits(trained):
    with serving(trained("ranking")) as client:
        document = client.get("/openapi.json")
    schemas = document["components"]["schemas"]
    assert set(re.findall(r"#/components/schemas/(\w+)", str(document))) == set(schemas)
    body = document["paths"]["/v1/recommend"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    fields = schemas[body["$ref"].rpartition("/")[2]]["properties"]
    assert set(fields) == {"events", "user", "context", "top_k", "allow", "block", "where", "exclude_seen"}
    assert f"'maximum': {messages.MAX_TOP_K}" in str(fields["top_k"])


def test_the_manual_states_each_limit():
    limits = {name: value for name, value in vars(messages).items() if name.startswith("MAX_")}
    assert f"{limits.pop('MAX_BODY_BYTES') >> 20} MiB" in MANUAL
    assert [name for name, value in limits.items() if f"{value:,}" not in MANUAL] == []


def test_the_manuals_requests_succeed(copied):
    pytest.importorskip("tritonclient.http")
    requests = re.findall(r"^curl localhost:8000(\S+) -d '(.*)'$", MANUAL, re.MULTILINE)
    assert len(requests) == MANUAL.count("curl ")
    with serving(copied("ease")) as client:
        for path, body in requests:
            assert client.request("POST", path, body)[0] == 200
        exec(re.search(r"```py\n(.*?)```", MANUAL, re.DOTALL)[1].replace(":8000", f":{client.port}"), {})
