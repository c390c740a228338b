import json
from html.parser import HTMLParser
from pathlib import Path

import pandas as pd
import pytest

ODD = "<script>$\\x{$</svg> 店"


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(file).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, text):
        self.texts.append(text)


def test_tables_json_and_a_report(headrace):
    rows = [
        (f"0{user}", f"i{(user + day) % 30}", f"2024-05-0{day}") for user in range(40) for day in range(1, 7)
    ]
    events = pd.DataFrame(rows, columns=["who", "what", "day"]).assign(shop=[ODD, "plain"] * 120)
    events.to_csv("all.csv", index=False)
    events[events.day < "2024-05-05"].to_csv("past.csv", index=False)
    events[events.day >= "2024-05-05"].to_parquet("later.parquet")
    train = "train retrieval all.csv --user who --item what --time day --split-at 2024-05-05 --model ease"
    assert headrace(f"{train} --out run").status == 0
    saved = sorted(Path("run").rglob("*"))

    shown = headrace("evaluate run later.parquet --history past.csv --by shop")
    printed = json.loads(
        headrace("evaluate run/ later.parquet --history past.csv --json --report a.html").out
    )
    assert printed["test"] == pytest.approx(json.loads(Path("run/metrics.json").read_text())["test"])
    assert f"{printed['test']['ndcg@10']:.4f}±{printed['standard_errors']['ndcg@10']:.4f}" in shown.out
    assert "run-evaluation.html" in shown.err
    assert sorted(Path("run").rglob("*")) == saved
    page = Page("run-evaluation.html")
    assert ("script" in page.tags, page.tags.count("svg"), page.texts.count(ODD)) == (False, 2, 2)
    assert "By shop" not in Page("a.html").texts
