"""A URL's signature or password is sent to its server, and appears in nothing that is shown or saved."""

import io
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace.dataset import lazy_table_of
from headrace.io.remote import redacted

SECRET = "s3cr3t"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        data = self.server.files.get(self.path.partition("?")[0])
        if SECRET not in self.path and "Authorization" not in self.headers:
            data = 403
        if not isinstance(data, bytes):
            self.send_error(data or 404)
            return
        first, last = self.headers.get("Range", f"bytes=0-{len(data)}").removeprefix("bytes=").split("-")
        body = data[int(first) : int(last) + 1]
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", "1")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    pytest.importorskip("aiohttp")
    stored = io.BytesIO()
    pq.write_table(pa.table({"x": [1, 2], "s": [{"a": 1}, None]}), stored)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.files = {"/a.parquet": stored.getvalue(), "/a.csv": b"x\n1\n2\n", "/cut.parquet": b"PAR1"}
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        yield running
        running.shutdown()


@pytest.fixture(params=["http://{}?Credential=a/b.c&Signature=" + SECRET, "http://me:" + SECRET + "@{}"])
def url_of(request, server):
    return lambda name: request.param.format(f"127.0.0.1:{server.server_port}/{name}")


def printed_error(work):
    with pytest.raises(hr.HeadraceError) as caught:
        work()
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("name", ["a.parquet", "a.csv"])
def test_the_file_is_read_and_no_secret_is_shown_or_saved(url_of, tmp_path, name):
    rows = hr.Dataset(url_of(name))
    assert rows.to_parquet(tmp_path / "out").to_arrow()["x"].to_pylist() == [1, 2]
    assert SECRET not in repr([rows, rows.read_paths(), lazy_table_of(rows).inputs])
    assert not any(SECRET.encode() in file.read_bytes() for file in (tmp_path / "out").iterdir())


def test_errors_name_the_file_without_its_secret(server, url_of):
    rows = hr.Dataset(url_of("a.parquet"))
    server.files["/a.parquet"] = 500
    for name, work in [
        ("a.parquet", rows.select(["x"]).to_arrow),
        ("a.parquet", rows.select(["s"]).to_arrow),
        ("cut.parquet", lambda: hr.Dataset(url_of("cut.parquet"))),
        ("absent.parquet", lambda: hr.Dataset(url_of("absent.parquet"))),
        ("a.csv", lambda: hr.Dataset(url_of("a.csv"), dtypes={"y": "int8"})),
        ("a.csv", lambda: hr.Dataset("no" + url_of("a.csv"))),
    ]:
        printed = printed_error(work)
        assert name in printed
        assert SECRET not in printed


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("sftp://me:p@ss@host/a.csv", "sftp://***@host/a.csv"),
        ("https://token@host/a.csv", "https://***@host/a.csv"),
        ("abfs://box@account/a.csv?sv=1&sig=a/b", "abfs://box@account/a.csv?***"),
        ("zip://a.csv::https://host/a.zip?sig=1", "zip://a.csv::https://host/a.zip?***"),
        ("403, url='https://host/a?sig=1'. Try again.", "403, url='https://host/a?***'. Try again."),
        ("s3://bucket/day=?/part-?.parquet", "s3://bucket/day=?/part-?.parquet"),
        ("logs/me:you@home?a=1", "logs/me:you@home?a=1"),
    ],
)
def test_only_secrets_are_hidden(text, shown):
    assert redacted(text) == shown
