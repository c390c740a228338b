"""A small shop's data, servers on loopback, and what `predict` answers offline."""

import http.client
import json
import socket
import subprocess
import threading
import time
import warnings
from contextlib import contextmanager
from datetime import datetime, timedelta

import numpy as np
import pytest
import uvicorn

from headrace.serving.messages import decode, encode
from headrace.serving.routes import application
from headrace.serving.service import Service
from headrace.serving.settings import ServerSettings

START = datetime(2024, 1, 1)
USERS, ITEMS = 40, 60
CATALOGUE = [
    {"item": f"i{each}", "brand": "abc"[each % 3], "price": 1.0 + each % 7, "stock": each % 4}
    for each in range(ITEMS)
]


def events(count, seed=0, first_hour=0):
    """In order of time, with the times as datetimes."""
    random = np.random.default_rng(seed)
    users = random.integers(0, USERS, count)
    items = (users * 3 + random.geometric(0.15, count)) % ITEMS
    return [
        {
            "user": int(user),
            "item": f"i{item}",
            "time": START + timedelta(hours=first_hour + place),
            "dwell": None if place % 9 == 4 else float(random.integers(1, 90)),
            "device": ["phone", "desk"][user % 2],
            "count": int(random.integers(1, 40)),
            "click": int(random.random() < 0.2 + 0.5 * (item % 2)),
            "buy": int(random.random() < 0.2),
        }
        for place, (user, item) in enumerate(zip(users, items, strict=True))
    ]


def offline(recommender, rows, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Many ids|Some columns")
        return recommender.predict(rows, **options).to_pydict()


def assert_same_items(reply, expected, row=0):
    assert reply["items"] == expected["items"][row]
    assert reply["scores"] == pytest.approx(expected["scores"][row], rel=1e-4, abs=1e-5)


def to_json(content):
    return json.dumps(content, default=datetime.isoformat).encode()


class Client:
    def __init__(self, port, service=None):
        self.port, self.service = port, service

    def request(self, method, path, body=None, headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        try:
            body = to_json(body) if isinstance(body, dict | list) else body
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            content, self.headers = response.read(), response.headers
        finally:
            connection.close()
        is_json = response.headers["content-type"] == "application/json"
        return response.status, json.loads(content) if is_json else content

    def get(self, path):
        status, reply = self.request("GET", path)
        assert status == 200, reply
        return reply

    def post(self, route, **body):
        status, reply = self.request("POST", f"/v1/{route}", body)
        assert status == 200, reply
        return reply

    def refusal(self, route, body, status=422):
        found, reply = self.request("POST", f"/v1/{route}", body)
        assert found == status, reply
        return reply["error"]


def without(rows, *names):
    return [{name: value for name, value in row.items() if name not in names} for row in rows]


def in_one_batch(client, kind, bodies):
    replies = client.service.model.answer([decode(to_json(body), kind) for body in bodies])
    return [each if isinstance(each, Exception) else json.loads(encode(each)) for each in replies]


def wait_until(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


@contextmanager
def serving(folder, **settings):
    """A server on a thread of this process."""
    service = Service(ServerSettings(str(folder), **{"device": "cpu"} | settings))
    server = uvicorn.Server(
        uvicorn.Config(application(service), log_config=None, access_log=False, ws="none")
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield Client(listener.getsockname()[1], service)
        finally:
            server.should_exit = True
            thread.join()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class RedisServer:
    """A Redis of the test's own, with the settings that the manual asks for."""

    def __init__(self, program, folder):
        self.port, self._program, self._folder = free_port(), program, folder
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def start(self):
        settings = f"--bind 127.0.0.1 --port {self.port} --appendonly yes --appendfsync always".split()
        self._process = subprocess.Popen(
            [self._program, *settings], cwd=self._folder, stdout=subprocess.DEVNULL
        )
        wait_until(self._answers)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def _answers(self):
        assert self._process.poll() is None
        try:
            with socket.create_connection(("127.0.0.1", self.port), 60) as connection:
                connection.sendall(b"PING\r\n")
                return connection.recv(16).startswith(b"+PONG")
        except OSError:
            return False
