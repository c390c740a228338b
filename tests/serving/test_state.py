"""Both stores against plain lists and dicts, and what happens when they fail."""

import json
import random
import shutil
import sqlite3
from pathlib import Path

import pytest

from headrace.errors import HeadraceError
from headrace.serving.errors import RequestError
from headrace.serving.settings import ServerSettings
from headrace.serving.state import open_store
from headrace.serving.state.store import Entry
from tests.serving.harness import events, serving

SAMPLE = Path(__file__).parents[1] / "samples" / "serving_state_v1"


@pytest.fixture(params=["embedded", "redis"])
def location(request, tmp_path):
    return (
        request.getfixturevalue("redis_server").url if request.param == "redis" else str(tmp_path / "state")
    )


def store_at(location, size="2GB"):
    return open_store(ServerSettings("shop", state=location, state_size=size))


def test_the_oldest_events_are_dropped_and_no_others(location):
    stores, rng, log = [store_at(location, 8000) for _ in range(2)], random.Random(0), []
    users = [b"", b"7", b"a\0b", "é".encode(), b"7 "]
    for step in range(60):
        added = [
            Entry(rng.choice(users), rng.randbytes(rng.randrange(1, 90))) for _ in range(rng.randrange(1, 6))
        ]
        stores[step % 2].add_events(added)
        for each in added:
            log.append(((log[-1][0] if log else 0) + each.size, each))
        reader = stores[1 - step % 2]
        kept = [(offset, each) for offset, each in log if offset > log[-1][0] - 4000]
        assert reader.position().events == log[-1][0]
        assert reader.histories(users[1:]) == [
            [e.value for _, e in kept if e.key == user] for user in users[1:]
        ]
        assert reader.events_after(kept[0][0], 7) == [(offset, each.value) for offset, each in kept[1:8]]
    assert len(kept) < len(log) / 3
    with pytest.raises(RequestError, match="--state-size"):
        reader.add_events([Entry(b"7", bytes(5000))])
    for store in stores:
        store.close()


def test_items_are_replaced_and_never_dropped(location):
    store = store_at(location, 1000)
    assert store.items_after(0) == (0, [])
    assert store.set_items([Entry(b"a", b"1"), Entry(b"b", b"2")]) == 1
    for change in range(2, 30):
        assert store.set_items([Entry(b"a", b"%d" % change)]) == change
    with pytest.raises(RequestError, match="--state-size") as refusal:
        store.set_items([Entry(b"b", b"3"), Entry(b"c", bytes(400))])
    assert refusal.value.status == 507
    assert store.items_after(0) == (29, [Entry(b"b", b"2"), Entry(b"a", b"29")])
    assert store.items_after(1) == (29, [Entry(b"a", b"29")])
    store.close()


def test_the_file_stops_growing(tmp_path):
    store, rng = store_at(str(tmp_path / "state"), "400kB"), random.Random(0)
    for _ in range(40):
        store.add_events([Entry(b"%d" % rng.randrange(10**6), bytes(60)) for _ in range(500)])
    store.close()
    assert sum(file.stat().st_size for file in (tmp_path / "state").iterdir()) < 400_000


def test_replicas_share_redis_and_outlast_its_restart(trained, redis_server):
    rows = [row | {"user": 500} for row in events(5)]
    with serving(trained("ease"), state=redis_server.url) as one:
        with serving(trained("ease"), state=redis_server.url) as other:
            popular = other.post("recommend", user=500)
            one.post("events", rows=rows)
            one.post("items", rows=[{"item": "i1", "stock": 77}])
            expected = other.post("recommend", events=rows)
            assert other.post("recommend", user=500) == expected != popular
        redis_server.kill()
        assert "state" in one.refusal("events", {"rows": rows}, 503)
        assert "state" in one.refusal("recommend", {"user": 500}, 503)
        assert [one.request("GET", path)[0] for path in ("/healthz", "/readyz")] == [200, 503]
        redis_server.start()
        assert one.post("recommend", user=500) == expected
        assert one.post("recommend", where=[["stock", "==", 77]])["items"] == ["i1"]
        pytest.importorskip("redis").from_url(redis_server.url).flushall()
        assert one.post("recommend", user=500) == popular
        assert one.post("recommend", where=[["stock", "==", 77]])["items"] == []


def test_a_redis_that_may_lose_writes_or_has_another_format_is_reported(redis_server, caplog):
    client = pytest.importorskip("redis").from_url(redis_server.url)
    store_at(redis_server.url).close()
    assert not caplog.text
    client.config_set("appendfsync", "everysec")
    store_at(redis_server.url).close()
    assert "`appendfsync always`" in caplog.text
    client.hset("headrace:head", "format", 2)
    with pytest.raises(HeadraceError, match="has format 2"):
        store_at(redis_server.url)
    redis_server.kill()
    with pytest.raises(HeadraceError, match="Check --state") as refusal:
        store_at(redis_server.url.replace("//", "//:secret@"))
    assert "secret" not in str(refusal.value)


def test_unsuitable_places_are_refused(tmp_path):
    (tmp_path / "file").write_text("text")
    (tmp_path / "damaged").mkdir()
    (tmp_path / "damaged" / "state.sqlite").write_text("no database" * 99)
    store_at(str(tmp_path / "newer")).close()
    sqlite3.connect(tmp_path / "newer" / "state.sqlite").execute("PRAGMA user_version = 2").connection.close()
    causes = {
        "shop/state": "inside the model's",
        "file": "writable folder",
        "damaged": "not a database",
        "newer": "format 2",
    }
    for name, cause in causes.items():
        with pytest.raises(HeadraceError, match=cause):
            open_store(ServerSettings(str(tmp_path / "shop"), state=str(tmp_path / name)))
    with pytest.raises(HeadraceError, match="redis://"):
        store_at("s3://bucket/state")


@pytest.mark.parametrize("kind", ["embedded", "redis"])
def test_the_state_of_format_1_is_still_read(trained, tmp_path, request, kind):
    location = str(shutil.copytree(SAMPLE, tmp_path / "state"))
    if kind == "redis":
        location = request.getfixturevalue("redis_server").url
        client = pytest.importorskip("redis").from_url(location)
        for command in json.loads((SAMPLE / "redis.json").read_text()):
            client.execute_command(*command)
    rows = [{"item": "i3", "time": "2024-03-01T10:00:00"}, {"item": "i9", "time": "2024-03-01T11:00:00"}]
    with serving(trained("ease"), state=location) as client:
        assert (
            client.post("recommend", user=500)
            == client.post("recommend", events=rows)
            != client.post("recommend")
        )
        assert client.post("recommend", where=[["stock", "==", 77]])["items"] == ["i1"]
        client.post("events", rows=[rows[0] | {"user": 500}])
        assert client.post("recommend", user=500) == client.post("recommend", events=[*rows, rows[0]])
