"""The hardware and software that a result was measured on."""

import os
import platform
import re
import shutil
import subprocess
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

_OURS = (
    "torch",
    "pyarrow",
    "numba",
    "triton",
    "distributed",
    "nvidia-libnvcomp-cu12",
    "nvidia-libnvcomp-cu13",
)
_PEERS = ("polars", "duckdb", "nvtabular", "faiss-cpu", "implicit", "lightgbm", "fastapi", "litserve")


@cache
def describe_machine() -> dict[str, object]:
    versions = {"python": platform.python_version()}
    for package in (*_OURS, *_PEERS):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return {"cpu": _cpu_name(), "cores": CORES, "gpus": _gpu_names(), "versions": versions}


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return found[1] if found else platform.machine()


def _gpu_names() -> list[str]:
    """Not from PyTorch, which would take seconds to import and open the GPU in this process."""
    if not shutil.which("nvidia-smi"):
        return []
    asked = subprocess.run(
        ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], capture_output=True, text=True
    )
    return [] if asked.returncode else asked.stdout.splitlines()
