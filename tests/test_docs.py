"""Runs the examples of the docs: a page's blocks in order, as one script in an empty folder.

A `text` block that directly follows a `python` block is what that one must print. Of an `sh` block, the lines
that start with `headrace`, `python examples/` or `curl` are run. A server gets a thread and a free port.
"""

import linecache
import re
import runpy
import shlex
from contextlib import ExitStack
from pathlib import Path

import pytest

from headrace import ops
from headrace.cli.app import app

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [page for page in sorted(DOCS.glob("*.md")) if "```python" in page.read_text()]

_EXAMPLE = re.compile(r"^```(python|sh)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE)
# A page is skipped from the first example on whose extra is not installed.
_MODULE_BY_NAME = {"deltalake": "deltalake", "with_index": "faiss"}


class Shell:
    """Runs command lines in this process, and keeps the replies to `curl`."""

    def __init__(self, stack, monkeypatch):
        self._stack, self._monkeypatch, self.replies = stack, monkeypatch, []

    def run(self, line):
        match shlex.split(line, comments=True):
            case ["headrace", *arguments]:
                if arguments[0] == "serve":
                    pytest.importorskip("uvicorn")
                    self._monkeypatch.setattr("headrace.serving.server.run_server", self._serve)
                assert not app(arguments, standalone_mode=False)
            case ["python", script] if script.startswith("examples/"):
                runpy.run_path(str(ROOT / script), run_name="__main__")
            case ["curl", url, "-d", body]:
                status, reply = self._client.request("POST", url.removeprefix("localhost:8000"), body)
                assert status == 200, reply
                self.replies.append(reply)

    def _serve(self, settings):
        from tests.serving.harness import serving

        self._client = self._stack.enter_context(serving(settings.folder, history=settings.history))


@pytest.fixture
def run_examples(tmp_path, monkeypatch, capsys):
    def run(page):
        text, names = page.read_text(), {"__name__": "__main__"}
        examples = list(_EXAMPLE.finditer(text))
        assert len(examples) == text.count("```python") + text.count("```sh") > 0
        for example in examples:
            for name in filter(example[2].__contains__, _MODULE_BY_NAME):
                pytest.importorskip(_MODULE_BY_NAME[name])
            if example[1] == "sh":
                for line in example[2].splitlines():
                    shell.run(line)
            else:
                # Blank lines make a traceback point at the page's own line. A lambda is saved by its source.
                code = "\n" * text.count("\n", 0, example.start(2)) + example[2]
                linecache.cache[str(page)] = (len(code), None, code.splitlines(True), str(page))
                exec(compile(code, page, "exec"), names)
            printed = capsys.readouterr().out
            assert example[3] in (None, printed), printed
        return names, shell.replies

    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        shell = Shell(stack, monkeypatch)
        yield run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run_and_print_what_they_show(page, run_examples):
    _, replies = run_examples(page)
    if page.name == "quickstart.md":
        departments = [{item.split("-")[0] for item in reply.get("items", ())} for reply in replies]
        assert departments == [{"garden"}, set(), {"music"}]


def test_the_readmes_examples_run(run_examples):
    names, (reply,) = run_examples(ROOT / "README.md")
    assert [item.split("-")[0] for item in reply["items"]] == ["garden"] * 3
    assert len(names["batch"]["item"]) > 0


def test_the_demo_runs_the_readmes_commands():
    commands = re.findall(r"^headrace (.*)", (ROOT / "README.md").read_text(), re.MULTILINE)
    demo = (ROOT / "examples" / "demo.py").read_text()
    assert [each.split()[0] for each in commands if f'"{each}' in demo] == ["train", "evaluate", "serve"]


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


def test_the_site_and_the_readme_list_every_page():
    navigation, readme = (ROOT / "mkdocs.yml").read_text(), (ROOT / "README.md").read_text()
    names = [page.name for page in DOCS.glob("*.md") if page.name != "index.md"]
    assert [name for name in names if name not in navigation or f"docs/{name}" not in readme] == []
