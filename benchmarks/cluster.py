"""Time Preprocess on Dask workers, and compare each output with that of one process.

unlike   a 900 MB and a 4 GB worker. From 26 million rows on, the decoded data is larger than either.
scaling  1, 2, 4 and 8 CPU workers.
mixed    two workers with unlike budgets on one GPU, and a CPU worker.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import pyarrow as pa
import torch
from distributed import Client

import headrace as hr
from benchmarks.arguments import add_names, data_parser, positive
from benchmarks.criteo_shaped import CATEGORICAL, CONTINUOUS, LABEL, generate
from benchmarks.machine import describe_machine
from benchmarks.measure import peak_host_bytes
from benchmarks.outputs import differences, read_output
from headrace import ops
from headrace.execution.dask.cluster import WorkerSpec, start_workers, visible_gpus

CASES = ("unlike", "scaling", "mixed")
GPU_BYTES = (8 * 10**9, 32 * 10**9)
# A worker must hold the vocabularies to take part in the write, and the small one has little room.
UNLIKE_MAX_SIZE = 200_000
WARM_UP_ROWS_PER_WORKER = 150_000


@dataclass(frozen=True)
class Run:
    """`workers` has each one's tasks and peak memory since it started."""

    case: str
    where: str
    fit_seconds: float
    write_seconds: float
    faults: list[str]
    workers: list[str]

    def line(self, rows: int) -> str:
        seconds = self.fit_seconds + self.write_seconds
        cells = [self.case, self.where, *(f"{each:.2f}" for each in (self.fit_seconds, self.write_seconds))]
        cells += [
            f"{seconds:.2f}",
            f"{rows / seconds / 1e6:.2f}",
            "; ".join(self.faults) or ("equal" if self.workers else ""),
        ]
        return f"| {' | '.join(cells)} |"


class Bench:
    def __init__(self, arguments: argparse.Namespace, folder: Path) -> None:
        self.arguments, self._folder = arguments, folder
        self._files = generate(arguments.data, arguments.rows, [arguments.form])[0].files
        self._references: dict[int, pa.Table] = {}

    def alone(self, case: str, max_size: int = 0) -> Iterator[Run]:
        """The output to compare with, from this process's cores. It is made once."""
        if max_size not in self._references:
            out = self._folder / "alone"
            self.warm_up(None, 1)
            yield Run(case, "one process, CPU", *self._preprocess(self._open(None), out, max_size), [], [])
            self._references[max_size] = read_output(out)
            shutil.rmtree(out)

    def on(self, client: Client, case: str, where: str, max_size: int = 0) -> Run:
        out, before = self._folder / "workers", client.run(os.getpid)
        seconds = self._preprocess(self._open(client), out, max_size)
        faults = differences(read_output(out), self._references[max_size], ordered=True)
        faults += [] if client.run(os.getpid) == before else ["a worker was restarted"]
        shutil.rmtree(out)
        return Run(case, where, *seconds, faults, sorted(client.run(_usage).values()))

    def warm_up(self, client: Client | None, workers: int) -> None:
        """Every worker loads its kernels, as it does once in its life."""
        rows = self._open(client).slice(0, WARM_UP_ROWS_PER_WORKER * workers)
        _workflow(0).fit(rows).transform(rows).to_parquet(self._folder / "warm", output_files=workers)
        shutil.rmtree(self._folder / "warm")

    def _open(self, client: Client | None) -> hr.Dataset:
        return hr.Dataset(self._files, client=client, device=None if client else "cpu")

    def _preprocess(self, raw: hr.Dataset, out: Path, max_size: int) -> tuple[float, float]:
        start = time.perf_counter()
        workflow = _workflow(max_size).fit(raw)
        fitted = time.perf_counter()
        workflow.transform(raw).to_parquet(out, file_size=self.arguments.file_size)
        return fitted - start, time.perf_counter() - fitted


def unlike(bench: Bench) -> Iterator[Run]:
    yield from bench.alone("unlike", UNLIKE_MAX_SIZE)
    with start_workers([WorkerSpec(1, "900MB"), WorkerSpec(1, "4GB")]) as client:
        bench.warm_up(client, 2)
        yield bench.on(client, "unlike", "900 MB and 4 GB workers", UNLIKE_MAX_SIZE)


def scaling(bench: Bench) -> Iterator[Run]:
    """The workers start once, and the cluster then shrinks."""
    yield from bench.alone("scaling")
    counts, threads = sorted(map(int, bench.arguments.workers), reverse=True), bench.arguments.threads
    with start_workers([WorkerSpec(threads, "12GB")] * counts[0]) as client:
        bench.warm_up(client, counts[0])
        for count in counts:
            client.cluster.scale(count)
            while len(client.nthreads()) > count:
                time.sleep(0.05)
            yield bench.on(client, "scaling", f"{count} x {threads} threads")


def mixed(bench: Bench) -> Iterator[Run]:
    yield from bench.alone("mixed")
    on_gpu, on_cpu = WorkerSpec(4, "32GB", visible_gpus()[:1]), WorkerSpec(bench.arguments.threads, "12GB")
    with start_workers([on_gpu, on_gpu, on_cpu]) as client:
        client.run(_limit_gpu)
        bench.warm_up(client, 3)
        # The first run also fills the GPUs' memory pools.
        for run in ("first", "second"):
            yield bench.on(client, "mixed", f"8 GB and 32 GB of a GPU, and a CPU worker; {run} run")


def _workflow(max_size: int) -> hr.Workflow:
    counts = CONTINUOUS >> ops.FillMissing() >> ops.Clip(min_value=0) >> ops.LogOp() >> ops.Normalize()
    return hr.Workflow([LABEL] + counts + (CATEGORICAL >> ops.Categorify(max_size=max_size)))


def _limit_gpu(dask_worker) -> None:
    if torch.cuda.is_available():
        share = GPU_BYTES[dask_worker.name] / torch.cuda.mem_get_info(0)[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, share), 0)


def _usage(dask_worker) -> str:
    peaks = f"{peak_host_bytes() / 1e6:,.0f} of {dask_worker.memory_manager.memory_limit / 1e6:,.0f} MB"
    if torch.cuda.is_initialized():
        peaks += f", and {torch.cuda.max_memory_reserved() / 1e6:,.0f} MB on the GPU"
    return f"worker {dask_worker.name}: {dask_worker.state.executed_count} tasks, peak {peaks}"


def main(argv: list[str] | None = None) -> int:
    parser = data_parser(__doc__)
    add_names(parser, "--cases", CASES)
    add_names(parser, "--workers", ("1", "2", "4", "8"))
    parser.add_argument("--threads", type=positive, default=2, help="of a CPU worker (default: 2)")
    parser.add_argument("--form", choices=("int32", "hex"), default="int32", help="default: int32")
    parser.add_argument("--file-size", default="64MB", help="a file is one task (default: 64MB)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    arguments = parser.parse_args(argv)
    if "mixed" in arguments.cases and not visible_gpus():
        parser.error("the case mixed needs a GPU; choose others with --cases")
    arguments.data.mkdir(parents=True, exist_ok=True)
    runs: list[Run] = []
    with tempfile.TemporaryDirectory(dir=arguments.data) as folder:
        bench = Bench(arguments, Path(folder))
        print(f"{arguments.rows:,} rows\n\n| Case | On | Fit, s | Write, s | Both, s | M rows/s | Output |")
        print("|---|---|--:|--:|--:|--:|---|")
        for case in arguments.cases:
            for run in {"unlike": unlike, "scaling": scaling, "mixed": mixed}[case](bench):
                runs.append(run)
                print(run.line(arguments.rows), flush=True)
                if arguments.json:
                    saved = {"rows": arguments.rows, "runs": list(map(asdict, runs))}
                    arguments.json.write_text(json.dumps(saved | describe_machine(), indent=1))
    for run in (run for run in runs if run.workers and run.case != "scaling"):
        print(f"\n{run.where}:", *run.workers, sep="\n  ")
    return int(any(run.faults for run in runs))


if __name__ == "__main__":
    sys.exit(main())
