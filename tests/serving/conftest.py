import shutil
from functools import cache

import pyarrow as pa
import pytest

import headrace as hr

for package in ("msgspec", "prometheus_client", "starlette", "uvicorn"):
    pytest.importorskip(package)

from tests.serving.harness import CATALOGUE, RedisServer, events  # noqa: E402

PAST = pa.Table.from_pylist(events(600))
ITEMS = {"items": pa.Table.from_pylist(CATALOGUE), "ignore": "stock"}
USERS = pa.table({"user": range(40), "age": range(20, 60)})
ROLES = {"user": "user", "item": "item", "time": "time"}
RECIPES = {
    "ranking": lambda **common: hr.train_ranking(
        PAST.drop_columns(["time", "buy"]), label="click", categorical="user", epochs=1, **common
    ),
    "multi-task": lambda **common: hr.train_ranking(
        PAST.drop_columns("time"), label=["click", "buy"], epochs=1, **common
    ),
    "joined": lambda **common: hr.train_ranking(
        PAST.drop_columns(["buy", "device"]), label="click", **ROLES, users=USERS, epochs=1, **ITEMS, **common
    ),
    "negatives": lambda **common: hr.train_ranking(
        PAST.select([*ROLES]), **ROLES, negatives=2, epochs=1, **ITEMS, **common
    ),
    "next-item": lambda **common: hr.train_next_item(
        PAST,
        session="user",
        item="item",
        time="time",
        features="dwell",
        context="device",
        epochs=1,
        width=16,
        layers=1,
        **ITEMS,
        **common,
    ),
    "two-tower": lambda **common: hr.train_retrieval(
        PAST, **ROLES, weight="count", epochs=1, width=8, temperature=0.2, **ITEMS, **common
    ),
    "two-stage": lambda **common: hr.train_two_stage(PAST, **ROLES, label="buy", epochs=1, **ITEMS, **common),
    "ease": lambda **common: hr.train_retrieval(PAST, **ROLES, model="ease", **ITEMS, **common),
}


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """From the name of a recipe to the folder of its model, which no test may change."""

    @cache
    def folder_of(name):
        folder = tmp_path_factory.mktemp("trained") / "shop"
        RECIPES[name](device="cpu").save(folder)
        return folder

    return folder_of


@pytest.fixture
def copied(trained, tmp_path):
    """Likewise to a copy, beside which the state can be."""
    return lambda name: shutil.copytree(trained(name), tmp_path / "shop")


@pytest.fixture
def redis_server(tmp_path):
    pytest.importorskip("redis")
    if (program := shutil.which("redis-server") or shutil.which("valkey-server")) is None:
        pytest.skip("needs redis-server or valkey-server")
    server = RedisServer(program, tmp_path)
    server.start()
    yield server
    server.kill()
