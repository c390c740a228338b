"""Generate synthetic rows shaped like Criteo's click logs, in three forms that hold the same rows.

A row is a label, 13 log-normal counts and 26 Zipf-distributed keys. The forms are Parquet with int32
keys, Parquet with the keys as 8-character hex strings, and headerless TSV like the published logs.
"""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.arguments import add_names, data_parser
from benchmarks.machine import CORES

ID_SPACES = (
    40_000_000, 39_060, 17_295, 7_424, 20_265, 3, 7_122, 1_543, 63, 40_000_000, 3_067_956, 405_282, 10,
    2_209, 11_938, 155, 4, 976, 14, 40_000_000, 40_000_000, 40_000_000, 590_152, 12_973, 108, 36,
)  # fmt: skip
LABEL = "label"
CONTINUOUS = [f"I{number}" for number in range(1, 14)]
CATEGORICAL = [f"C{number}" for number in range(1, 27)]
COLUMNS = [LABEL, *CONTINUOUS, *CATEGORICAL]
FORMS = ("int32", "hex", "tsv")

SEED = 0
ROWS_PER_FILE = 1_000_000
ZIPF_EXPONENT = 1.1
CLICK_RATE = 0.03
NULL_COUNT_RATE = 0.2
NULL_KEY_RATE = 0.03


@dataclass(frozen=True)
class Logs:
    """One form of the data on disk."""

    form: str
    files: list[str]


def logs_in(data: Path, rows: int, form: str) -> Logs:
    folder, suffix = data / f"criteo-{rows}" / form, "tsv" if form == "tsv" else "parquet"
    return Logs(form, [str(folder / f"part-{part:05}.{suffix}") for part in range(_file_count(rows))])


def generate(data: Path, rows: int, forms: Sequence[str]) -> list[Logs]:
    """Write whichever files are missing under `data`, and return the logs of each form."""
    every_form = [logs_in(data, rows, form) for form in forms]

    def write_part(part: int) -> None:
        paths = {logs.form: Path(logs.files[part]) for logs in every_form}
        missing = [form for form in forms if not paths[form].exists()]
        if not missing:
            return
        table = draw_rows(min(ROWS_PER_FILE, rows - part * ROWS_PER_FILE), part)
        with_text = with_hex_keys(table) if missing != ["int32"] else None
        for form in missing:
            write_whole(table if form == "int32" else with_text, paths[form])

    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(write_part, range(_file_count(rows))))
    return every_form


def _file_count(rows: int) -> int:
    return -(-rows // ROWS_PER_FILE)


def draw_rows(rows: int, part: int) -> pa.Table:
    random = np.random.default_rng([SEED, part])

    def with_nulls(values: np.ndarray, rate: float) -> pa.Array:
        return pa.array(values, mask=random.random(rows, np.float32) < rate)

    columns = {LABEL: (random.random(rows) < CLICK_RATE).astype(np.int32)}
    for name in CONTINUOUS:
        # Counts start at -1, as some of Criteo's do, so that clipping has work to do.
        counts = random.lognormal(2.0, 1.5, rows).astype(np.int32) - 1
        columns[name] = with_nulls(counts, NULL_COUNT_RATE)
    for salt, (name, id_space) in enumerate(zip(CATEGORICAL, ID_SPACES, strict=True)):
        columns[name] = with_nulls(scramble(zipf_ranks(random, id_space, rows), salt), NULL_KEY_RATE)
    return pa.table(columns)


def zipf_ranks(random: np.random.Generator, id_space: int, size: int) -> np.ndarray:
    """Exact Zipf draws from 1..id_space, by Hormann and Derflinger's rejection-inversion."""
    power = 1 - ZIPF_EXPONENT

    def integral(x: np.ndarray | float) -> np.ndarray | float:
        return x**power / power

    area = random.uniform(integral(1.5) - 1, integral(id_space + 0.5), size)
    ranks = np.rint((area * power) ** (1 / power)).clip(1, id_space)
    rejected = np.flatnonzero(area < integral(ranks + 0.5) - ranks**-ZIPF_EXPONENT)
    if len(rejected):
        ranks[rejected] = zipf_ranks(random, id_space, len(rejected))
    return ranks.astype(np.uint32)


def scramble(ranks: np.ndarray, salt: int) -> np.ndarray:
    """MurmurHash3's finaliser. It is one-to-one, so distinct ranks stay distinct keys."""
    keys = ranks + np.uint32(salt * 0x9E3779B9 % 2**32)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        keys ^= keys >> shift
        keys *= np.uint32(factor)
    return (keys ^ (keys >> 16)).view(np.int32)


def with_hex_keys(table: pa.Table) -> pa.Table:
    return pa.table(
        {name: _to_hex(table[name].chunk(0)) if name in CATEGORICAL else table[name] for name in COLUMNS}
    )


def _to_hex(keys: pa.Array) -> pa.Array:
    halves = keys.drop_null().to_numpy().astype(">i4").view(">u2")
    offsets = np.zeros(len(keys) + 1, np.int32)
    np.cumsum(keys.is_valid().to_numpy(zero_copy_only=False), out=offsets[1:])
    buffers = [keys.buffers()[0], pa.py_buffer(offsets * 8), pa.py_buffer(_four_hex_digits()[halves])]
    return pa.Array.from_buffers(pa.string(), len(keys), buffers)


@cache
def _four_hex_digits() -> np.ndarray:
    return np.frombuffer(np.arange(2**16).astype(">u2").tobytes().hex().encode(), np.uint32)


def write_whole(table: pa.Table, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # A file gets its name only once it is whole, so an interrupted run is never mistaken for data.
    unfinished = path.with_name(f".{path.name}.unfinished")
    if path.suffix == ".tsv":
        options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
        pyarrow.csv.write_csv(table, unfinished, options)
    else:
        pq.write_table(table, unfinished)
    unfinished.replace(path)


def main() -> None:
    parser = data_parser(__doc__)
    add_names(parser, "--forms", FORMS)
    arguments = parser.parse_args()
    start = time.perf_counter()
    for logs in generate(arguments.data, arguments.rows, arguments.forms):
        size = sum(Path(file).stat().st_size for file in logs.files)
        print(f"{logs.form:6} {size / 1e6:8,.0f} MB in {Path(logs.files[0]).parent}")
    print(f"{arguments.rows:,} rows, {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
