"""No request, however malformed, gets a 500 or is left waiting, and a refusal names the field."""

import gzip
import socket
from contextlib import ExitStack

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.serving import endpoint
from headrace.serving import messages as limits
from tests.serving.harness import events, serving, to_json

EVENT = events(1)[0] | {"time": "2024-03-01T10:00:00"}
SEARCH = {
    "top_k": 3,
    "allow": ["i1", "i2"],
    "block": ["i3"],
    "where": [["stock", "in", [1]], ["brand", ">", "a"]],
}


def tensors(row):
    kinds = {int: "INT64", float: "FP64", str: "BYTES"}
    return [
        {"name": name, "shape": [1], "datatype": kinds[type(each)], "data": [each]}
        for name, each in row.items()
    ]


SOUND = [
    ("ranking", "/v1/score", {"rows": [EVENT, EVENT]}),
    ("ranking", "/v2/models/shop/infer", {"inputs": tensors(EVENT), "outputs": [{"name": "score"}]}),
    ("next-item", "/v1/recommend", {"events": [EVENT], "context": {"device": "desk"}, "exclude_seen": True}),
    ("next-item", "/v1/recommend", {"user": EVENT["user"], **SEARCH}),
    ("next-item", "/v1/similar", {"item": "i1", **SEARCH}),
    ("next-item", "/v1/events", {"rows": [EVENT]}),
    ("next-item", "/v1/items", {"rows": [{"item": "new", "brand": "a", "price": 2.0, "stock": 1}]}),
    (
        "next-item",
        "/v2/models/shop/infer",
        {"inputs": tensors(EVENT), "parameters": {"top_k": 2, "where": "[]"}},
    ),
]
NAMES = st.sampled_from([*EVENT, "rows", "events", "stock", "binary_data_size", "", "a\nb", "\0"])
ODD = [0, -1, 1.5, 2**63, 2**64, -(10**400), 1e308, float("nan"), "", " ", "\0", "\ud800", "nan", "1e999"]
ODD += ["in", "0000-00-00", "9999-12-31T23:59:59Z", "x" * 5000, "FP16", "BYTES", "item__values", "allow"]
VALUES = st.recursive(
    st.sampled_from([None, True, *ODD]) | st.integers() | st.text(max_size=3) | NAMES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def clients(trained, tmp_path_factory):
    with ExitStack() as stack:
        state = str(tmp_path_factory.mktemp("state"))
        yield {
            name: stack.enter_context(serving(trained(name), state=state))
            for name in ("ranking", "next-item")
        }


def places_in(content, path=()):
    yield path
    if isinstance(content, dict | list):
        for key, each in content.items() if isinstance(content, dict) else enumerate(content):
            yield from places_in(each, (*path, key))


def changed(content, path, change):
    if not path:
        return change(content)
    copy = content.copy()
    copy[path[0]] = changed(content[path[0]], path[1:], change)
    return copy


@st.composite
def damaged(draw, body):
    """One value is replaced, dropped or added, or one byte is changed."""
    path, kind = draw(st.sampled_from(list(places_in(body)))), draw(st.integers(0, 7))
    if kind == 7:
        text = to_json(body)
        place = draw(st.integers(0, len(text)))
        return text[:place] + draw(st.binary(max_size=2)) + text[place + 1 :]

    def change(old):
        if kind >= 5 and isinstance(old, dict):
            name = draw(NAMES)
            return (
                {key: each for key, each in old.items() if key != name}
                if name in old
                else old | {name: draw(VALUES)}
            )
        return draw(VALUES)

    return to_json(changed(body, path, change))


@pytest.mark.parametrize(("family", "path", "sound"), SOUND, ids=[f"{each[0]} {each[1]}" for each in SOUND])
def test_a_damaged_request_is_answered_or_refused(clients, family, path, sound):
    client, statuses = clients[family], set()

    @settings(max_examples=120)
    @given(damaged(sound))
    def check(body):
        status, reply = client.request("POST", path, body)
        statuses.add(status)
        assert status == 200 or (status in (400, 422) and len(reply["error"]) < 1100), reply

    check()
    assert {200, 422} <= statuses
    assert client.request("POST", path, sound)[0] == 200
    clients["next-item"].post("recommend", user=EVENT["user"], **SEARCH)


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        ("score", {}, "`rows`"),
        ("score", {"rows": [{}] * (limits.MAX_ROWS + 1)}, "$.rows"),
        ("score", {"rows": [EVENT, EVENT | {"dwell": {"deep": 1}}]}, "$.rows[1].dwell"),
        ("score", {"rows": [EVENT | {"count": [0] * (limits.MAX_LIST_LENGTH + 1)}]}, "$.rows[0].count"),
        ("score", {"rows": [dict.fromkeys(map(str, range(limits.MAX_COLUMNS + 1)))]}, "$.rows[0]"),
        ("score", b'{"rows": [{"item": %b}]}' % (b"[" * 100_000), "$.rows[0]"),
        ("score", {"rows": [EVENT | {"dwell": "long"}]}, "'dwell'"),
        ("recommend", {"topk": 5}, "`topk`"),
        ("recommend", {"top_k": limits.MAX_TOP_K + 1}, "$.top_k"),
        ("recommend", {"top_k": 0}, "$.top_k"),
        ("recommend", {"user": "nobody"}, "'user'"),
        ("recommend", {"context": {"device": [[1]]}}, "$.context.device"),
        ("recommend", {"block": [0] * (limits.MAX_LISTED_ITEMS + 1)}, "$.block"),
        ("recommend", {"where": [["stock", ">", 0]] * (limits.MAX_CONDITIONS + 1)}, "$.where"),
        ("recommend", {"where": [["in_store", ">", 0]]}, "'in_store'"),
        ("similar", {}, "`item`"),
        ("items", {"rows": [{"item": "i1"} | dict.fromkeys(map(str, range(300)), 1)]}, "`rows`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field(clients, route, body, field):
    assert field in clients["ranking" if route == "score" else "next-item"].refusal(route, body)


def test_bodies_that_are_too_large_too_slow_or_not_json(clients, monkeypatch):
    client, large = clients["ranking"], b" " * (limits.MAX_BODY_BYTES + 1)
    assert "JSON" in client.refusal("score", b"rows=1", 400)
    for body in (large, iter([large[:9], large[9:]])):
        assert "bytes" in client.refusal("score", body, 413)
    for body, status in ((gzip.compress(large), 413), (b"{}", 400), (gzip.compress(b'{"rows": []}'), 200)):
        assert client.request("POST", "/v1/score", body, {"Content-Encoding": "gzip"})[0] == status
    monkeypatch.setattr(endpoint, "BODY_SECONDS", 0.01)
    with socket.create_connection(("127.0.0.1", client.port), 120) as connection:
        connection.sendall(b"POST /v1/score HTTP/1.1\r\nHost: shop\r\nContent-Length: 9\r\n\r\n{")
        assert b" 408 " in connection.recv(99)
