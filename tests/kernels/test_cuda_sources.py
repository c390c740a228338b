import shutil
import subprocess
from pathlib import Path

import pytest

from headrace.kernels import cuda
from headrace.kernels.cuda import compiler

NAMES = sorted(path.stem for path in Path(cuda.__file__).parent.glob("*.cu"))


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("name", NAMES)
def test_it_compiles_for_the_oldest_card_that_the_compiler_knows(name, tmp_path):
    known = subprocess.run(["nvcc", "--list-gpu-code"], capture_output=True, text=True, check=True).stdout
    (tmp_path / "kernel.cu").write_text(compiler.source_of(name))
    command = ["nvcc", "-std=c++17", "-Werror=all-warnings", "-cubin", "kernel.cu"]
    command.append("-arch=sm_70" if "sm_70" in known else "-arch=sm_75")
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
