import gzip
import math
import sys
from html.parser import HTMLParser
from pathlib import Path

import pyarrow.parquet as pq

from tests.dataset.test_secrets import SECRET, server  # noqa: F401

NAME = "<script>alert('$x^2$')</script>"


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.links, self.rows, self._in_cell = [], [], [], False
        self.feed(Path(file).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]
        self._in_cell = tag == "td"
        if tag == "tr":
            self.rows.append([])
        elif tag == "td":
            self.rows[-1].append("")

    def handle_data(self, text):
        if self._in_cell:
            self.rows[-1][-1] += text.strip()


def write_clicks():
    """Of the last ten rows, two have a new shop and one has none. A quarter of the rows are clicked."""
    shops = [*"ab" * 45, *"aabbaab", "new", "newer", ""]
    lines = [f"{shop};{row},5;{'Yes' if row % 4 == 0 else 'no'}\r\n" for row, shop in enumerate(shops)]
    Path("logs.csv.gz").write_bytes(
        gzip.compress(f"Clicks\r\n{NAME}; Price ;Clicked\r\n{''.join(lines)}".encode("utf-16"))
    )


def test_a_spreadsheets_file_trains_and_its_report_is_self_contained(headrace):
    write_clicks()
    for more in ("", "--overwrite"):
        trained = headrace(
            f"train ctr logs.csv.gz --label clicked --continuous PRICE --epochs 2 --out run {more}"
        )
        assert trained.status == 0, trained.err
    page = Page("run/report.html")
    assert (page.tags.count("svg"), page.tags.count("script")) == (2, 0)
    assert all(link.startswith("#") for link in page.links)
    assert [NAME, "string", "categorical", "text", "5", "10.0%", "20.0%"] in page.rows
    assert ["", "constant", "", "0.5000", f"{-0.2 * math.log(0.25) - 0.8 * math.log(0.75):.4f}"] in page.rows
    assert {"Training", "Fitting the features"} <= {row[0] for row in page.rows if row}

    assert headrace("predict run logs.csv.gz --keep clicked --out scores").status == 0
    assert pq.read_table("scores")["Clicked"].to_pylist() == [row % 4 == 0 for row in range(100)]


def test_items_without_training_events_count_as_unseen(headrace):
    events = [
        f"{user},{item},{day}/12/2024"
        for user in range(20)
        for day, item in enumerate(["a", "b", "a", f"x{user}"], 13)
    ]
    Path("events.csv").write_text("\n".join(["User,Item,Day", *events]))
    Path("items.csv").write_text("ITEM;Tags\na;x|y\nb;x\n")
    flags = "--session user --item item --time day --items items.csv --multi-valued tags"
    trained = headrace(f"train next-item events.csv {flags} --epochs 2 --width 8 --out run")
    assert trained.status == 0, trained.err
    rows = Page("run/report.html").rows
    assert ["Item", "string", "categorical", "the item", "25", "0.0%", "25.0%"] in rows
    assert sum("popularity" in row for row in rows) == 2


def test_without_the_extra_the_model_is_saved_and_the_extra_named(headrace, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    write_clicks()
    assert "headrace[report]" in headrace("train ctr logs.csv.gz --label Clicked --epochs 1 --out run").out
    assert sorted(path.name for path in Path("run").glob("*.*")) == [
        "config.json",
        "metrics.json",
        "run.toml",
        "weights.safetensors",
    ]


def test_the_signature_of_a_url_is_neither_saved_nor_printed(headrace, server):  # noqa: F811
    rows = "".join(f"{row // 5},{row % 7},{row % 2}\n" for row in range(50))
    server.files["/logs.csv"] = f"s,i,click\n{rows},1,0\n".encode()
    url = f"'http://127.0.0.1:{server.server_port}/logs.csv?Credential=a/b&Signature={SECRET}'"
    outcomes = [
        headrace(f"train ranking {url} --label click --test {url} --epochs 1 --out ranking"),
        headrace(f"train next-item {url} --session s --item i --width 8 --epochs 1 --out next"),
        headrace(f"predict ranking {url} --out scores"),
        headrace(f"train ranking {url} --label clack --out never"),
        headrace(f"train next-item {url} --session s --item i --items {url} --out never"),
    ]
    assert [each.status for each in outcomes] == [0, 0, 0, 2, 2]
    assert SECRET not in repr(outcomes)
    assert "logs.csv" in Path("ranking/report.html").read_text()
    assert not [file for file in Path().rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]
