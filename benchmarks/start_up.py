"""Time Preprocess in a new process: the first time after installing, and then with its kernels cached.

The clock starts after `import torch` and opening the GPU, and the whole process is timed too. The first time
has empty caches of kernels. On a GPU with 32 million rows, it fails over 6 s the first time or 1.8 s later.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.arguments import data_parser, positive
from benchmarks.criteo_shaped import Logs, generate
from benchmarks.results import add_json_flag, write_result

MAX_SECONDS, JUDGED_ROWS = {"first time": 6.0, "new process": 1.8}, 32_000_000
CACHES = ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "CUDA_CACHE_PATH", "TRITON_CACHE_DIR")


# As a program of its own, so that nothing is imported before its time.
PROGRAM = """
import sys, time, torch
device, out, *files = sys.argv[1:]
torch.zeros(1, device=device).item()
began = time.perf_counter()
from headrace import Dataset, Workflow
from benchmarks.engines.with_headrace import Logs, preprocess
imported = time.perf_counter()
preprocess(Logs("int32", files), out, device=device)
print(time.perf_counter() - began, imported - began)
"""


def timed(logs: Logs, folder: Path, device: str) -> dict[str, float]:
    caches = {name: str(folder.resolve() / name) for name in CACHES}
    command, began = [sys.executable, "-c", PROGRAM, device, folder / "out", *logs.files], time.perf_counter()
    seconds, imports = map(float, subprocess.check_output(command, env=os.environ | caches).split())
    whole = time.perf_counter() - began
    shutil.rmtree(folder / "out")
    return {"seconds": seconds, "import_seconds": imports, "process_seconds": whole}


def main(argv: list[str] | None = None) -> int:
    parser = data_parser(__doc__)
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    parser.add_argument("--runs", type=positive, default=3, help="new processes after the first (default: 3)")
    add_json_flag(parser)
    arguments = parser.parse_args(argv)
    (logs,) = generate(arguments.data, arguments.rows, ["int32"])
    is_judged, results = arguments.device != "cpu" and arguments.rows == JUDGED_ROWS, []
    with tempfile.TemporaryDirectory(dir=arguments.data) as folder:
        for case, count in zip(MAX_SECONDS, (1, arguments.runs), strict=True):
            runs = [timed(logs, Path(folder), arguments.device) for _ in range(count)]
            seconds, imports, whole = (median(run[name] for run in runs) for name in runs[0])
            print(f"{case}: {seconds:.2f} s, with {imports:.2f} s of imports. Whole process: {whole:.2f} s.")
            results.append({"case": case, "runs": runs, "slow": is_judged and seconds > MAX_SECONDS[case]})
            write_result(arguments, results)
    return int(any(result["slow"] for result in results))


if __name__ == "__main__":
    sys.exit(main())
