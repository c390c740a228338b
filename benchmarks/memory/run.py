"""Run each case on data ten times the memory budget, and on a tenth of those rows.

It fails if an output is wrong, if peak memory exceeds 1.25 times the budget, or if ten times the rows take
over 12 times as long. The host's peak is resident memory over that of the process once it has run the case
on a few rows. The GPU's is what PyTorch allocated. The two sizes take turns, so that both meet the same
noise, and a time is the median of its runs. It needs Linux.

Growth is a peak over the same peak at a tenth of the rows. `rolling` also fails if that exceeds 1.25.
"""

import argparse
import math
import os
import shutil
import statistics
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

import headrace as hr
from benchmarks.arguments import data_parser, positive
from benchmarks.measure import Runs, in_fresh_process, measure, peak_host_bytes
from benchmarks.memory.cases import CASES
from benchmarks.memory.events import ROW_BYTES, generate
from benchmarks.results import add_json_flag, write_result
from headrace.runtime.allocators import return_freed_memory

SCALE, MAX_MEMORY, MAX_TIME = 10, 1.25, 12
MAX_GROWTH = {"rolling": 1.25}
WARM_UP_ROWS, WARM_UP_BUDGET = 100_000, 4 * 10**6


@dataclass(frozen=True)
class Figures:
    tenth_seconds: float
    seconds: float
    host_bytes: int
    gpu_bytes: int
    gpu_reserved_bytes: int
    tenth_host_bytes: int
    tenth_gpu_bytes: int

    @property
    def growth(self) -> tuple[float, float]:
        """On the host and on the GPU."""
        return self.host_bytes / max(1, self.tenth_host_bytes), self.gpu_bytes / max(1, self.tenth_gpu_bytes)


def run_case(
    name: str, folders: list[Path], out: Path, device: str, budget: int, runs: int, cores: list[int]
) -> Figures:
    def run(folder: Path, memory_limit: int) -> None:
        CASES[name].run(hr.Dataset(folder, device=device, memory_limit=memory_limit), out)

    def peaks() -> tuple[int, int]:
        return peak_host_bytes() - idle, 0 if device == "cpu" else torch.cuda.max_memory_allocated(device)

    os.sched_setaffinity(0, cores)
    timed = partial(measure, device=device, reset=partial(shutil.rmtree, out, ignore_errors=True))
    few, tenth, whole = folders
    pa.array([])  # pyarrow imports pandas for this, if it is installed, and a few rows may not get that far.
    timed(partial(run, few, WARM_UP_BUDGET), Runs(0))
    return_freed_memory(torch.device("cpu"))
    idle = psutil.Process().memory_info().rss
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    tenth_seconds, seconds, tenth_peaks = [], [], None
    for _ in range(runs):
        tenth_seconds += timed(partial(run, tenth, budget), Runs(2)).warm_seconds
        tenth_peaks = tenth_peaks or peaks()
        long = timed(partial(run, whole, budget), Runs(0))
        seconds.append(long.first_seconds)
    return Figures(
        statistics.median(tenth_seconds),
        statistics.median(seconds),
        *peaks(),
        long.peak_gpu_bytes or 0,
        *tenth_peaks,
    )


def wrong_columns(name: str, given: Path, out: Path) -> list[str]:
    def read(folder: Path, column: str) -> np.ndarray:
        values = pq.read_table(folder, columns=[column])[column]
        is_list = pa.types.is_list(values.type) or pa.types.is_large_list(values.type)
        return (pc.list_flatten(values) if is_list else values).to_numpy()

    def is_right(found: np.ndarray, expected: np.ndarray) -> bool:
        if found.dtype == np.float32 and found.shape == expected.shape:
            return np.allclose(found, expected, rtol=1e-5, atol=1e-6)
        return np.array_equal(found, expected, equal_nan=True)

    expected = CASES[name].expected(partial(read, given), partial(read, out))
    return [column for column, values in expected.items() if not is_right(read(out, column), values)]


def misses(figures: Figures, budget: int, max_growth: float = math.inf) -> list[str]:
    checks = {
        "host memory": figures.host_bytes > MAX_MEMORY * budget,
        "GPU memory": figures.gpu_bytes > MAX_MEMORY * budget,
        "growth": max(figures.growth) > max_growth,
        "time": figures.seconds > MAX_TIME * figures.tenth_seconds,
    }
    return [f"MISSED {target}" for target, is_missed in checks.items() if is_missed]


def _arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = data_parser(__doc__)
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    parser.add_argument("--budget", type=positive, help="in bytes (default: a tenth of the decoded data)")
    add_json_flag(parser)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="default: all")
    parser.add_argument("--runs", type=positive, default=3, help="of all the rows (default: 3)")
    parser.add_argument("--jobs", type=positive, default=1, help="cases at a time, on cores of their own")
    parser.set_defaults(rows=32_000_000)
    arguments = parser.parse_args(argv)
    if arguments.jobs > len(os.sched_getaffinity(0)):
        parser.error("--jobs exceeds the number of cores")
    return arguments


def main(argv: list[str] | None = None) -> int:
    arguments = _arguments(argv)
    rows, device, jobs = arguments.rows, arguments.device, arguments.jobs
    budget = arguments.budget or rows * ROW_BYTES // SCALE
    folders = [generate(arguments.data, each) for each in (WARM_UP_ROWS, max(1, rows // SCALE), rows)]
    cores, free_cores = sorted(os.sched_getaffinity(0)), SimpleQueue()
    for job in range(jobs):
        free_cores.put(cores[job * (len(cores) // jobs) :][: len(cores) // jobs])

    def checked(name: str) -> dict:
        with TemporaryDirectory(dir=arguments.data) as folder:
            out, own = Path(folder, "out"), free_cores.get()
            try:
                found = in_fresh_process(run_case, name, folders, out, device, budget, arguments.runs, own)
                # Checking takes a core, which must not be one that the next case is timed on.
                os.sched_setaffinity(0, own)
                wrong = [f"WRONG {column}" for column in wrong_columns(name, folders[-1], out)]
            except Exception:
                print(f"{name:12}FAILED\n{traceback.format_exc()}", flush=True)
                return {"failures": ["FAILED"], "failed": True}
            finally:
                free_cores.put(own)
        failures = wrong + misses(found, budget, MAX_GROWTH.get(name, math.inf))
        times = f"{found.tenth_seconds:9.2f}{found.seconds:9.2f}{found.seconds / found.tenth_seconds:7.1f}"
        peaks = f"{found.host_bytes / budget:13.2f}{found.gpu_bytes / budget:12.2f}"
        growth = "{:13.2f}{:12.2f}".format(*found.growth)
        print(f"{name:12}{times}{peaks}{growth}  {', '.join(failures) or 'ok'}", flush=True)
        return {**asdict(found), "failures": failures, "failed": bool(wrong)}

    print(f"memory: {rows:,} rows of {ROW_BYTES} bytes, budget {budget / 1e6:,.0f} MB, device {device}")
    print(f"{jobs} at a time, each on {len(cores) // jobs} cores")
    print(
        f"{'case':12}{'tenth s':>9}{'all s':>9}{'ratio':>7}{'host/budget':>13}{'GPU/budget':>12}"
        f"{'host growth':>13}{'GPU growth':>12}"
    )
    with ThreadPoolExecutor(jobs) as pool:
        results = dict(zip(arguments.cases, pool.map(checked, arguments.cases), strict=True))
    arguments.budget = budget
    write_result(arguments, [{"case": name, **own} for name, own in results.items()])
    return int(any(result["failures"] for result in results.values()))
