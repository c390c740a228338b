"""Starting a server on loopback, sending it requests, and loading it with wrk."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

_START_SECONDS = 600
# Each of wrk's threads goes round the bodies in a file.
_SCRIPT = """
local requests, sent = {}, 0
function init(arguments)
  for body in io.lines(arguments[1]) do
    requests[#requests + 1] = wrk.format("POST", nil, {["Content-Type"] = "application/json"}, body)
  end
end
function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end
function done(summary, latency)
  local e = summary.errors
  print(summary.requests / summary.duration * 1e6, latency:percentile(50) / 1e3, latency:percentile(99) / 1e3,
    e.connect + e.read + e.write + e.status + e.timeout)
end
"""


class Load(NamedTuple):
    """What one run of wrk measured."""

    per_second: float
    p50_ms: float
    p99_ms: float
    failures: float


class Client:
    """One connection that is kept open."""

    def __init__(self, port: int) -> None:
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)

    def send(self, path: str, body: object = None) -> tuple[int, Any]:
        """The status and the reply. The status is 0 if the connection failed."""
        try:
            text = None if body is None else json.dumps(body, default=str).encode()
            self._connection.request(
                "GET" if body is None else "POST", path, text, {"Content-Type": "application/json"}
            )
            response = self._connection.getresponse()
            content = response.read()
        except (OSError, http.client.HTTPException):
            self._connection.close()
            return 0, None
        return response.status, json.loads(content) if content.startswith(b"{") else content


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def headrace_serve(model: Path, port: int, *flags: object) -> list[str]:
    return [sys.executable, "-m", "headrace", "serve", str(model), "--port", str(port), *map(str, flags)]


@contextmanager
def running(
    command: Sequence[str], port: int, *, cores: set[int] | None = None, env: Mapping[str, str] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """The server, once it answers /readyz. It and its children are ended afterwards."""
    import psutil

    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            _pinned(command, cores), stdout=log, stderr=log, env={**os.environ, **(env or {})}
        )
        try:
            deadline = time.monotonic() + _START_SECONDS
            while Client(port).send("/readyz")[0] != 200:
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"The server did not start:\n{log.read().decode()}")
                time.sleep(0.1)
            yield process
        finally:
            children = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
            process.send_signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                process.wait(3)
            for each in (*children, process):
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()


def wrk(url: str, bodies: Sequence[object], connections: int, seconds: int, cores: set[int] | None) -> Load:
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "script.lua")).write_text(_SCRIPT)
        lines = (json.dumps(body, separators=(",", ":"), default=str) + "\n" for body in bodies)
        (file := Path(folder, "bodies")).write_text("".join(lines))
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "60s", "-s", str(script)]
        output = subprocess.check_output(_pinned([*command, url, "--", str(file)], cores), text=True)
    return Load(*map(float, output.splitlines()[-1].split()))


def _pinned(command: Sequence[str], cores: set[int] | None) -> list[str]:
    return ["taskset", "-c", ",".join(map(str, cores)), *command] if cores else list(command)
