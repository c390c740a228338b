import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from headrace.kernels import cuda
from headrace.kernels.cuda import compiler

KERNELS = Path(cuda.__file__).parents[1]

SCRIPT = """
import sys, pyarrow as pa, pyarrow.parquet as pq, headrace as hr
from headrace import ops
pq.write_table(pa.table({"a": ["x", "y", None] * 9, "b": [1, 2, None] * 9}), sys.argv[1] + "/in.parquet")
raw = hr.Dataset(sys.argv[1] + "/in.parquet", device="cpu")
encoded = hr.Workflow(["a", "b"] >> ops.Categorify()).fit_transform(raw)
written = encoded.to_parquet(sys.argv[1] + "/out", overwrite=True)
assert len(list(hr.Loader(written, 9, shuffle=True))) == 3
"""


def test_a_second_process_compiles_nothing(tmp_path):
    command, environment = [sys.executable, "-c", SCRIPT, tmp_path], os.environ | {"NUMBA_DEBUG_CACHE": "1"}
    _, second = (subprocess.check_output(command, env=environment, text=True) for _ in range(2))
    assert "data loaded from" in second
    assert "data saved to" not in second


KERNEL = """
from headrace import constants, helpers
from headrace.constants import TABLE
from headrace.kernels.cpu.primitives import bit_length, compiled

@compiled
def digits():
    return bit_length(1), helpers.helper(), constants.NUMBER, TABLE[0]

print(*digits(), sum(digits.stats.cache_hits.values()))
"""
HELPERS = """
from headrace.constants import INNER
from headrace.kernels.cpu.primitives import compiled

@compiled
def helper():
    return 1 * INNER
"""
NUMBAS_OWN_CACHE = "dispatcher._cache = KernelCache(function)", "dispatcher.enable_caching(); raise OSError"


class Installation:
    """A package with Headrace's decorator and one kernel, which can be upgraded in place as pip does."""

    def __init__(self, root):
        self.root, self.package = root, root / "headrace"
        (self.package / "kernels/cpu").mkdir(parents=True)
        for name in ("primitives.py", "disk_cache.py"):
            shutil.copy(KERNELS / "cpu" / name, self.package / "kernels/cpu")
        for folder in ("", "kernels", "kernels/cpu"):
            (self.package / folder / "__init__.py").touch()
        (self.package / "kernel.py").write_text(KERNEL)
        (self.package / "helpers.py").write_text(HELPERS)
        (self.package / "constants.py").write_text(
            "import numpy\nNUMBER = 1\nINNER = 1\nTABLE = numpy.array([1])"
        )

    def change(self, name, old, new):
        text = (self.package / name).read_text()
        assert old in text
        (self.package / name).write_text(text.replace(old, new))

    def run(self):
        """The kernel's four numbers, and whether it came from the cache."""
        environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA")}
        environment |= dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(self.root / "home"))
        command = [sys.executable, "-B", "-c", "import headrace.kernel"]
        printed = subprocess.check_output(command, env=environment | {"PYTHONPATH": ""}, cwd=self.root)
        *numbers, hits = map(int, printed.split())
        return numbers, bool(hits)


def test_an_upgrade_of_only_a_helper_or_a_constant_runs_the_new_code(tmp_path):
    installed = Installation(tmp_path)
    installed.change("kernels/cpu/primitives.py", *NUMBAS_OWN_CACHE)  # As the first release had it.
    assert installed.run() == ([1, 1, 1, 1], False)
    installed.change("kernels/cpu/primitives.py", *reversed(NUMBAS_OWN_CACHE))
    for change, expected in [
        (("kernels/cpu/primitives.py", "bits += 1", "bits += 2"), [2, 1, 1, 1]),
        (("kernels/cpu/primitives.py", "bits += 2", "bits += 3"), [3, 1, 1, 1]),
        (("helpers.py", "1 * INNER", "2 * INNER"), [3, 2, 1, 1]),
        (("constants.py", "INNER = 1", "INNER = 2"), [3, 4, 1, 1]),
        (("constants.py", "NUMBER = 1", "NUMBER = 5"), [3, 4, 5, 1]),
        (("constants.py", "[1]", "[6]"), [3, 4, 5, 6]),
    ]:
        installed.change(*change)
        assert installed.run() == (expected, False)
    assert installed.run() == ([3, 4, 5, 6], True)
    assert len(list(installed.package.glob("__pycache__/kernel.*.nbi"))) == 1


@pytest.mark.parametrize("has_home", [True, False])
def test_an_installation_that_cannot_be_written_to_runs_the_new_code(tmp_path, has_home):
    installed = Installation(tmp_path)
    # A file in a folder's place stops root too, which permissions do not.
    for folder in ("", "kernels/cpu"):
        (installed.package / folder / "__pycache__").touch()
    if not has_home:
        (tmp_path / "home").touch()
    assert installed.run() == ([1, 1, 1, 1], False)
    assert any(tmp_path.glob("home/**/*.nbi")) == has_home
    installed.change("helpers.py", "1 * INNER", "2 * INNER")
    assert installed.run() == ([1, 2, 1, 1], False)


def test_the_text_that_the_gpus_cache_is_keyed_on_holds_all_of_a_kernels_source():
    headers = [header.read_text() for header in KERNELS.glob("cuda/*.cuh")]
    sources = [compiler.source_of(file.stem) for file in KERNELS.glob("cuda/*.cu")]
    assert headers
    assert sources
    for source in sources:
        assert not re.search(r"#\s*include", source)
        assert all(header in source for header in headers)


@pytest.mark.parametrize("fault", [None, "cut short", "no folder"])
def test_a_gpu_kernel_is_compiled_again_only_if_its_binary_is_not_whole(tmp_path, monkeypatch, fault):
    compiled = []
    monkeypatch.setattr(compiler, "_compiled", lambda *given: compiled.append(given) or repr(given).encode())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    if fault == "no folder":
        (tmp_path / "headrace").touch()
    first = compiler.binary_of("sorting", (9, 0))
    if fault == "cut short":
        (file,) = tmp_path.glob("headrace/*")
        file.write_bytes(file.read_bytes()[:-1])
    assert compiler.binary_of("sorting", (9, 0)) == first
    assert len(compiled) == (2 if fault else 1)
    assert first not in (
        compiler.binary_of("sorting", (8, 0)),
        compiler.binary_of("sorting", (9, 0), ["A=1"]),
    )
