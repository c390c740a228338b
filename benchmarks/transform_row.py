"""Time `workflow.transform` of one row with the Criteo workflow, on one CPU core.

The rows differ from call to call and have nulls and unseen keys. Each result is also checked against
the batch path. The status is 1 if one differs, or if a median misses the target.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

import headrace as hr
from benchmarks.arguments import add_names, positive
from benchmarks.criteo_shaped import CATEGORICAL, CONTINUOUS, NULL_COUNT_RATE, NULL_KEY_RATE
from benchmarks.machine import describe_machine
from benchmarks.outputs import ATOL, RTOL
from benchmarks.results import add_json_flag, write_result
from headrace import ops

TARGET_MS = 2.0
# A frame that is made from a dict gives a null no type, so its schema changes from row to row.
FRAMES = ("arrow", "arrow-from-dict", "pandas", "pandas-from-dict")


def rows_of(keys: np.ndarray, form: str, random: np.random.Generator) -> pa.Table:
    def with_nulls(values: pa.Array, rate: float) -> pa.Array:
        return values.take(pa.array(random.permutation(len(values)), mask=random.random(len(values)) < rate))

    counts = pa.array(random.lognormal(2, 2, len(keys)).astype(np.int64) - 2)
    typed = pa.array(keys).cast(pa.string() if form == "text" else pa.int64())
    return pa.table(
        {name: with_nulls(counts, NULL_COUNT_RATE) for name in CONTINUOUS}
        | {name: with_nulls(typed, NULL_KEY_RATE) for name in CATEGORICAL}
    )


def fitted_workflow(rows: pa.Table) -> hr.Workflow:
    counts = CONTINUOUS >> ops.FillMissing() >> ops.Clip(min_value=0) >> ops.LogOp() >> ops.Normalize()
    return hr.Workflow(counts + (CATEGORICAL >> ops.Categorify())).fit(hr.Dataset(rows, device="cpu"))


def equals_batch(workflow: hr.Workflow, rows: pa.Table, frames: list[Any]) -> bool:
    batch = workflow.transform(hr.Dataset(rows, device="cpu")).to_arrow()
    served = pa.concat_tables(pa.table(workflow.transform(frame)) for frame in frames)
    return all(served[name].equals(batch[name]) for name in CATEGORICAL) and all(
        np.allclose(served[name], batch[name], RTOL, ATOL) for name in CONTINUOUS
    )


def milliseconds(work: Callable[[], object]) -> tuple[float, float]:
    """By the clock, and of this thread's CPU time."""
    wall, cpu = time.perf_counter(), time.thread_time()
    work()
    return 1000 * (time.perf_counter() - wall), 1000 * (time.thread_time() - cpu)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--values", type=positive, nargs="+", default=[100, 1_000_000], help="in each of the 26 vocabularies"
    )
    parser.add_argument("--calls", type=positive, default=300, help="default: %(default)s")
    parser.add_argument("--target-ms", type=float, default=TARGET_MS, help="default: %(default)s")
    add_names(parser, "--keys", ("integers", "text"))
    add_names(parser, "--frames", FRAMES)
    add_json_flag(parser)
    arguments, random, failed, results = parser.parse_args(), np.random.default_rng(0), False, []
    print(f"transform: one row on {describe_machine()['cpu']}, target {arguments.target_ms} ms")
    print(f"{'values':>10}  {'keys':9}{'frame':16}{'median ms':>10}{'p99 ms':>8}{'CPU ms':>8}  note")
    for size in arguments.values:
        for form in arguments.keys:
            workflow = fitted_workflow(rows_of(10_000_000 + np.arange(size), form, random))
            rows = rows_of(10_000_000 + random.integers(0, size * 1.1, arguments.calls), form, random)
            for kind in arguments.frames:
                frames = _single_rows(rows, kind)
                workflow.transform(frames[0])  # It builds the plan and the indexes.
                wall, cpu = zip(
                    *(milliseconds(partial(workflow.transform, each)) for each in frames), strict=True
                )
                is_right = equals_batch(workflow, rows, frames)
                case = {"values": size, "keys": form, "frame": kind}
                results.append(case | {"milliseconds": np.round(wall, 3), "failed": not is_right})
                write_result(arguments, results)
                is_fast = statistics.median(wall) < arguments.target_ms
                note = "DIFFERS from the batch" if not is_right else "" if is_fast else "MISSES the target"
                failed |= bool(note)
                median, slow, own = statistics.median(wall), np.quantile(wall, 0.99), statistics.median(cpu)
                figures = f"{median:10.2f}{slow:8.2f}{own:8.2f}"
                print(f"{size:10,}  {form:9}{kind:16}{figures}  {note}", flush=True)
    return int(failed)


def _single_rows(rows: pa.Table, kind: str) -> list[Any]:
    if kind == "arrow":
        return [rows.slice(row, 1) for row in range(len(rows))]
    if kind == "arrow-from-dict":
        return [pa.Table.from_pylist([row]) for row in rows.to_pylist()]
    import pandas

    if kind == "pandas-from-dict":
        return [pandas.DataFrame([row]) for row in rows.to_pylist()]
    frame = rows.to_pandas()
    return [frame.iloc[[row]].reset_index(drop=True) for row in range(len(rows))]


if __name__ == "__main__":
    sys.exit(main())
