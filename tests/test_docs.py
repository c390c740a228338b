"""Runs the examples of the docs: a page's blocks in order, as one script in an empty folder.

A `text` block that directly follows a `python` block is what that one must print. Of an `sh` block, the lines
that start with `headrace` are run.
"""

import re
import shlex
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pytest

import headrace as hr
from headrace import ops
from headrace.cli.app import app

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [page for page in sorted(DOCS.glob("*.md")) if "```python" in page.read_text()]

_EXAMPLE = re.compile(r"^```(python|sh)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE)


def run_examples(page, capsys):
    text, names = page.read_text(), {"__name__": "__main__"}
    examples = list(_EXAMPLE.finditer(text))
    assert len(examples) == text.count("```python") + text.count("```sh") > 0
    for example in examples:
        if example[1] == "sh":
            for arguments in re.findall(r"^headrace (.*)", example[2], re.MULTILINE):
                assert not app(shlex.split(arguments, comments=True), standalone_mode=False)
        else:
            # Blank lines make a traceback point at the page's own line.
            exec(compile("\n" * text.count("\n", 0, example.start(2)) + example[2], page, "exec"), names)
        printed = capsys.readouterr().out
        assert example[3] in (None, printed), printed
    return names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run_and_print_what_they_show(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_examples(page, capsys)


def test_the_readmes_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    logs = {"user": [1, 1, 1, 2], "item": [*"aaab"], "price": [1.0, None, -3.0, 9.0], "click": [0, 1, 0, 1]}
    hr.Dataset(pa.table(logs)).to_parquet("logs")
    more = pa.concat_tables([pa.table(logs)] * 5).append_column("time", pa.array(range(20)))
    for name in ("logs.csv", "new-logs.csv", "events.csv"):
        pyarrow.csv.write_csv(more, name)
    pyarrow.csv.write_csv(pa.table({"item": ["a", "b"], "stock": [3, 0]}), "items.csv")
    assert sorted(run_examples(ROOT / "README.md", capsys)["batch"]["item"].tolist()) == [2, 3, 3, 3]
    assert hr.Dataset("offers").to_arrow()["items"].to_pylist() == [["a"], ["a"]]


def test_the_reference_has_every_op():
    text = (DOCS / "ops.md").read_text()
    assert [name for name in ops.__all__ if not re.search(rf"`(ops\.)?{name}[(`]", text)] == []


@pytest.mark.parametrize(
    "page", [*sorted(ROOT.glob("*.md")), *sorted(DOCS.glob("*.md"))], ids=lambda page: page.name
)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
