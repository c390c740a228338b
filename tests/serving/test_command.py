"""`headrace serve` as a process: its refusals, its workers, a kill and a SIGTERM."""

import logging
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from headrace.cli.app import app
from headrace.errors import HeadraceError
from headrace.serving import server
from tests.serving.harness import Client, events, serving, to_json, wait_until


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "shop.example"])
def test_an_address_other_than_loopback_needs_a_key_or_a_waiver(monkeypatch, host):
    started = []
    monkeypatch.setattr(server, "run_server", started.append)
    command = ["serve", "shop", "--host", host]
    monkeypatch.setenv("HEADRACE_API_KEY", " ")
    with pytest.raises(HeadraceError, match=r"HEADRACE_API_KEY.*--allow-unauthenticated"):
        app(command, standalone_mode=False)
    assert not started
    app([*command, "--allow-unauthenticated"], standalone_mode=False)
    app(command[:2], standalone_mode=False)
    monkeypatch.setenv("HEADRACE_API_KEY", "sesame\n")
    app(command, standalone_mode=False)
    assert [(each.host, each.api_key) for each in started] == [
        (host, None),
        ("127.0.0.1", None),
        (host, "sesame"),
    ]
    assert "sesame" not in repr(started)


def test_a_port_in_use_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(HeadraceError, match="--port"):
        app(["serve", "shop", "--port", str(taken.getsockname()[1])], standalone_mode=False)


@contextmanager
def started(folder, *flags):
    """The process, and a function that gives its log."""
    command = [
        sys.executable,
        "-m",
        "headrace",
        "serve",
        str(folder),
        "--port",
        "0",
        "--device",
        "cpu",
        *flags,
    ]
    with (file := folder.with_name("log")).open("w") as log:
        process = subprocess.Popen(command, stderr=log)
    try:
        yield process, file.read_text
    finally:
        for each in psutil.Process(process.pid).children() if process.poll() is None else ():
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.kill()
        process.wait()


def workers_in(log, count):
    """Their process ids and a client, once so many have started."""
    wait_until(lambda: log().count("startup complete") >= count)
    found = re.findall(r"\[(\d+)\] Model \w+ is served at http://127.0.0.1:(\d+)", log())
    client = Client(int(found[0][1]))

    def is_listening():
        with suppress(ConnectionRefusedError):
            return client.get("/readyz")

    wait_until(is_listening)
    return [int(pid) for pid, _ in found], client


def test_workers_share_the_state_and_a_killed_one_is_replaced(copied):
    rows = [row | {"user": 500} for row in events(6)]
    with started(folder := copied("ease"), "--workers", "2") as (process, log):
        workers, client = workers_in(log, 2)
        # Only the worker that is not stopped can take a connection.
        first, second = map(psutil.Process, workers)
        second.suspend()
        client.post("events", rows=rows)
        folder.rename(away := folder.with_name("away"))
        first.suspend()
        second.resume()
        time.sleep(1)  # The supervisor asks twice a second, and now waits for an answer that will not come.
        first.kill()
        wait_until(lambda: f"[{first.pid}] died" in log(), seconds=server._SILENT_WORKER_SECONDS - 10)
        expected = client.post("recommend", events=rows)
        assert client.post("recommend", user=500) == expected != client.post("recommend")
        assert 'headrace_stored_rows_total{kind="events"} 6.0' in client.get("/metrics").decode()
        # The replacement finds no model, which must not stop the other worker.
        wait_until(lambda: re.search(r"ERROR \[\d+\] (?!Model \w+ stays)", log()))
        away.rename(folder)
        workers_in(log, 3)
        process.terminate()
        assert process.wait() == 0
    with serving(folder) as client:
        assert client.post("recommend", user=500) == expected


def test_sigterm_lets_a_request_finish(copied):
    body = to_json({"rows": [{"item": "i1", "stock": 1}]})
    with started(copied("ease")) as (process, log):
        _, client = workers_in(log, 1)
        with socket.create_connection(("127.0.0.1", client.port), 120) as connection:
            head = f"POST /v1/items HTTP/1.1\r\nHost: shop\r\nContent-Length: {len(body)}"
            connection.sendall(f"{head}\r\nExpect: 100-continue\r\n\r\n".encode())
            assert b" 100 " in connection.recv(99)
            process.send_signal(signal.SIGTERM)
            wait_until(lambda: "Waiting for connections" in log())
            with pytest.raises(ConnectionRefusedError):
                client.get("/healthz")
            connection.sendall(body)
            assert b" 200 " in connection.recv(99)
        assert process.wait() == 0


def test_a_callers_text_stays_on_its_line_of_the_log():
    record = logging.makeLogRecord({"msg": "Item %s is left out.", "args": ("é\nERROR \x1b[2J",)})
    assert server._PrintableFormatter().format(record) == r"Item é\nERROR \x1b[2J is left out."
