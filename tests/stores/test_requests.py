"""The requests that S3 gets, counted by the server, as a number for each file and a fixed one."""

import io
import time
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import headrace as hr
from headrace import ops
from headrace.dataset import lazy_table_of
from headrace.io.commit import lock
from headrace.io.commit.job_committer import JobCommitter
from headrace.io.parquet import source
from headrace.io.remote import as_path
from headrace.io.sinks import sink_at
from headrace.io.source import sampling_every_file

FEW, MANY, ROWS = 3, 4, 6000
GRAPH = (["a"] >> ops.Categorify()) + (["c"] >> ops.Normalize())


def parquet(seed, edit=None):
    """Over 64 KiB, in 3 row groups."""
    columns = {name: np.random.default_rng(seed).integers(0, 50, ROWS) for name in "abc"}
    if edit is not None:
        columns["b"][edit] ^= 1
    stored = io.BytesIO()
    pq.write_table(pa.table(columns), stored, ROWS // 3, use_dictionary=False, compression="none")
    return stored.getvalue()


@pytest.fixture
def large(monkeypatch):
    """Every file counts as too large to be fetched for its fingerprint."""
    monkeypatch.setattr(source, "_MAX_FETCHED_BYTES", 0)


@pytest.fixture
def counter(s3_server):
    class Counter(dict):
        @contextmanager
        def of(self, step):
            s3_server.requests.clear()
            began = time.monotonic()
            yield
            # A slow machine renews its lease more often, and may live to record what it is writing.
            paths = [path for _, path in s3_server.requests]
            self.setdefault(step, []).append(
                sum(not path.endswith(("_claim", "_record.json")) for path in paths)
            )
            renewals = (time.monotonic() - began) // lock._RENEWAL_SECONDS
            assert sum(path.endswith("_claim") for path in paths) <= 10 + 3 * renewals

        def lines(self):
            slopes = {step: (many - few) / (MANY - FEW) for step, (few, many) in self.items()}
            print(lines := {step: (slope, self[step][0] - FEW * slope) for step, slope in slopes.items()})
            return lines

    return Counter()


def assert_at_most(counter, limits):
    for step, (each, fixed) in counter.lines().items():
        assert each <= limits[step][0], step
        assert fixed <= limits[step][1], step


def test_a_fit_and_write(s3, counter, device, large):
    for files in (FEW, MANY):
        s3.system.pipe({f"{s3.url}/{files}/in/{each}.parquet": parquet(each) for each in range(files)})
        with counter.of("open and fingerprint"):
            rows = hr.Dataset(f"{s3.url}/{files}/in", device=device, storage_options=s3.options)
            lazy_table_of(rows).source.fingerprint()
        with counter.of("read"):
            workflow = hr.Workflow(GRAPH).fit(rows)
        features = hr.Dataset(workflow.transform(rows).to_arrow(), device=device)
        for step in ("write", "overwrite"):
            with counter.of(step):
                written = features.to_parquet(
                    f"{s3.url}/{files}/out", output_files=files, overwrite=True, storage_options=s3.options
                )
        assert written.to_arrow() == features.to_arrow()
        assert len(s3.names(f"{files}/out")) == files
    limits = {"open and fingerprint": (2, 17), "read": (2, 0), "write": (4, 35), "overwrite": (5, 35)}
    assert_at_most(counter, limits)


def test_hive_folders_globs_and_lists(s3, counter):
    for files in (FEW, MANY):
        names = [f"{s3.url}/{files}/in/day={each}/0.parquet" for each in range(files)]
        s3.system.pipe(dict.fromkeys(names, parquet(0)))
        flat = [f"{s3.url}/{files}/flat/{each}.parquet" for each in range(files)]
        s3.system.pipe(dict.fromkeys(flat, parquet(0)))
        given = {"hive": f"{s3.url}/{files}/in", "glob": f"{s3.url}/{files}/in/*/*.parquet", "list": flat}
        for step, entry in given.items():
            with counter.of(step):
                rows = hr.Dataset(entry, storage_options=s3.options)
                lazy_table_of(rows).source.fingerprint()
            assert rows.num_rows == files * ROWS
        days = hr.Dataset(pa.table({"day": range(files), "id": range(files)}))
        for step in ("write", "overwrite"):
            with counter.of(step):
                days.to_parquet(
                    f"{s3.url}/{files}/out", partition_on="day", overwrite=True, storage_options=s3.options
                )
    limits = {"hive": (2, 19), "glob": (3, 18), "list": (3, 6), "write": (3, 38), "overwrite": (5, 39)}
    assert_at_most(counter, limits)


def test_text_files(s3, counter):
    texts = {"csv": b"a,b\n1,x\n", "json": b'{"a": 1, "b": "x"}\n', "long.csv": b"a,b\n" + b"1,x\n" * 40_000}
    for files in (FEW, MANY):
        for suffix, text in texts.items():
            s3.system.pipe({f"{s3.url}/{files}/{suffix}/{each}.{suffix}": text for each in range(files)})
            with counter.of(suffix):
                rows = hr.Dataset(f"{s3.url}/{files}/{suffix}", storage_options=s3.options)
                lazy_table_of(rows).source.fingerprint()
            assert rows.to_arrow().to_pylist() == [{"a": 1, "b": "x"}] * files * text.count(b"x")
    assert_at_most(counter, {"csv": (2, 17), "json": (2, 17), "long.csv": (4, 21)})
    s3.system.pipe(f"{s3.url}/{MANY}/long.csv/0.long.csv", texts["long.csv"].replace(b"1", b"2"))
    with pytest.raises(hr.HeadraceError, match=r"0\.long\.csv changed"):
        rows.to_arrow()


def test_a_file_is_one_upload_if_there_is_room(s3, s3_server):
    sink = sink_at(as_path(f"{s3.url}/x", s3.options), 64 << 20)
    s3_server.requests.clear()
    sink.write(0, [memoryview(bytes(17 << 20))])
    sink.close()
    assert [method for method, _ in s3_server.requests] == ["PUT"]


def state_over(source, **options):
    return hr.Loader(hr.Dataset(source, **options), 10).state_dict()


def test_a_small_file_has_the_fingerprint_of_a_local_copy(s3, tmp_path):
    (tmp_path / "0.parquet").write_bytes(parquet(0))
    s3.system.pipe(f"{s3.url}/0.parquet", parquet(0))
    assert state_over(s3.url, storage_options=s3.options) == state_over(tmp_path)


def test_a_large_file_takes_a_sampled_fingerprint_and_notices_any_change(s3, tmp_path, large):
    (tmp_path / "0.parquet").write_bytes(parquet(0))
    s3.system.pipe(f"{s3.url}/0.parquet", parquet(0))
    rows = hr.Dataset(s3.url, storage_options=s3.options)
    sampled, tagged = state_over(tmp_path), hr.Loader(rows, 10).state_dict()
    assert sampled != tagged
    hr.Loader(rows, 10).load_state_dict(sampled)

    assert parquet(0, edit=7)[-(64 << 10) :] == parquet(0)[-(64 << 10) :]
    s3.system.pipe(f"{s3.url}/0.parquet", parquet(0, edit=7))
    with pytest.raises(hr.HeadraceError, match=r"0\.parquet changed"):
        rows.to_arrow()
    with pytest.raises(hr.HeadraceError, match="over other data"):
        hr.Loader(hr.Dataset(s3.url, storage_options=s3.options), 10).load_state_dict(tagged)


def test_a_file_that_is_replaced_after_it_was_listed_is_not_called_damaged(s3, s3_server):
    s3.system.pipe(f"{s3.url}/0.parquet", parquet(0))

    def replace_before_reading(request):
        if "HTTP_RANGE" in request:
            s3_server.intercept = lambda _: None
            s3.system.pipe(f"{s3.url}/0.parquet", bytes(9) + parquet(1))

    s3_server.intercept = replace_before_reading
    with pytest.raises(hr.HeadraceError, match=r"0\.parquet changed"):
        hr.Dataset(s3.url, storage_options=s3.options)


def test_an_old_file_that_cannot_be_deleted_stops_the_write(s3, s3_server):
    rows, out = hr.Dataset(pa.table({"id": range(4)})), f"{s3.url}/out"
    rows.to_parquet(out, output_files=4, storage_options=s3.options)

    def refuse_deletes(request):
        is_delete = request["QUERY_STRING"] == "delete" or request["REQUEST_METHOD"] == "DELETE"
        return "No deleting" if is_delete and "/.headrace" not in request["PATH_INFO"] else None

    s3_server.intercept = refuse_deletes
    with pytest.raises(hr.HeadraceError, match="No deleting"):
        rows.to_parquet(out, overwrite=True, storage_options=s3.options)
    s3_server.intercept = lambda _: None
    with pytest.raises(hr.HeadraceError, match="is unfinished"):
        hr.Dataset(out, storage_options=s3.options)


class Linear(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, batch):
        return self.weight * batch["c"]


def test_what_the_first_release_began_over_large_files_is_resumed(memory, large, tmp_path, monkeypatch):
    memory.system.pipe(url := f"{memory.url}/0.parquet", parquet(0))
    label = ["a"] >> ops.Clip(max_value=1) >> ops.AddTags(["target"])
    workflow = hr.Workflow((["c"] >> ops.Normalize()) + label).fit(hr.Dataset(url))

    def predict():
        model = hr.Recommender(workflow, Linear())
        return model.predict_to_parquet(hr.Dataset(url), tmp_path / "scores", resume=True)

    def fit():
        trainer = hr.Trainer(Linear(), epochs=1, batch_size=ROWS, checkpoint_dir=tmp_path / "fit")
        trainer.fit(workflow.transform(hr.Dataset(url)), resume=True)

    with sampling_every_file(), monkeypatch.context() as patched:
        fit()
        patched.setattr(JobCommitter, "commit", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            predict()
    fit()
    assert predict().num_rows == predict().num_rows == ROWS
    memory.system.pipe(url, parquet(1))
    for work, message in [(predict, "Cannot resume"), (fit, "the training data has changed")]:
        with pytest.raises(hr.HeadraceError, match=message):
            work()
