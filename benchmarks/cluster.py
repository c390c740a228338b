"""Time Preprocess and Sessions on Dask workers, and check that the outputs are equal.

scaling  1, 2, 4 and 8 CPU workers, each on cores of its own. The first output is the reference. From 64
         million rows on, with cores for all, it fails if 8 workers are not 4 times as fast as one.
unlike   Preprocess on a 900 MB and a 4 GB worker. From 26 million rows on, the data is larger than either.
mixed    Preprocess on two workers with unlike budgets on one GPU, and a CPU worker.

To save time, clusters that the cores have room for run side by side. They then share the memory's bandwidth,
which slows the small ones and so flatters the speed-up. --in-turn gives each the machine to itself.
"""

import argparse
import multiprocessing
import os
import shutil
import socket
import struct
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import psutil
import torch
from distributed import Client

import headrace as hr
from benchmarks import criteo_shaped
from benchmarks.arguments import add_names, data_parser, positive
from benchmarks.engines.with_headrace import preprocess_workflow
from benchmarks.machine import CORES
from benchmarks.measure import peak_host_bytes
from benchmarks.outputs import differences, read_output
from benchmarks.results import add_json_flag, write_result
from benchmarks.sessions import events
from benchmarks.sessions.with_headrace import sessions_workflow
from headrace.execution.dask.cluster import WorkerSpec, start_workers, visible_gpus

CASES, WORKLOADS = ("scaling", "unlike", "mixed"), ("preprocess", "sessions")
MIN_SPEED_UP, MIN_JUDGED_ROWS = 4, 64_000_000
GPU_BYTES = (8 * 10**9, 32 * 10**9)
# A worker must hold the vocabularies to take part in the write, and the small one has little room.
UNLIKE_MAX_SIZE = 200_000
WARM_UP_ROWS_PER_WORKER = 100_000


@dataclass
class Run:
    """One workload on one cluster. The client's process also holds the scheduler."""

    case: str
    workload: str
    workers: int
    fit_seconds: float
    write_seconds: float
    workers_user_seconds: float
    workers_system_seconds: float
    client_cpu_seconds: float
    client_bytes: int
    peaks: list[str]
    faults: list[str] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return self.fit_seconds + self.write_seconds

    @property
    def name(self) -> str:
        return f"{self.case}-{self.workload}-{self.workers}"

    def line(self) -> str:
        times = self.fit_seconds, self.write_seconds, self.seconds
        cpu_times = self.workers_user_seconds, self.workers_system_seconds, self.client_cpu_seconds
        cells = [self.name, *(f"{each:.2f}" for each in (*times, *cpu_times))]
        return f"| {' | '.join(cells)} | {self.client_bytes / 1e6:,.0f} |"


@dataclass
class Cluster:
    """Workers to start, and their workloads. Without `specs`, the client's own process does the work."""

    case: str
    specs: list[WorkerSpec]
    workloads: Sequence[str]
    max_size: int = 0

    @property
    def cores(self) -> int:
        return sum(spec.threads for spec in self.specs) if self.case == "scaling" else CORES


_client: Client | None = None
"""Each cluster has a process of its own, and this is its client."""


def start(cluster: Cluster, first_core: int) -> None:
    global _client
    _client = start_workers(cluster.specs) if cluster.specs else None
    if cluster.case == "scaling":
        _client.run(_pin, first_core)
    elif cluster.case == "mixed" and _client:
        _client.run(_limit_gpu)


def stop() -> None:
    if _client:
        _client.close()


def warm_up(cluster: Cluster, files: dict[str, list[str]], folder: Path) -> None:
    """Every worker loads its kernels, as it does once in its life."""
    workers = max(1, len(cluster.specs))
    for workload in cluster.workloads:
        raw = _open(files[workload])
        raw = raw.slice(0, min(raw.num_rows, WARM_UP_ROWS_PER_WORKER * workers))
        with tempfile.TemporaryDirectory(dir=folder) as out:
            _workflow(workload, 0).fit(raw).transform(raw).to_parquet(out, output_files=workers)


def timed(cluster: Cluster, files: dict[str, list[str]], folder: Path, file_size: str) -> list[Run]:
    def of_workers(function) -> list:
        return list(_client.run(function).values()) if _client else []

    def used() -> tuple[float, float, float, int]:
        times = of_workers(lambda: os.times()[:2])
        user, system = (sum(each[kind] for each in times) for kind in (0, 1))
        return user, system, time.process_time(), socket_bytes()

    runs = []
    for workload in cluster.workloads:
        pids, before, began = set(of_workers(os.getpid)), used(), time.perf_counter()
        raw = _open(files[workload])
        workflow = _workflow(workload, cluster.max_size).fit(raw)
        fitted = time.perf_counter()
        workflow.transform(raw).to_parquet(out := folder / str(os.getpid()), file_size=file_size)
        seconds = fitted - began, time.perf_counter() - fitted
        costs = [after - each for after, each in zip(used(), before, strict=True)]
        runs.append(Run(cluster.case, workload, len(cluster.specs), *seconds, *costs, of_workers(_peaks)))
        runs[-1].faults += [] if set(of_workers(os.getpid)) == pids else ["a worker was restarted"]
        out.rename(folder / runs[-1].name)
    return runs


def socket_bytes() -> int:
    """Sent and received on this process's open connections, as Linux counts them."""
    total = 0
    for connection in psutil.Process().net_connections("tcp"):
        with (
            suppress(OSError, struct.error),
            socket.fromfd(connection.fd, socket.AF_INET, socket.SOCK_STREAM) as twin,
        ):
            # tcpi_bytes_acked and tcpi_bytes_received of tcp_info.
            total += sum(struct.unpack_from("QQ", twin.getsockopt(socket.SOL_TCP, socket.TCP_INFO, 136), 120))
    return total


def _open(files: list[str]) -> hr.Dataset:
    return hr.Dataset(files, client=_client, device=None if _client else "cpu")


def _workflow(workload: str, max_size: int) -> hr.Workflow:
    return sessions_workflow() if workload == "sessions" else preprocess_workflow(max_size)


def _pin(first_core: int, dask_worker) -> None:
    """Where there are too few cores, workers share them."""
    cores, threads = sorted(os.sched_getaffinity(0)), dask_worker.state.nthreads
    own = {cores[(first_core + dask_worker.name * threads + each) % len(cores)] for each in range(threads)}
    for thread in psutil.Process().threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, own)


def _limit_gpu(dask_worker) -> None:
    if dask_worker.name < len(GPU_BYTES):
        share = GPU_BYTES[dask_worker.name] / torch.cuda.mem_get_info(0)[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, share), 0)


def _peaks(dask_worker) -> str:
    peaks = f"{peak_host_bytes() / 1e6:,.0f} of {dask_worker.memory_manager.memory_limit / 1e6:,.0f} MB"
    if torch.cuda.is_initialized():
        peaks += f", and {torch.cuda.max_memory_reserved() / 1e6:,.0f} MB on the GPU"
    return f"worker {dask_worker.name}: {dask_worker.state.executed_count} tasks, peak {peaks}"


def clusters_of(arguments: argparse.Namespace) -> Iterator[Cluster]:
    """The first of each case gives its reference."""
    on_cpu = WorkerSpec(arguments.threads, "12GB")
    for count in sorted(map(int, arguments.workers), reverse=True) if "scaling" in arguments.cases else ():
        # One worker takes longest, so its workloads may run side by side.
        is_divided = count == 1 and not arguments.in_turn and 2 * arguments.threads <= CORES
        for workloads in [[each] for each in arguments.workloads] if is_divided else [arguments.workloads]:
            yield Cluster("scaling", [on_cpu] * count, workloads)
    if "unlike" in arguments.cases:
        for specs in ([], [WorkerSpec(1, "900MB"), WorkerSpec(1, "4GB")]):
            yield Cluster("unlike", specs, ["preprocess"], UNLIKE_MAX_SIZE)
    if "mixed" in arguments.cases:
        for specs in ([], [WorkerSpec(4, "32GB", visible_gpus()[:1])] * 2 + [on_cpu]):
            yield Cluster("mixed", specs, ["preprocess"])


def turns_of(clusters: Sequence[Cluster], cores: int) -> list[list[tuple[Cluster, int]]]:
    """The clusters that run at the same time, each with its first core."""
    turns, used = [], cores
    for cluster in clusters:
        if used + cluster.cores > cores:
            turns.append([])
            used = 0
        turns[-1].append((cluster, used))
        used += cluster.cores
    return turns


def run_all(arguments: argparse.Namespace, folder: Path) -> Iterator[Run]:
    turns = turns_of(list(clusters_of(arguments)), 0 if arguments.in_turn else CORES)
    with ExitStack() as cleanup:
        clients, started = [], []
        # All the workers import PyTorch while the data is generated.
        for turn in turns:
            clients.append([])
            for cluster, first_core in turn:
                client = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
                cleanup.callback(client.shutdown, wait=False)  # They stop while the outputs are checked.
                cleanup.callback(client.submit, stop)
                started.append(client.submit(start, cluster, first_core))
                clients[-1].append((client, cluster))
        files = {"preprocess": partial(_criteo, arguments.form), "sessions": events.generate}
        used = {workload for turn in turns for cluster, _ in turn for workload in cluster.workloads}
        files = {workload: files[workload](arguments.data, arguments.rows).files for workload in used}
        started += [client.submit(warm_up, each, files, folder) for turn in clients for client, each in turn]
        for future in started:
            future.result()
        for turn in clients:
            futures = [
                client.submit(timed, each, files, folder, arguments.file_size) for client, each in turn
            ]
            for future in futures:
                yield from future.result()


def _criteo(form: str, data: Path, rows: int) -> criteo_shaped.Logs:
    return criteo_shaped.generate(data, rows, [form])[0]


def check(runs: Sequence[Run], folder: Path) -> None:
    """Add the faults of runs of one workload in one case."""
    expected = read_output(folder / runs[0].name) if len(runs) > 1 else None
    for run in runs[1:]:
        actual = read_output(folder / run.name)
        if run.workload == "preprocess":
            run.faults += differences(actual, expected, ordered=True)
        elif not actual.equals(expected):
            run.faults.append("other rows")
        print(f"{run.name}: {'; '.join(run.faults) or 'equal to ' + runs[0].name}", flush=True)
        shutil.rmtree(folder / run.name)


def speed_ups(runs: Sequence[Run]) -> dict[str, float]:
    """Of 8 workers over one, for each workload that ran on both."""
    seconds = {(run.workload, run.workers): run.seconds for run in runs if run.case == "scaling"}
    return {
        workload: seconds[workload, 1] / seconds[workload, 8]
        for workload in WORKLOADS
        if {(workload, 1), (workload, 8)} <= seconds.keys()
    }


def main(argv: list[str] | None = None) -> int:
    parser = data_parser(__doc__)
    add_names(parser, "--cases", CASES)
    add_names(parser, "--workloads", WORKLOADS)
    add_names(parser, "--workers", ("1", "2", "4", "8"))
    parser.add_argument("--in-turn", action="store_true", help="run one cluster at a time")
    parser.add_argument("--threads", type=positive, default=2, help="of a CPU worker (default: 2)")
    parser.add_argument("--form", choices=("int32", "hex"), default="int32", help="default: int32")
    parser.add_argument("--file-size", default="32MB", help="a file is one task (default: %(default)s)")
    add_json_flag(parser)
    arguments = parser.parse_args(argv)
    if "mixed" in arguments.cases and not visible_gpus():
        parser.error("the case mixed needs a GPU; choose others with --cases")
    arguments.data.mkdir(parents=True, exist_ok=True)
    runs: list[Run] = []

    def save() -> None:
        write_result(arguments, [vars(run) | {"failed": bool(run.faults)} for run in runs])

    with tempfile.TemporaryDirectory(dir=arguments.data) as folder:
        print("| Run | Fit, s | Write, s | Both, s | Workers' user, s | System, s | Client, s | Client, MB |")
        print("|---|--:|--:|--:|--:|--:|--:|--:|", flush=True)
        for run in run_all(arguments, Path(folder)):
            runs.append(run)
            print(run.line(), flush=True)
            save()
        for kind in dict.fromkeys((run.case, run.workload) for run in runs):
            check([run for run in runs if (run.case, run.workload) == kind], Path(folder))
            save()
    for run in runs:
        if run.faults or (run.peaks and run.case != "scaling"):
            print(f"\n{run.name}:", *run.faults, *sorted(run.peaks), sep="\n  ")
    for workload, speed_up in speed_ups(runs).items():
        print(f"{workload}: 8 workers are {speed_up:.2f} times as fast as one.")
    is_judged = arguments.rows >= MIN_JUDGED_ROWS and 8 * arguments.threads <= CORES
    is_slow = is_judged and any(each < MIN_SPEED_UP for each in speed_ups(runs).values())
    return int(is_slow or any(run.faults for run in runs))


if __name__ == "__main__":
    sys.exit(main())
