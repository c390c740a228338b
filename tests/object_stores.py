"""Fixtures for object stores: fsspec's memory file system, and S3 as moto serves it on loopback."""

import io
import logging
import os
import threading
import uuid
from types import SimpleNamespace
from typing import Any, NamedTuple

import fsspec
import pyarrow.parquet as pq
import pytest

CANARY = "c4nary-s3cr3t"


class Store(NamedTuple):
    url: str
    options: dict
    system: Any

    def names(self, folder):
        self.system.invalidate_cache()
        return [name.split(f"/{folder}/", 1)[1] for name in self.system.find(f"{self.url}/{folder}")]

    def read(self, name):
        return pq.read_table(io.BytesIO(self.system.cat_file(f"{self.url}/{name}")))


@pytest.fixture(scope="session")
def s3_server():
    """`requests` has the method and path of every HTTP request. Each is first shown to `intercept`."""
    pytest.importorskip("s3fs")
    moto = pytest.importorskip("moto.moto_server.werkzeug_app")
    from werkzeug.serving import make_server

    def application(request, respond):
        state.requests.append((request["REQUEST_METHOD"], request["PATH_INFO"]))
        if (refusal := state.intercept(request)) is None:
            return backend(request, respond)
        request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        respond("403 Forbidden", [])
        return [f"<Error><Code>AccessDenied</Code><Message>{refusal}</Message></Error>".encode()]

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    backend, server = moto.create_backend_app("s3"), make_server("127.0.0.1", 0, application, threaded=True)
    state = SimpleNamespace(requests=[], intercept=lambda _: None, url=f"http://127.0.0.1:{server.port}")
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    yield state
    server.shutdown()


@pytest.fixture
def s3_options(s3_server, monkeypatch):
    # A request that lacked the options would still stay on this machine.
    for name, value in {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_ENDPOINT_URL": s3_server.url,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    yield {"key": "dummy", "secret": CANARY, "token": f"{CANARY}-token", "endpoint_url": s3_server.url}
    s3_server.intercept = lambda _: None


def new_bucket(protocol, options):
    system, url = fsspec.filesystem(protocol, **options), f"{protocol}://{uuid.uuid4().hex}"
    system.mkdir(url)
    yield Store(url, options, system)
    system.invalidate_cache()
    system.rm(url, recursive=True)


@pytest.fixture
def s3(s3_options):
    yield from new_bucket("s3", s3_options)


@pytest.fixture
def memory():
    yield from new_bucket("memory", {})


@pytest.fixture(params=["memory", "s3"])
def store(request):
    return request.getfixturevalue(request.param)
