"""A model's whole life behind a URL, in which no credential is saved or printed."""

import io
import logging
import traceback

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace.dataset import lazy_table_of
from headrace.inference.storage import recommender_version
from headrace.io.remote import RemotePath
from tests.cli.conftest import headrace  # noqa: F401
from tests.object_stores import CANARY

for package in ("msgspec", "prometheus_client", "starlette", "uvicorn"):
    pytest.importorskip(package)

from headrace.serving.service import Service  # noqa: E402
from headrace.serving.settings import ServerSettings  # noqa: E402
from tests.serving.harness import events  # noqa: E402


def put_events(store, name, first_hour=0):
    stored = io.BytesIO()
    table = pa.Table.from_pylist(events(300, first_hour, first_hour))
    pq.write_table(table.select(["user", "item", "time", "click"]), stored)
    store.system.pipe_file(f"{store.url}/{name}", stored.getvalue())
    return f"{store.url}/{name}"


def all_said_by(error):
    errors = [error]
    for each in errors:
        errors += filter(None, {each.__cause__, each.__context__})
    return "".join([*traceback.format_exception(error, limit=0), *map(repr, errors)])


def test_every_command_takes_urls(memory, headrace, tmp_path, monkeypatch):  # noqa: F811
    past, later = put_events(memory, "past.parquet"), put_events(memory, "later.parquet", 300)
    model, roles = f"{memory.url}/model", "--user user --item item --time time"

    def run(line):
        outcome = headrace(line)
        assert outcome.status == 0, outcome.err

    run(f"train retrieval {past} {roles} --epochs 1 --width 8 --temperature 0.2 --out {model}")
    assert {"run.toml", "config.json", ".headrace/version.json"} <= set(memory.names("model"))
    assert not any("checkpoint" in name for name in memory.names("model"))
    run(f"predict {model} {later} --out {memory.url}/scores")
    expected = hr.Recommender.load(model).predict(memory.read("later.parquet"))
    assert memory.read("scores/part-00000.parquet")["items"].to_pylist() == expected["items"].to_pylist()
    run(f"transform {model} {later} --out {memory.url}/features")
    run(f"evaluate {model} {later} --history {past}")
    assert (tmp_path / "model-evaluation.html").exists()
    hr.export(model, format="vectors", out=f"{memory.url}/vectors")
    assert memory.read("vectors/items.parquet").column_names == ["item", "vector"]
    assert "not `train ranking`" in headrace(f"train ranking --config {model}/run.toml --out other").err

    service = Service(ServerSettings(model, device="cpu"))
    try:
        first = service.model.id
        run(f"update {model} {later} --epochs 1 --out {model}")
        with monkeypatch.context() as patched:
            patched.setattr(RemotePath, "download", lambda *_: open("/absent/file"))  # noqa: PTH123, SIM115
            service.reload_if_changed()
        assert service.model.id == first
        service.reload_if_changed()
        assert first != service.model.id == recommender_version(model)
    finally:
        service.close()
    assert (tmp_path / "model.state").is_dir()


def test_a_run_that_fails_and_resumes_shows_no_credential(s3, s3_server, caplog, capfd):
    data, out, written = put_events(s3, "past.parquet"), f"{s3.url}/model", []
    arguments = {"label": "click", "epochs": 1, "search": False, "storage_options": s3.options}
    caplog.set_level(logging.DEBUG, "headrace")

    def like_aws(request):
        """Its refusals quote the token. This one also keeps whatever is written, if only for a moment."""
        assert request["HTTP_X_AMZ_SECURITY_TOKEN"] == s3.options["token"]
        written.append(request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0)))
        request["wsgi.input"] = io.BytesIO(written[-1])
        is_refused = is_failing and request["PATH_INFO"].endswith("/weights.safetensors")
        return f"The token {s3.options['token']} has expired" if is_refused else None

    s3_server.intercept, is_failing = like_aws, True
    with pytest.raises(hr.HeadraceError, match=r"Could not write s3://.*The token \*\*\* has") as caught:
        hr.train_ranking(data, out=out, **arguments)
    is_failing = False
    with pytest.raises(hr.HeadraceError, match="did not finish"):
        hr.train_ranking(data, out=out, **arguments)
    model = hr.train_ranking(data, out=out, resume=True, **arguments)
    rows = hr.Dataset(data, storage_options=s3.options)
    loaded = hr.Recommender.load(out, storage_options=s3.options)
    scores = loaded.predict_to_parquet(rows, f"{s3.url}/scores").to_arrow()
    assert scores["score"].to_pylist() == pytest.approx(model.predict(rows.to_arrow())["score"].to_pylist())

    assert all(mark in b"".join(written) for mark in (b"To repeat this run", b"fingerprint", b"<html"))
    assert CANARY.encode() not in b"".join(written)
    shown = [all_said_by(caught.value), caplog.text, capfd.readouterr(), vars(model), lazy_table_of(rows)]
    assert CANARY not in repr(shown)


@pytest.mark.parametrize(
    ("url", "options"),
    [
        (f"s3://me:{CANARY}@bucket/model", {}),
        (f"s3://me:{CANARY}/{CANARY}@bucket/model", {}),
        ("s3://bucket/model", {"token": f"{CANARY}\n{CANARY}"}),
        ("s3://bucket/model", {"endpoint_url": f"http://me:{CANARY}@127.0.0.1:bad"}),
        ("s3://bucket/model", {"username": "twice"}),
        (f"nonsense://host/model?sig={CANARY}", {}),
    ],
)
def test_bad_credentials_are_not_quoted(s3_options, url, options):
    workflow, options = hr.Workflow(["x"] >> hr.ops.LogOp()), s3_options | options
    for work in (hr.Dataset, hr.Recommender.load, workflow.save):
        with pytest.raises(hr.HeadraceError) as caught:
            work(url, storage_options=options)
        assert CANARY not in all_said_by(caught.value)
    assert CANARY not in repr(ServerSettings(url, name="model", history=url))
