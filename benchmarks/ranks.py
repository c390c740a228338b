"""The CPU time that several ranks take for a Groupby and a write, against that of one rank.

Events are grouped into each session's lists, in order of time. Each job runs once on a few rows, which loads
its kernels, and is then timed. The ranks' times are added up, so the machine needs no core for each.
It fails if the outputs differ, or if the ratio is over the limit.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import headrace as hr
from benchmarks.arguments import data_parser, positive
from benchmarks.sessions import LISTED
from benchmarks.sessions.events import generate
from headrace import ops

MAX_RATIO = 1.6
WARM_UP_ROWS = 300_000


def group_and_write(raw: hr.Dataset, out: Path) -> tuple[float, float]:
    """This process's CPU time, and the part of it that the system took."""
    began, system = time.process_time(), os.times().system
    aggs = dict.fromkeys(LISTED, "list") | {"item": ["list", "count"]}
    workflow = hr.Workflow(["session", *LISTED] >> ops.Groupby("session", sort_cols="time", aggs=aggs))
    workflow.fit(raw).transform(raw).to_parquet(out, overwrite=True)
    return time.process_time() - began, os.times().system - system


def run_rank(files: list[str], out: Path, runs: int) -> None:
    rank, raw = hr.init(device="cpu").rank, hr.Dataset(files, device="cpu")
    group_and_write(raw.slice(0, min(WARM_UP_ROWS, raw.num_rows)), out / "sessions")
    seconds = [group_and_write(raw, out / "sessions") for _ in range(runs)]
    (out / f"seconds-{rank}.json").write_text(json.dumps(seconds))


def run_job(ranks: int, out: Path) -> tuple[float, float]:
    """The times of the median run, added up over the ranks."""
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    job = [f"--nproc-per-node={ranks}", "-m", "benchmarks.ranks", *sys.argv[1:], f"--rank-out={out}"]
    subprocess.run([sys.executable, *launcher, *job], check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    by_rank = [json.loads(file.read_text()) for file in out.glob("seconds-*.json")]
    runs = sorted(np.sum(by_rank, axis=0).tolist())
    total, system = runs[len(runs) // 2]
    print(f"Ranks: {ranks}. CPU time: {total:.2f} s, of which {system:.2f} s in the system.", flush=True)
    return total, system


def main() -> int:
    parser = data_parser(__doc__)
    parser.add_argument("--ranks", type=positive, default=4, help="default: %(default)s")
    parser.add_argument("--runs", type=positive, default=3, help="default: %(default)s")
    parser.add_argument("--rank-out", type=Path, help="given to the ranks by the benchmark itself")
    arguments = parser.parse_args()
    logs = generate(arguments.data, arguments.rows)
    if arguments.rank_out:
        run_rank(logs.files, arguments.rank_out, arguments.runs)
        return 0
    folders = [arguments.data / "ranks" / name for name in ("one", "several")]
    (one, _), (several, _) = map(run_job, (1, arguments.ranks), folders)
    first, second = (pq.read_table(sorted((folder / "sessions").glob("*.parquet"))) for folder in folders)
    shutil.rmtree(arguments.data / "ranks")
    print(f"The ratio is {several / one:.2f}, and its limit {MAX_RATIO}.")
    print("The outputs are equal." if (is_equal := first.equals(second)) else "The outputs differ.")
    return int(not is_equal or several > MAX_RATIO * one)


if __name__ == "__main__":
    sys.exit(main())
