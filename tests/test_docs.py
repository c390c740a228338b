"""Runs the Python examples of the docs: a page's blocks in order, as one script in an empty folder.

A `text` block that directly follows a `python` block is what that one must print.
"""

import re
from pathlib import Path

import pyarrow as pa
import pytest

import headrace as hr
from headrace import ops

DOCS = Path(__file__).parents[1] / "docs"
PAGES = ["data.md", "loader.md", "migration.md", "next-item.md", "ops.md", "parquet.md"]

_EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run_and_print_what_they_show(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text, names = (DOCS / page).read_text(), {"__name__": "__main__"}
    examples = list(_EXAMPLE.finditer(text))
    assert len(examples) == text.count("```python") > 0
    for example in examples:
        # Blank lines make a traceback point at the page's own line.
        exec(compile("\n" * text.count("\n", 0, example.start(1)) + example[1], DOCS / page, "exec"), names)
        printed = capsys.readouterr().out
        assert example[2] in (None, printed), printed


def test_the_readmes_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logs = {"user": [1, 1, 1, 2], "item": [*"aaab"], "price": [1.0, None, -3.0, 9.0], "click": [0, 1, 0, 1]}
    hr.Dataset(pa.table(logs)).to_parquet("logs")
    (example,), names = _EXAMPLE.finditer((DOCS.parent / "README.md").read_text()), {}
    exec(example[1], names)
    assert sorted(names["batch"]["item"].tolist()) == [2, 3, 3, 3]


def test_the_reference_has_every_op():
    text = (DOCS / "ops.md").read_text()
    assert [name for name in ops.__all__ if not re.search(rf"`(ops\.)?{name}[(`]", text)] == []
