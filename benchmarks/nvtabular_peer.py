"""Time Preprocess in NVTabular 23.08 on the CPU, with its default settings.

NVTabular's pins conflict with Headrace's, so it needs a Python 3.11 environment of its own:

    pip install numpy==1.26.4 pandas==1.5.3 pyarrow==14.0.2 dask==2023.5.1 distributed==2023.5.1 \\
      numba==0.68.1 scipy==1.17.1 tqdm tensorflow-metadata==1.21.0 betterproto==1.2.5 \\
      npy-append-array==0.9.19 pynvml==11.4.1
    pip install --no-deps nvtabular==23.8.0 merlin-core==23.8.0 merlin-dataloader==23.8.0

Generate the data first from Headrace's environment, with `python -m benchmarks.criteo_shaped`.
"""

import shutil
import sys
import warnings
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.arguments import add_names, timing_parser, warm_runs
from benchmarks.criteo_shaped import CATEGORICAL, COLUMNS, CONTINUOUS, LABEL, Logs, logs_in
from benchmarks.engines import with_pyarrow
from benchmarks.measure import Measurement, Runs, measure, measure_process
from benchmarks.outputs import ATOL, RTOL, bytes_in, parquet_files, read_output
from benchmarks.report import Report, Result


def time_nvtabular(logs: Logs, scratch: Path, runs: int) -> tuple[Measurement, None]:
    # It warns at length about the GPU libraries and frameworks that it does not find.
    warnings.simplefilter("ignore")
    import nvtabular as nvt
    from nvtabular import ops

    def preprocess() -> None:
        raw = nvt.Dataset(logs.files, engine="parquet", cpu=True)
        logged = CONTINUOUS >> ops.FillMissing() >> ops.Clip(min_value=0) >> ops.LogOp()
        counts = logged >> ops.Normalize(out_dtype=np.float32)
        ids = CATEGORICAL >> ops.Categorify(out_path=str(scratch / "vocabularies"), dtype=np.int32)
        nvt.Workflow(counts + ids + [LABEL]).fit(raw).transform(raw).to_parquet(str(scratch / "rows"))

    return measure(preprocess, Runs(runs), reset=partial(shutil.rmtree, scratch, ignore_errors=True)), None


def unequal_columns(actual: pa.Table, expected: pa.Table) -> list[str]:
    """NVTabular leaves the order of tied keys open, so its ids need only match up to that order."""

    def equal(name: str) -> bool:
        ours, theirs = actual[name].to_numpy(), expected[name].to_numpy()
        if name in CONTINUOUS:
            return np.allclose(ours, theirs, RTOL, ATOL)
        if name == LABEL:
            return np.array_equal(ours, theirs)
        renamed = np.zeros(ours.max() + 1, theirs.dtype)
        renamed[ours] = theirs
        same_counts = np.array_equal(np.bincount(ours), np.bincount(theirs))
        return same_counts and np.array_equal(renamed[ours], theirs)

    return [name for name in COLUMNS if len(actual) != len(expected) or not equal(name)]


def main() -> int:
    parser = timing_parser(__doc__)
    add_names(parser, "--forms", ("int32", "hex"))
    arguments = parser.parse_args()
    if arguments.device != "cpu":
        parser.error("NVTabular is measured on the CPU only")
    report = Report("preprocess", arguments)
    for form in arguments.forms:
        # This environment's old pyarrow would write different files from those that the others read.
        logs = logs_in(arguments.data, arguments.rows, form)
        if not all(Path(file).exists() for file in logs.files):
            parser.error(f"first run: python -m benchmarks.criteo_shaped --rows {arguments.rows}")
        with TemporaryDirectory(prefix="output-", dir=arguments.data) as scratch:
            theirs, reference = Path(scratch) / "nvtabular", Path(scratch) / "pyarrow"
            timed, _ = measure_process(time_nvtabular, logs, theirs, warm_runs(arguments, is_peer=True))
            with_pyarrow.preprocess(logs, reference)
            # Its files are numbered without padding, so a longer name comes later.
            files = sorted(parquet_files(theirs / "rows"), key=lambda file: (len(file), file))
            wrong = unequal_columns(pq.read_table(files), read_output(reference))
            note = f"DIFFERS from pyarrow in {', '.join(wrong)}" if wrong else "equals pyarrow up to ties"
            report.add(Result(form, "nvtabular", timed, note, bool(wrong), bytes_in(theirs / "rows")))
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
