"""Runs the scripts in examples/merlin with NVTabular itself, and keeps their outputs for the tests.

    NVTABULAR_PYTHON -m benchmarks.nvtabular_comparison.record_examples

Besides what `benchmarks/nvtabular_peer.py` lists, that Python needs:

    pip install --no-deps transformers4rec==23.12.0 merlin-models==23.8.1
"""

import runpy
import shutil
import sys
import warnings
from contextlib import chdir, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[2]
KEPT = ("*/part_*.parquet", "*/schema.pbtxt", "*/_metadata.json", "days/*/*", "workflow/categories/unique.*")


def mend_splits_on_the_cpu() -> None:
    """Transformers4Rec's CPU code names a class that Dask lacks, and then runs the GPU's code as well.

    Merlin's `partition_on`, which it calls, uses a method that only cuDF's frames have.
    """
    import dask.dataframe
    import pandas
    from transformers4rec.utils import data_utils

    dask.DataFrame = dask.dataframe.DataFrame
    pandas.DataFrame.searchsorted = lambda keys, wanted, side: keys.iloc[:, 0].searchsorted(wanted.iloc[:, 0])
    data_utils._save_time_based_splits_gpu = lambda *arguments, **keywords: None


def record(script: Path, target: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(parents=True)
    with TemporaryDirectory() as scratch, chdir(scratch), (target / "printed.txt").open("w") as printed:
        Path("script.py").write_text(script.read_text().replace("headrace.compat.", ""))
        sys.argv = ["script.py", scratch]
        with redirect_stdout(printed):
            runpy.run_path("script.py", run_name="__main__")
        for file in (file for pattern in KEPT for file in Path().glob(pattern) if file.parts[0] != "raw"):
            (target / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, target / file)


if __name__ == "__main__":
    # It warns at length about the GPU libraries and frameworks that it does not find.
    warnings.simplefilter("ignore")
    mend_splits_on_the_cpu()
    for script in sorted(ROOT.glob("examples/merlin/*.py")):
        record(script, ROOT / "tests/compat/nvtabular_outputs" / script.stem)
