"""Tables in commands and resumed jobs, and on S3."""

import json
import pickle
import traceback

import pyarrow as pa
import pytest

import headrace as hr
from headrace.cli.app import app
from headrace.io.commit.job_committer import JobCommitter
from tests.lakehouse.tables import DeltaLog, commit_file, deltalake, ids, new_catalog, position_deletes
from tests.object_stores import CANARY


def delta_table(root):
    """Version 0 has the ids 0 to 63, and version 1 lacks the first two."""
    rows = pa.table({"id": range(64), "label": [0, 1] * 32})
    deltalake.write_deltalake(root, rows, configuration={"delta.enableDeletionVectors": "true"})
    log = DeltaLog(root)
    log.set_deleted(log.files()[0], [0, 1], "u")
    return log


def test_inspect_names_the_version_and_counts_the_rows_that_are_left(tmp_path, capsys):
    delta_table(tmp_path)
    deltalake.DeltaTable(tmp_path).delete()
    for version, rows in enumerate([64, 62, 0]):
        app(["inspect", f"{tmp_path}@v{version}", "--json", "--device", "cpu"], standalone_mode=False)
        found = json.loads(capsys.readouterr().out)
        assert (found["rows"], found["files"]["max_rows"]) == (rows, rows)
        assert found["version"] == f"Delta version {version}"


def test_jobs_resume_only_on_the_version_that_they_began_with(tmp_path, monkeypatch):
    log = delta_table(root := tmp_path / "t")
    first = hr.Dataset(root, device="cpu")
    workflow = hr.Workflow((["id"] >> hr.ops.Categorify()) + (["label"] >> hr.ops.AddTags(["target"]))).fit(
        first
    )
    model = hr.models.DLRM(workflow.output_schema, width=4, top_layers=[4])

    def fit(rows):
        hr.Trainer(model, epochs=1, checkpoint_dir=tmp_path / "fit").fit(
            workflow.transform(rows), resume=True
        )

    def predict(rows):
        hr.Recommender(workflow, model).predict_to_parquet(rows, tmp_path / "scores", resume=True)

    fit(first)
    with monkeypatch.context() as patched:
        patched.setattr(JobCommitter, "_move_into_place", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            predict(first)
    log.set_deleted(log.files()[0], [0, 1, 2], "i")
    for job in (predict, fit):
        with pytest.raises(hr.HeadraceError, match="was 'Delta version 1', and is now 'Delta version 2'"):
            job(hr.Dataset(root, device="cpu"))
        job(hr.Dataset(f"{root}@v1", device="cpu"))


def test_a_delta_table_on_s3(s3, s3_server, tmp_path):
    delta_table(tmp_path)
    url, left = f"{s3.url}/t", list(range(2, 64))
    s3.system.put(f"{tmp_path}/", url, recursive=True)
    assert (
        ids(url, storage_options=s3.options) == ids(f"{url}@2999-01-01", storage_options=s3.options) == left
    )
    own = {"endpoint": s3_server.url, "region": "us-east-1", "allow_http": "true"}
    table = deltalake.DeltaTable(url, 0, own | {"access_key_id": "dummy", "secret_access_key": CANARY})
    assert len(ids(table, storage_options=s3.options)) == 64
    with pytest.raises(hr.HeadraceError, match="storage_options of its own"):
        hr.Dataset(table)
    s3_server.intercept = lambda request: CANARY if request["PATH_INFO"].endswith(".bin") else None
    with pytest.raises(hr.HeadraceError, match="Delta table s3://") as refused:
        hr.Dataset(url, storage_options=s3.options)
    assert CANARY not in "".join(traceback.format_exception(refused.value))


def test_an_iceberg_table_on_s3_is_read_with_the_credentials_of_its_catalog(s3, s3_server, tmp_path):
    own = {"s3.endpoint": s3_server.url, "s3.region": "us-east-1", "s3.access-key-id": "catalog"}
    own |= {"s3.secret-access-key": CANARY, "py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO"}
    rows = pa.table({"id": [1, 2, 3]})
    table = new_catalog(tmp_path, warehouse=s3.url, **own).create_table("shop.events", rows.schema)
    table.append(rows)
    (task,) = table.scan().plan_files()
    commit_file(table, position_deletes({task.file.file_path: [1]}), task.file)
    assert ids(table.metadata_location, storage_options=s3.options) == [1, 3]

    s3_server.intercept = lambda request: None if "=catalog/" in request["HTTP_AUTHORIZATION"] else CANARY
    assert pickle.loads(pickle.dumps(hr.Dataset(table))).to_arrow()["id"].to_pylist() == [1, 3]
    with pytest.raises(hr.HeadraceError, match="Iceberg table s3://") as refused:
        hr.Dataset(table, storage_options=s3.options)
    assert CANARY not in "".join(traceback.format_exception(refused.value))
    s3_server.intercept = lambda _: None
