"""Requests a second, with p50 and p99, of `headrace serve` beside FastAPI and LitServe. It needs wrk.

FastAPI calls `predict` once for each request, in the source that --released names. LitServe batches requests
around today's `predict`. wrk has the last core, and the server has the others. Each server's first replies
are checked against `predict`. The status is 1 if one differs, or if a request fails.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks.arguments import add_names, positive
from benchmarks.machine import describe_machine
from benchmarks.results import add_json_flag, write_result
from benchmarks.serving.servers import Client, Load, free_port, headrace_serve, running, wrk
from benchmarks.serving.workloads import Workload, agrees, workload_of, write_large_catalogue

SERVERS = ("headrace", "fastapi", "litserve")


def measure(name: str, model: Path, workload: Workload, arguments: argparse.Namespace) -> Iterator[dict]:
    """Print a line, and give a result, for each number of connections."""
    port, (*cores, last) = free_port(), sorted(os.sched_getaffinity(0))
    env = {"PYTHONPATH": str(arguments.released)} if name == "fastapi" and arguments.released else {}
    with ExitStack() as stack:
        if name == "headrace":
            state = stack.enter_context(tempfile.TemporaryDirectory())
            flags = ["--device", arguments.device, "--workers", arguments.workers, "--state", state]
            command = headrace_serve(model, port, *flags)
        else:
            peers, session = Path(__file__).with_name("peers.py"), filter(None, [workload.session])
            command = [sys.executable, str(peers), name, str(model), str(port), arguments.device, *session]
        stack.enter_context(running(command, port, cores=set(cores), env=env))
        client, url = Client(port), f"http://127.0.0.1:{port}{workload.route}"
        is_right = all(
            agrees(
                client.send(workload.route, body)[1], expected, 1e-4 if arguments.device == "cpu" else 1e-2
            )
            for body, expected in zip(workload.bodies, workload.expected, strict=False)
        )

        def load(connections: int, seconds: int) -> Load:
            measured = wrk(url, workload.bodies, connections, seconds, {last})
            # The server is still busy with what wrk left behind, which must not count against the next run.
            for _ in range(connections):
                Client(port).send("/readyz")
            return measured

        load(max(arguments.connections), arguments.warm_up)
        for connections in arguments.connections:
            runs = [load(connections, arguments.seconds) for _ in range(arguments.runs)]
            median, failures = sorted(runs)[len(runs) // 2], sum(each.failures for each in runs)
            note = "DIFFERS from predict" if not is_right else f"{failures:.0f} FAILED" if failures else ""
            figures = f"{median.per_second:12,.0f}{median.p50_ms:9.1f}{median.p99_ms:9.1f}"
            print(f"{name:10}{connections:12}{figures}  {note}", flush=True)
            failed = bool(note) or not median.per_second
            yield {
                "server": name,
                "connections": connections,
                "runs": [each._asdict() for each in runs],
                "failed": failed,
            }


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", type=Path, help="a saved model (default: an untrained one of --items)")
    parser.add_argument("--rows", type=Path, help="a Parquet file of raw rows for --model")
    parser.add_argument("--items", type=positive, default=1_000_000, help="default: %(default)s")
    parser.add_argument("--width", type=positive, default=256, help="default: %(default)s")
    parser.add_argument("--released", type=Path, help="the src folder of the release that FastAPI calls")
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    parser.add_argument("--workers", type=positive, default=1, help="of headrace serve (default: 1)")
    parser.add_argument("--connections", type=positive, nargs="+", default=[64], help="default: 64")
    parser.add_argument("--warm-up", type=positive, default=2, help="seconds (default: 2)")
    parser.add_argument("--seconds", type=positive, default=5, help="of each run (default: 5)")
    parser.add_argument("--runs", type=positive, default=3, help="the median is given (default: 3)")
    add_names(parser, "--servers", SERVERS)
    add_json_flag(parser)
    arguments = parser.parse_args()
    if (arguments.model is None) != (arguments.rows is None):
        parser.error("--model and --rows go together.")
    with tempfile.TemporaryDirectory() as folder:
        model, rows = arguments.model, arguments.rows
        if model is None:
            model, rows = write_large_catalogue(Path(folder), arguments.items, arguments.width)
        workload = workload_of(model, rows, arguments.device)
        print(f"{workload.route} on {arguments.device}; {describe_machine()['cpu']}")
        print(f"{'server':10}{'connections':>12}{'requests/s':>12}{'p50 ms':>9}{'p99 ms':>9}", flush=True)
        results = [each for name in arguments.servers for each in measure(name, model, workload, arguments)]
    write_result(arguments, results)
    return int(any(each["failed"] for each in results))


if __name__ == "__main__":
    sys.exit(main())
