"""Load `headrace serve` while things go wrong, and check every reply. Each scenario stops by itself.

swaps    The model's folder is replaced 20 times. No request may fail, and each reply must be what
         the model that it names gives.
kill     One of two workers is killed, and then the whole server. No acknowledged event may be lost.
redis    Redis is killed and started again. The same holds. It needs redis-server.
memory   Reads, writes and a swap each minute at a fixed rate. From the first third to the last, the server's
         memory may grow by 5% at most.

The status is 1 if a check fails.
"""

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import torch

import headrace as hr
from benchmarks.arguments import add_names, positive
from benchmarks.results import add_json_flag, write_result
from benchmarks.serving.servers import Client, free_port, headrace_serve, running
from benchmarks.serving.workloads import agrees
from headrace.inference.storage import recommender_version

ITEMS, CLIENTS, MAX_GROWTH = 1_000, 4, 0.05
EVENTS = [{"user": 0, "item": item, "time": item} for item in (3, 14, 15)]
REDIS_SETTINGS = ["--appendonly", "yes", "--appendfsync", "always", "--maxmemory-policy", "noeviction"]
_SECONDS_OF_LOAD, _MAX_WAIT_SECONDS = 3, 300


def train() -> hr.Recommender:
    random = np.random.default_rng(0)
    users = random.integers(500, size=10_000)
    items = (users * 2 + random.geometric(0.05, len(users))) % ITEMS
    events = pa.table({"user": users, "item": items, "time": np.arange(len(users))})
    return hr.train_retrieval(
        events, user="user", item="item", time="time", epochs=1, width=32, temperature=0.2, device="cpu"
    )


def swap(recommender: hr.Recommender, folder: Path) -> str:
    """Save it with other weights, and return its id."""
    with torch.no_grad():
        for weight in recommender.model.parameters():
            weight += 0.1 * weight.std().nan_to_num() * torch.randn_like(weight)
    recommender.save(folder, overwrite=True)
    return recommender_version(folder)


@contextmanager
def under_load(port: int, act: Callable[[Client, int], None], rate: int) -> Iterator[None]:
    """Several clients call `act` with a number that never repeats, `rate` times a second at most."""
    numbers, is_done = itertools.count(1), threading.Event()

    def loop() -> None:
        client, due = Client(port), time.monotonic()
        while not is_done.wait(max(0, due - time.monotonic())):
            due = max(due + CLIENTS / rate, time.monotonic())
            act(client, next(numbers))

    with ThreadPoolExecutor(CLIENTS) as pool:
        loops = [pool.submit(loop) for _ in range(CLIENTS)]
        try:
            yield
        finally:
            is_done.set()
        for each in loops:
            each.result()


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + _MAX_WAIT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("The server did not recover.")
        time.sleep(0.01)


def swaps(recommender: hr.Recommender, folder: Path, arguments: argparse.Namespace) -> bool:
    port, replies, delays = free_port(), [], []
    expected = {recommender_version(folder): recommender.predict(EVENTS).to_pylist()[0]}

    def ask(client: Client, number: int) -> None:
        replies.append(client.send("/v1/recommend", {"events": EVENTS}))

    def is_in_use(model: str) -> bool:
        return all(status == 200 and reply["model"] == model for status, reply in replies[-4 * CLIENTS :])

    with (
        running(headrace_serve(folder, port, "--workers", 2, "--device", "cpu"), port),
        under_load(port, ask, 200),
    ):
        wait_until(lambda: replies)
        for _ in range(arguments.swaps):
            model, start = swap(recommender, folder), time.monotonic()
            wait_until(lambda: is_in_use(model))  # noqa: B023
            delays.append(time.monotonic() - start)
            expected[model] = recommender.predict(EVENTS).to_pylist()[0]
    failed = sum(status != 200 for status, _ in replies)
    mixed = sum(status == 200 and not agrees(reply, expected[reply["model"]]) for status, reply in replies)
    print(
        f"swaps: {len(delays)} swaps, {len(replies):,} requests, {failed} failed, {mixed} mixed; a new model "
        f"gave all replies after {statistics.median(delays):.2f} s, and {max(delays):.2f} s at worst"
    )
    return not (failed or mixed)


class Writes:
    """Posts one event for each new user, and later asks for each user whose event was acknowledged."""

    def __init__(self) -> None:
        self.acknowledged, self.statuses = list[int](), Counter[int]()

    def post(self, client: Client, number: int) -> None:
        status, _ = client.send("/v1/events", {"rows": [{"user": number, "item": 3, "time": 0}]})
        self.statuses[status] += 1
        if status == 200:
            self.acknowledged.append(number)

    def wait_for_more(self) -> None:
        count = len(self.acknowledged)
        wait_until(lambda: len(self.acknowledged) > count)
        time.sleep(_SECONDS_OF_LOAD)

    def check(self, scenario: str, port: int) -> bool:
        client, options = Client(port), {"exclude_seen": True, "allow": [3]}

        def is_lost(user: int) -> bool:
            status, reply = client.send("/v1/recommend", {"user": user, **options})
            return status != 200 or reply["items"] == [3]

        assert is_lost(-1)
        lost = sum(map(is_lost, self.acknowledged))
        others = {status or "no reply": count for status, count in self.statuses.items() if status != 200}
        print(f"{scenario}: {len(self.acknowledged):,} events acknowledged, {lost} lost; others: {others}")
        return not lost and self.statuses.keys() <= {0, 200, 503}


def kill(recommender: hr.Recommender, folder: Path, arguments: argparse.Namespace) -> bool:
    port, writes = free_port(), Writes()
    command = headrace_serve(folder, port, "--workers", 2, "--device", "cpu")
    with running(command, port) as server, under_load(port, writes.post, 400):
        writes.wait_for_more()
        supervisor = psutil.Process(server.pid)
        busiest = max(supervisor.children(), key=lambda each: len(each.net_connections()))
        busiest.kill()
        writes.wait_for_more()
        for each in (*supervisor.children(), supervisor):
            each.kill()
    with running(headrace_serve(folder, port, "--device", "cpu"), port):
        return writes.check("kill", port)


def redis(recommender: hr.Recommender, folder: Path, arguments: argparse.Namespace) -> bool:
    port, redis_port, writes = free_port(), free_port(), Writes()

    @contextmanager
    def redis_server() -> Iterator[subprocess.Popen[bytes]]:
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(redis_port), *REDIS_SETTINGS]
        with subprocess.Popen(command, cwd=folder.parent, stdout=subprocess.DEVNULL) as process:
            try:
                yield process
            finally:
                process.kill()

    command = headrace_serve(folder, port, "--state", f"redis://127.0.0.1:{redis_port}/0", "--device", "cpu")
    with redis_server() as first, running(command, port), ExitStack() as later:
        with under_load(port, writes.post, 400):
            writes.wait_for_more()
            first.kill()
            wait_until(lambda: writes.statuses[503])
            later.enter_context(redis_server())
            writes.wait_for_more()
        return writes.check("redis", port)


def memory(recommender: hr.Recommender, folder: Path, arguments: argparse.Namespace) -> bool:
    port, statuses, sizes = free_port(), Counter[int](), []

    def act(client: Client, number: int) -> None:
        user, item = number % 5_000, number * 7 % ITEMS
        route, body = [
            ("events", {"rows": [{"user": user - 1, "item": item, "time": number}]}),
            ("recommend", {"user": user, "block": [item]}),
            ("recommend", {"events": EVENTS, "top_k": 1 + number % 50}),
            ("similar", {"item": item}),
            ("recommend", {"top_k": f"faulty {number}"}),
        ][number % 5]
        if number % 500 == 0:
            route, body = "items", {"rows": [{"item": item, "stock": number}]}
        statuses[client.send(f"/v1/{route}", body)[0]] += 1

    command = headrace_serve(folder, port, "--state-size", "200kB", "--state", folder.with_name("bounded"))
    with running([*command, "--device", "cpu"], port) as server, under_load(port, act, arguments.rate):
        for second in range(1, arguments.seconds + 1):
            time.sleep(1)
            sizes.append(psutil.Process(server.pid).memory_info().rss / 1e6)
            if second % 60 == 0:
                swap(recommender, folder)
    first, middle, last = map(np.median, np.array_split(sizes, 3))
    print(
        f"memory: {statuses.total():,} requests in {arguments.seconds} s, by status {dict(statuses)}; "
        f"{first:.0f}, {middle:.0f} and {last:.0f} MB in the three thirds"
    )
    return bool(last <= first * (1 + MAX_GROWTH)) and statuses.keys() <= {200, 422}


SCENARIOS = {each.__name__: each for each in (swaps, kill, redis, memory)}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--swaps", type=positive, default=20, help="default: %(default)s")
    parser.add_argument("--seconds", type=positive, default=600, help="of memory (default: %(default)s)")
    parser.add_argument(
        "--rate", type=positive, default=100, help="its requests a second (default: %(default)s)"
    )
    add_names(parser, "--scenarios", SCENARIOS)
    add_json_flag(parser)
    arguments, recommender, results = parser.parse_args(), train(), []
    for name in arguments.scenarios:
        with tempfile.TemporaryDirectory() as parent:
            recommender.save(folder := Path(parent, "model"))
            results.append({"scenario": name, "failed": not SCENARIOS[name](recommender, folder, arguments)})
            write_result(arguments, results)
            sys.stdout.flush()
    return int(any(each["failed"] for each in results))


if __name__ == "__main__":
    sys.exit(main())
