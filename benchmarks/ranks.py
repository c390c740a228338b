"""Time a fit and a write on several of torchrun's ranks against one, and check that the outputs are equal.

groupby     Events are grouped into each session's lists. It fails if 4 ranks take over 1.6 times the CPU time
            of one. The ranks' times are added up, so the machine needs no core for each.
preprocess, sessions
            From 64 million rows on, with two cores for each rank, it fails if 8 ranks are not 4 times as fast
            as one.

Each job runs once on a few rows, which loads its kernels, and is then timed.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections import defaultdict
from pathlib import Path
from statistics import median

import numpy as np
import torch.distributed as dist

import headrace as hr
from benchmarks import criteo_shaped
from benchmarks.arguments import add_names, data_parser, positive
from benchmarks.engines.with_headrace import preprocess_workflow
from benchmarks.machine import CORES
from benchmarks.outputs import differences, read_output
from benchmarks.results import add_json_flag, write_result
from benchmarks.sessions import LISTED, events
from benchmarks.sessions.with_headrace import sessions_workflow
from headrace import ops

MAX_CPU_RATIO, MIN_SPEED_UP, MIN_JUDGED_ROWS = 1.6, 4, 64_000_000
TOO_COSTLY, TOO_SLOW = f"over {MAX_CPU_RATIO}x the CPU time", f"under {MIN_SPEED_UP}x"
WARM_UP_ROWS = 300_000


def groupby_workflow() -> hr.Workflow:
    aggs = dict.fromkeys(LISTED, "list") | {"item": ["list", "count"]}
    return hr.Workflow(["session", *LISTED] >> ops.Groupby("session", sort_cols="time", aggs=aggs))


WORKLOADS = {"groupby": groupby_workflow, "preprocess": preprocess_workflow, "sessions": sessions_workflow}


def files_of(workload: str, arguments: Namespace) -> list[str]:
    if workload == "preprocess":
        return criteo_shaped.generate(arguments.data, arguments.rows, ["int32"])[0].files
    return events.generate(arguments.data, arguments.rows).files


def run_rank(arguments: Namespace) -> None:
    def timed(workload: str, raw: hr.Dataset) -> list[float]:
        """The time on the clock, this process's CPU time, and the part of that which the system took."""
        dist.barrier()  # The others may still be opening the last output.
        if rank == 0:
            shutil.rmtree(arguments.rank_out / workload, ignore_errors=True)
        dist.barrier()
        began = np.array([time.perf_counter(), time.process_time(), os.times().system])
        rows = WORKLOADS[workload]().fit(raw).transform(raw)
        rows.to_parquet(arguments.rank_out / workload, file_size=arguments.file_size)
        return ([time.perf_counter(), time.process_time(), os.times().system] - began).tolist()

    rank, seconds = hr.init(device="cpu").rank, {}
    for workload in arguments.workloads:
        files = files_of(workload, arguments)
        timed(workload, hr.Dataset(files, device="cpu").slice(0, min(WARM_UP_ROWS, arguments.rows)))
        seconds[workload] = [timed(workload, hr.Dataset(files, device="cpu")) for _ in range(arguments.runs)]
    (arguments.rank_out / f"seconds-{rank}.json").write_text(json.dumps(seconds))


def run_job(ranks: int, arguments: Namespace, out: Path) -> list[dict]:
    """For each workload, the times of each run. The ranks divide the cores that the job is given."""
    out.mkdir(exist_ok=True)
    cores = sorted(os.sched_getaffinity(0))[: ranks * arguments.threads]
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    job = [f"--nproc-per-node={ranks}", "-m", "benchmarks.ranks", *sys.argv[1:], f"--rank-out={out}"]
    pinned = ["taskset", "--cpu-list", ",".join(map(str, cores)), sys.executable]
    subprocess.run([*pinned, *launcher, *job], check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    by_rank = [json.loads(file.read_text()) for file in out.glob("seconds-*.json")]
    results = []
    for workload in arguments.workloads:
        clock, cpu, system = np.array([each[workload] for each in by_rank]).T
        times = {"seconds": clock.max(1), "cpu_seconds": cpu.sum(1), "system_seconds": system.sum(1)}
        results.append({"workload": workload, "ranks": ranks, **times})
    return results


def pooled(*rounds: dict) -> dict:
    """The runs of one workload in all rounds. Taking turns evens out a machine whose speed drifts."""
    times = [name for name in rounds[0] if name.endswith("seconds")]
    return rounds[0] | {name: np.concatenate([each[name] for each in rounds]) for name in times}


def faults_of(result: dict, first: dict, folder: Path, arguments: Namespace) -> list[str]:
    """`first` is the same workload on the fewest ranks."""
    workload, counts = result["workload"], (first["ranks"], result["ranks"])
    speed_up = median(first["seconds"]) / median(result["seconds"])
    cpu_ratio = median(result["cpu_seconds"]) / median(first["cpu_seconds"])
    print(
        f"{workload} on {result['ranks']}: {median(result['seconds']):.2f} s ({speed_up:.2f} times as fast), "
        f"{median(result['cpu_seconds']):.2f} s of CPU time ({cpu_ratio:.2f} times)",
        flush=True,
    )
    if result is first:
        return []
    expected, actual = (read_output(folder / str(ranks) / workload) for ranks in counts)
    if workload == "preprocess":
        faults = differences(actual, expected, ordered=True)
    else:
        faults = [] if actual.equals(expected) else ["other rows"]
    is_judged = counts == (1, 8) and arguments.rows >= MIN_JUDGED_ROWS and 8 * arguments.threads <= CORES
    if workload == "groupby" and counts == (1, 4) and cpu_ratio > MAX_CPU_RATIO:
        faults.append(TOO_COSTLY)
    if workload != "groupby" and is_judged and speed_up < MIN_SPEED_UP:
        faults.append(TOO_SLOW)
    return faults


def main() -> int:
    parser = data_parser(__doc__)
    add_names(parser, "--workloads", WORKLOADS)
    add_names(parser, "--ranks", ("1", "2", "4", "8"))
    parser.add_argument("--threads", type=positive, default=2, help="cores for each rank (default: 2)")
    parser.add_argument("--runs", type=positive, default=3, help="default: %(default)s")
    parser.add_argument("--rounds", type=positive, default=1, help="of all the jobs in turn (default: 1)")
    parser.add_argument("--file-size", default="256MB", help="a file has one writer (default: %(default)s)")
    parser.add_argument("--rank-out", type=Path, help="given to the ranks by the benchmark itself")
    add_json_flag(parser)
    arguments = parser.parse_args()
    if arguments.rank_out:
        run_rank(arguments)
        return 0
    for workload in arguments.workloads:
        files_of(workload, arguments)
    results: list[dict] = []
    with tempfile.TemporaryDirectory(dir=arguments.data) as folder:
        counts, earlier = sorted(map(int, arguments.ranks)), defaultdict(list)
        for ranks in counts * (arguments.rounds - 1):
            earlier[ranks].append(run_job(ranks, arguments, Path(folder, str(ranks))))
        for ranks in counts:
            rounds = [*earlier[ranks], run_job(ranks, arguments, Path(folder, str(ranks)))]
            for number, result in enumerate(map(pooled, *rounds)):
                results.append(result)
                faults = faults_of(result, results[number], Path(folder), arguments)
                result |= {"faults": faults, "failed": bool(set(faults) - {TOO_COSTLY, TOO_SLOW})}
                print(*(f"  FAILED: {fault}\n" for fault in faults), end="")
            write_result(arguments, results)
    return int(any(result["faults"] for result in results))


if __name__ == "__main__":
    sys.exit(main())
