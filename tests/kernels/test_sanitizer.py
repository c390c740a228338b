"""The CUDA kernels under compute-sanitizer, with every tensor in an allocation of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]

PYTEST = ["-m", "pytest", "-q", "-x", "-m", "gpu", "-p", "no:cacheprovider"]
WRITE_PAST_THE_END = """
import torch
from headrace.kernels.hashing import histogram
histogram(torch.tensor([100_000], dtype=torch.int32, device="cuda"), 1).cpu()
"""


def sanitized(*arguments):
    command = ["compute-sanitizer", "--error-exitcode", "9", "--report-api-errors", "no"]
    # PyTorch's own kernels are many, and slow to instrument.
    command += ["--kernel-name-exclude", "kns=at6native", "--kernel-name-exclude", "kns=cub"]
    return subprocess.run(
        [*command, sys.executable, *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        capture_output=True,
        text=True,
    )


def assert_clean(result):
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    assert "ERROR SUMMARY: 0 errors" in result.stdout


def test_the_sanitizer_sees_our_kernels():
    assert "Invalid __global__" in sanitized("-c", WRITE_PAST_THE_END).stdout


def test_damaged_parquet(tmp_path):
    result = sanitized("-m", "tests.io.fuzzing", tmp_path, "cuda:0", "240", "2")
    assert_clean(result)
    assert result.stdout.count("refused") == 3


@pytest.mark.parametrize(
    "tests",
    [
        "kernels/test_inflate.py kernels/test_gather.py kernels/test_hashing.py kernels/test_sorting.py",
        "kernels/test_adagrad.py kernels/test_interaction.py",
        "kernels/test_pooling.py kernels/test_cross.py",
        "temporal/test_against_loops.py temporal/test_rules.py",
        "io/test_parquet_writing.py::test_any_table_reads_back_equal",
        "io/test_csv.py::test_any_text_is_refused_or_read_as_python_reads_it",
    ],
)
def test_other_kernels(tests):
    assert_clean(sanitized(*PYTEST, *(f"tests/{each}" for each in tests.split())))
