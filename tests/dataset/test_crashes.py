import errno
import fcntl
import os
import pickle
import shutil
import subprocess
import sys
import time
from itertools import chain
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace import ops
from headrace.dataset import dataset_of, lazy_table_of
from headrace.dataset.output import Output, _sample_sizes, commit, plan_tasks, sample_ranges
from headrace.io.commit.destination import MARKER, STAGING, Destination
from headrace.io.commit.output_committer import OutputCommitter
from headrace.io.fingerprint import UNKNOWN
from headrace.schema import Schema
from tests.dataset import writing_job
from tests.tables import write_files

ROWS = 60_000


def entries(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def parts(count):
    return [f"part-{number:05}.parquet" for number in range(count)]


def ids(folder):
    return pq.read_table(folder)["id"].to_pylist()


@pytest.fixture
def job(tmp_path, device):
    started = []

    def start(fate):
        source = write_files(tmp_path / "in", [ROWS], row_group_size=1000)
        line = [sys.executable, writing_job.__file__, fate, source, tmp_path / "all/out", str(device)]
        environment = os.environ | {"PYTHONPATH": str(Path(hr.__file__).parents[1])}
        started.append(subprocess.Popen(line, env=environment, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_a_killed_write_is_refused_and_then_resumed(job, device, tmp_path, rows_written):
    out, process, deadline = tmp_path / "all/out", job("stall"), time.monotonic() + 200
    while sum(file.stat().st_size > 0 for file in out.glob(f"{STAGING}/*.json")) <= writing_job.FINISHED:
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.05)
    with pytest.raises(hr.HeadraceError, match="Another process is writing"):
        hr.Dataset(pa.table({"id": [1]})).to_parquet(out, overwrite=True)
    process.kill()
    process.wait(30)

    for source in (out, out.parent, f"{out}/*.parquet", f"{out}/part-*", f"{out.parent}/*/part-*.parquet"):
        with pytest.raises(hr.HeadraceError, match="out is unfinished"):
            hr.Dataset(source)
    with pytest.raises(pa.ArrowInvalid):
        pq.read_table(out)
    with pytest.raises(duckdb.Error, match="UNFINISHED"):
        duckdb.read_parquet(f"{out}/*.parquet")

    writing_job.features(tmp_path / "in", device).to_parquet(out, output_files=writing_job.FILES)
    assert 0 < sum(rows_written) <= ROWS - ROWS // writing_job.FILES * writing_job.FINISHED
    assert pq.read_table(out).to_pydict() == {"code": list(range(3, ROWS + 3)), "id": list(range(ROWS))}
    assert entries(out) == parts(writing_job.FILES)


def test_a_full_disk_keeps_the_old_output(job, device, tmp_path, rows_written):
    out = tmp_path / "all/out"
    hr.Dataset(pa.table({"id": range(9)})).to_parquet(out, output_files=9)
    assert "File too large" in job("fill").communicate(timeout=200)[0]
    assert ids(out) == hr.Dataset(out).to_arrow()["id"].to_pylist() == list(range(9))

    rows_written.clear()
    again = writing_job.features(tmp_path / "in", device)
    again.to_parquet(out, output_files=writing_job.FILES, overwrite=True)
    assert 0 < sum(rows_written) < ROWS
    assert ids(out) == list(range(ROWS))
    assert entries(out) == parts(writing_job.FILES)


@pytest.mark.parametrize("options", [{"output_files": 2}, {"partition_on": "key"}])
def test_a_crash_at_any_step_leaves_the_old_the_new_or_a_refusal(tmp_path, monkeypatch, options):
    out, states = tmp_path / "out", []
    hr.Dataset(pa.table({"id": [7, 8, 9], "key": [1, 2, 3]})).to_parquet(out, partition_on="key")
    new = hr.Dataset(pa.table({"id": [1, 2], "key": [0, 1]}))

    def copying_after(change):
        def changed(*arguments, **keywords):
            change(*arguments, **keywords)
            states.append(shutil.copytree(out, tmp_path / str(len(states))))

        return changed

    with monkeypatch.context() as patched:
        for name in ("rename", "unlink", "rmdir"):
            patched.setattr(Path, name, copying_after(getattr(Path, name)))
        new.to_parquet(out, overwrite=True, **options)

    refused = [state for state in states if (state / MARKER).exists()]
    assert 5 < len(refused) < len(states)
    for state in states:
        if state in refused:
            for source in (state, f"{state}/key=1", f"{state}/*/*.parquet"):
                with pytest.raises(hr.HeadraceError, match="is unfinished"):
                    hr.Dataset(source)
        else:
            assert ids(state) in ([7, 8, 9], [1, 2])
        new.to_parquet(state, overwrite=state not in refused, **options)
        assert (ids(state), entries(state)) == ([1, 2], entries(out))


def scaled(fitted_on, op=None):
    workflow = hr.Workflow(["id"] >> (op or ops.Normalize())).fit(pa.table({"id": fitted_on}))
    return lambda raw: workflow.transform(raw)


def coded(*values):
    column = pa.DictionaryArray.from_arrays([0, 1] * 50, list(values))
    return lambda raw: hr.Dataset(pa.table({"id": column}), device=raw.device)


def model(raw):
    return dataset_of(lazy_table_of(raw).derive(raw.schema, lambda names: names, lambda table, names: table))


def filtered(lowest):
    return scaled([0], ops.Filter((hr.col("id") >= lowest) & (hr.col("id") < lowest + 50)))


@pytest.mark.parametrize(
    ("first", "second", "is_reused"),
    [
        (scaled([0, 2]), scaled([0, 2]), True),
        (scaled([0, 2]), scaled([0, 4]), False),
        (scaled([1, 1, 2], ops.Categorify()), scaled([1, 2, 2], ops.Categorify()), False),
        (scaled([0], ops.Clip(min_value=5)), scaled([0], ops.Clip(min_value=6)), False),
        (filtered(1), filtered(1), True),
        (filtered(1), filtered(2), False),
        (scaled([0], ops.LambdaOp(np.negative)), scaled([0], ops.LambdaOp(np.negative)), False),
        (scaled([0], ops.LambdaOp(lambda x: x)), scaled([0], ops.LambdaOp(lambda x: x)), False),
        (model, model, False),
        (lambda raw: raw.slice(0, 50), lambda raw: raw.slice(1, 51), False),
        (coded("a", "b"), coded("a", "b"), True),
        (coded("a", "b"), coded("b", "a"), False),
    ],
)
def test_parts_are_reused_only_for_the_same_values(
    device, tmp_path, interrupt, rows_written, first, second, is_reused
):
    raw = hr.Dataset(write_files(tmp_path / "in", [100]), device=device)
    interrupt(first(raw), tmp_path / "out", output_files=2)
    again = second(hr.Dataset(tmp_path / "in", device=device))
    again.to_parquet(tmp_path / "out", output_files=2)
    assert rows_written[1:] == [again.num_rows // 2 if is_reused else again.num_rows]
    assert pq.read_table(tmp_path / "out").to_pydict() == again.to_arrow().to_pydict()
    assert entries(tmp_path / "out") == parts(2)


@pytest.mark.parametrize("change", ["input", "argument", "filters", "part", "restart"])
def test_any_other_change_starts_afresh(tmp_path, interrupt, rows_written, monkeypatch, change):
    source, out = write_files(tmp_path / "in", [100]), tmp_path / "out"
    interrupt(hr.Dataset(source), out, output_files=2)
    if change == "input":
        os.utime(source / "0.parquet", ns=(1, 1))
    elif change == "part":
        (part,) = (file for file in (out / STAGING).iterdir() if not file.suffix)
        part.write_bytes(part.read_bytes()[:-1])
    elif change == "restart":
        monkeypatch.setattr("headrace.io.commit.output_committer._this_boot", lambda: "another")
    dataset = hr.Dataset(source, filters=[("id", ">", -1)] if change == "filters" else None)
    dataset.to_parquet(out, output_files=2, compression="zstd" if change == "argument" else "auto")
    assert (rows_written, ids(out), entries(out)) == ([100, 100], list(range(100)), parts(2))


@pytest.mark.parametrize("options", [{}, {"partition_on": "key"}])
def test_sized_files_resume(device, tmp_path, interrupt, rows_written, options):
    table = pa.table({"id": np.arange(ROWS), "key": np.arange(ROWS) % 2})
    dataset = hr.Dataset(table, device=device, memory_limit="1MB")
    interrupt(dataset, tmp_path / "out", file_size="20KB", **options)
    dataset.to_parquet(tmp_path / "out", file_size="20KB", **options)
    assert 0 < sum(rows_written[1:]) < ROWS
    assert sorted(ids(tmp_path / "out")) == list(range(ROWS))


def planned(output, committer, dataset, shares):
    table = lazy_table_of(dataset)
    with table.executor.job("Sizing", (output, table.columns())) as job:
        samples = job.map(_sample_sizes, sample_ranges(ROWS))
    return plan_tasks(output, committer.staging, ROWS, [range(ROWS)], samples, shares)


@pytest.mark.parametrize("shares", [2, 3, 16])
def test_pieces_travel_and_repeat_and_make_the_same_files(tmp_path, shares):
    table = pa.table({"id": np.random.default_rng(0).permutation(ROWS)})
    dataset, output = (
        hr.Dataset(table),
        Output(Schema.from_arrow(table.schema), Schema(), None, 100_000, None),
    )
    with OutputCommitter(Destination(tmp_path / "out", False), UNKNOWN) as committer:
        pieces = [each for share in planned(output, committer, dataset, shares) for each in share]
        pieces[0].write(lazy_table_of(dataset).start_pass)
        written = [
            pickle.loads(pickle.dumps(piece)).write(lazy_table_of(dataset).start_pass)
            for piece in reversed(pieces)
        ]
        manifests = [manifest for each in written for manifest in each]
        with pytest.raises(RuntimeError, match="exactly once"):
            commit(output, committer, ROWS, manifests[1:])
        commit(output, committer, ROWS, manifests)
    dataset.to_parquet(tmp_path / "alone", file_size=100_000)
    assert entries(tmp_path / "out") == entries(tmp_path / "alone") == parts(5)
    assert ids(tmp_path / "out") == table["id"].to_pylist()


def test_shares_of_hive_folders_make_few_files(tmp_path):
    dataset = hr.Dataset(pa.table({"id": np.arange(ROWS), "key": np.arange(ROWS) % 2}))
    output = Output(dataset.schema, dataset.schema.select(["key"]), None, 25_000, None)
    with OutputCommitter(Destination(tmp_path, False), UNKNOWN) as committer:
        few, many = (list(chain(*planned(output, committer, dataset, n))) for n in (2, 50))
        assert [piece.rows for piece in few] == [piece.rows for piece in many]
        assert len(many) == 2
        commit(
            output,
            committer,
            ROWS,
            [each for piece in many for each in piece.write(lazy_table_of(dataset).start_pass)],
        )
    assert sorted(ids(tmp_path)) == list(range(ROWS))


def test_a_file_system_without_locks_still_has_one_writer(tmp_path, monkeypatch, alive):
    def no_locks(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    dataset = hr.Dataset(pa.table({"id": [1]}))
    with (
        OutputCommitter(Destination(tmp_path, False), UNKNOWN) as first,
        alive(first),
        pytest.raises(hr.HeadraceError, match="Another process"),
    ):
        dataset.to_parquet(tmp_path)
    dataset.to_parquet(tmp_path)
    assert entries(tmp_path) == parts(1)


DIGEST_OUTLIVES_THE_PROGRAM = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
import pyarrow as pa
import headrace as hr
from headrace.io import fingerprint
from headrace.io.commit import output_committer

began, commit = threading.Event(), output_committer.OutputCommitter.commit

def commit_during_digest(self, parts):
    began.wait()
    commit(self, parts)

def late_digest(self):
    began.set()
    threading.main_thread().join()
    print("late")
    ThreadPoolExecutor().submit(print)

output_committer.OutputCommitter.commit = commit_during_digest
output_committer._SECONDS_BEFORE_RECORD, fingerprint.Lineage.digest = 0, late_digest
print(hr.Dataset(pa.table({"id": [1, 2]}), device="cpu").to_parquet(sys.argv[1]).num_rows)
"""


def test_a_program_that_ends_before_its_writes_digest_ends_quietly(tmp_path):
    command = [sys.executable, "-c", DIGEST_OUTLIVES_THE_PROGRAM, tmp_path / "out"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "2\nlate\n", "")
