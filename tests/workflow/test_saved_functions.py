"""Saving lambdas and a script's own functions as source text, with the values that they capture."""

import ast
import collections
import datetime as dt
import decimal
import fractions
import json
import linecache
import operator
import re
import sys
import zoneinfo
from functools import partial
from pathlib import Path
from textwrap import dedent

import cloudpickle
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.special
import torch

import headrace as hr
from headrace import ops
from headrace.workflow import fitted_graph_of, function_source
from headrace.workflow.digest import by_name_or_source, plan_digest
from headrace.workflow.facts import plan_facts
from headrace.workflow.saved_functions import MAX_ITEMS, function_from_json, function_to_json
from headrace.workflow.saved_ops import OpReader
from headrace.workflow.saved_values import KINDS

SAMPLE = Path(__file__).parents[1] / "samples" / "workflow_v3"
ROWS = pa.table({"x": [1, 2, 3]})


@pytest.fixture
def script(tmp_path):
    """Runs text as the file of a script, and gives the variables that its functions see."""

    def run(text):
        (file := tmp_path / "script.py").write_text(dedent(text))
        names = {"__name__": "__main__"}
        exec(compile(file.read_text(), file, "exec"), names)
        return names

    function_source._sources.clear()
    return run


def fitted(function, rows=ROWS):
    return hr.Workflow(hr.ColumnSelector("x") >> function).fit(rows)


def reloaded(workflow, folder):
    workflow.save(folder)
    return hr.Workflow.load(folder, allow_imports=True)


def results(workflow):
    return workflow.transform(ROWS).column(0).to_pylist()


def plan_of(workflow):
    return fitted_graph_of(workflow).plan_for(workflow.input_schema)


def fingerprint(workflow):
    return plan_digest(plan_of(workflow), torch.device("cpu"), by_name_or_source)


SCRIPTS = {
    "one of several on a line": "_, f, _ = (lambda c: c + 1), (lambda c: c * 2), (lambda c: c * 2.0)",
    "alike but for a default": "_, f = (lambda c, k=7: c * k), (lambda c, k=2: c * k)",
    "after wide characters": "_, f = 'é☃', lambda c: c * len('☃☃')",
    "across lines in a call": """
        f = dict(
            a=lambda c: c
            # twice
                + c, b=lambda c: c,
        )["a"]""",
    "made by a lambda": "f = (lambda k: lambda c: c * k)(2)",
    "made in a comprehension": "f = [lambda c: c * k for k in (5, 2)][0]",
    "with modules": """
        import numpy as np, pandas as pd
        from numpy import multiply
        from math import floor
        f = lambda c: pd.Series(np.abs(multiply(c, floor(2.5))))""",
    "with helpers that call each other": '''
        ONE = 1
        def even(n): return 0 if n == 0 else odd(n - ONE) + 2
        def odd(n): return 0 if n == 0 else even(n - ONE) + 2
        def f(c: "Series", *, by=lambda n: even(n)) -> list:
            """Twice
            each."""
            return [by(each) for each in c]''',
    "nested, recursive and with text across lines": '''
        class Maker:
            def make(self, k):
                def f(c, depth=1):
                    text = """a
                    b"""
                    return f(c, 0) * k if depth else c * (len(text) > 5)
                return f
        f = Maker().make(2)''',
    "with lazy annotations": """
        from __future__ import annotations
        def f(c: Unknown):
            def twice(n: Unknown) -> Unknown: return n * 2
            return c.map(twice)""",
    "decorated, and given the frame": """
        import functools
        def doubled(inner):
            @functools.wraps(inner)
            def outer(*given): return inner(*given) * 2
            return outer
        @doubled
        def f(c, frame): return frame["x"]""",
    "partial, cached and vectorised": """
        import functools, numpy as np
        @functools.lru_cache(maxsize=4)
        def times(n, k): return n * k
        f = functools.partial(lambda g, c, *, k: g(c, k), np.vectorize(times, otypes=[int]), k=2)""",
    "from a table of functions": """
        STEPS = {"last": lambda c: c * 2, "first": lambda c: STEPS["last"](c)}
        f = STEPS["first"]""",
    "with a class inside it": """
        k = 2
        def f(c):
            class Settings: factor = k
            return c * Settings.factor""",
    "with a variable in a query": """
        k = 2
        f = lambda c: c.to_frame().eval("x * @k")""",
}


@pytest.mark.parametrize("case", SCRIPTS)
def test_a_scripts_function_comes_back_the_same(case, script, tmp_path):
    workflow = fitted(script(SCRIPTS[case])["f"])
    loaded = reloaded(workflow, tmp_path / "first")
    (tmp_path / "script.py").unlink()
    again = reloaded(loaded, tmp_path / "second")
    first, second = ((tmp_path / each / "workflow.json").read_text() for each in ("first", "second"))
    assert first == second
    assert "k=7" not in first
    for each in (loaded, again):
        assert each.transform(ROWS).equals(pa.table({"x": [2, 4, 6]}))
        assert plan_facts(plan_of(each).steps) == plan_facts(plan_of(workflow).steps)
        assert fingerprint(each) == fingerprint(workflow)
    # Dask cannot send these to its workers, whether or not they were saved.
    if not re.search("query|cached|class", case):
        assert results(cloudpickle.loads(cloudpickle.dumps(loaded))) == [2, 4, 6]


def test_filters_renames_and_types_without_a_name_come_back(tmp_path):
    limit, kind = 1, pa.list_(pa.int8())
    rows = ["x"] >> ops.Filter(lambda frame: frame["x"] > limit) >> ops.Rename("{}s".format)
    graph = (
        rows >> ops.LambdaOp(lambda c: c.map(lambda n: [n] * n), dtype=kind) >> ops.Rename(lambda n: n * 2)
    )
    result = reloaded(hr.Workflow(graph).fit(ROWS), tmp_path / "saved").transform(ROWS)
    assert result.equals(pa.table({"xsxs": pa.array([[2, 2], [3, 3, 3]], kind)}))


def test_a_notebooks_cells_are_found_after_they_are_run_again(tmp_path, monkeypatch):
    names = {"__name__": "__main__"}
    for number, cell in enumerate(
        ["import numpy as np\nf = lambda c: np.negative(c)", "g, f = f, lambda c: c"]
    ):
        # As IPython does it: the text is only in the cache, and each statement is compiled alone.
        file = f"<ipython-input-{number}-0a1b>"
        monkeypatch.setitem(linecache.cache, file, (len(cell), None, cell.splitlines(True), file))
        for statement in ast.parse(cell).body:
            exec(compile(ast.Module([statement], []), file, "exec"), names)
    assert results(reloaded(fitted(names["g"]), tmp_path / "saved")) == [-1, -2, -3]


def test_a_timed_cell_is_found_in_the_notebooks_history(tmp_path):
    cells = ["f = lambda c: c * 2\n", "f = lambda c: c * 3\n"]
    names = {"In": ["", *(f"get_ipython().run_cell_magic('time', '', {cell!r})" for cell in cells)]}
    exec(compile(cells[0], "<timed exec>", "exec"), names)
    assert results(reloaded(fitted(names["f"]), tmp_path / "saved")) == [2, 4, 6]


@pytest.mark.parametrize(
    ("history", "factor"),
    [
        (
            "get_ipython().run_cell_magic('time', '', '!ls\\nf = lambda c: c * 41\\nif f:\\n    %pwd\\n')\n",
            41,
        ),
        ("n = 1\nget_ipython().run_line_magic('time', 'f = lambda c: c * 43')\nn\n", 43),
    ],
)
def test_timed_code_is_found_beside_other_lines(tmp_path, history, factor):
    names = {"In": ["", history]}
    exec(compile(f"f = lambda c: c * {factor}", "<timed exec>", "exec"), names)
    assert results(reloaded(fitted(names["f"]), tmp_path / "saved")) == [factor, 2 * factor, 3 * factor]


PARIS = zoneinfo.ZoneInfo("Europe/Paris")
VALUES = [
    *(None, True, 2**70, -0.0, 0.1, float("inf"), 1j, "\ud800é", b"\xff", [1, 1.0, float("-inf")], (1, [2])),
    *({3, 1}, frozenset("a"), {(1, 2): {"function": 1}, 1: None}, range(2**70), slice(1, None)),
    *(collections.OrderedDict(b=1, a=2), collections.Counter("aab"), collections.defaultdict(list, a=[1])),
    *(decimal.Decimal("1.10"), fractions.Fraction(1, 3), Path("a/b"), re.compile("a+", re.I), re.I, int),
    *(dt.date(2020, 2, 29), dt.time(1, 2, 3, 4, dt.UTC), dt.timedelta(-1, 2, 3)),
    dt.datetime(2020, 10, 25, 2, 30, tzinfo=PARIS, fold=1),
    dt.timezone(dt.timedelta(hours=2), "CEST"),
    *(operator.itemgetter(1, "a"), operator.attrgetter("a.b"), partial(round, ndigits=1), str.upper),
    *(np.float32(0.1), np.float64(2), np.uint64(2**64 - 1), np.True_, np.str_("a"), np.dtype("int8")),
    *(np.datetime64("2020-01-01T01", "h"), np.timedelta64("NaT", "s"), np.log1p, scipy.special.expit),
    *(
        np.array([[1.5, np.nan]], "f4").T,
        np.array(["a", "bc"]),
        np.array([(1,), "a"], object),
        np.zeros((0, 2)),
    ),
    pd.Timestamp("2020-10-25 01:30:00.000000001", tz="UTC").tz_convert(PARIS),
    *(pd.Timestamp("2020-01-01").as_unit("s"), pd.Timedelta(1), pd.Index(["a", None], name="key")),
    *(pd.Series([1, None], dtype="Int8").to_numpy(object), pd.Series(["a", "b", "a"]).value_counts()),
    pd.Series([0.1, None], pd.to_datetime(["2020-01-01", None], utc=True), "float32"),
    pd.Series([1, None], dtype="Int8", index=[3, 4]),
]


def captured_again(value):
    saved = json.loads(json.dumps(function_to_json(lambda: value), allow_nan=False))
    return function_from_json(saved, OpReader([], None, True)._imported)()


def test_captured_values_keep_their_types():
    for value in VALUES:
        back = captured_again(value)
        assert (type(back), repr(back)) == (type(value), repr(value))
        assert getattr(back, "unit", None) == getattr(value, "unit", None)
    assert all(captured_again(each) is each for each in (np.nan, pd.NA, pd.NaT, np))
    assert captured_again({"a": 1}.get)("a") == 1
    assert captured_again(pd.Series([5, 6])).to_dict() == {0: 5, 1: 6}


def test_functions_that_share_a_collection_still_do():
    seen = []

    def note(value):
        seen.append(value)

    add, read = captured_again((note, lambda: seen))
    add(1)
    assert (read(), seen) == ([1], [])


def test_a_submodule_is_imported_when_loading(script, tmp_path, monkeypatch):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop" / "prices.py").write_text("RATE = 2")
    monkeypatch.syspath_prepend(tmp_path)
    fitted(script("import shop.prices\nf = lambda c: c * shop.prices.RATE")["f"]).save(tmp_path / "saved")
    del sys.modules["shop"], sys.modules["shop.prices"]
    assert results(hr.Workflow.load(tmp_path / "saved", allow_imports=True)) == [2, 4, 6]
    del sys.modules["shop"], sys.modules["shop.prices"]


REFUSALS = {
    "import argparse\nargs = argparse.Namespace(k=2)\nf = lambda c: c * args.k": (
        r"'args' in `lambda c: c \* args.k` holds an instance of argparse.Namespace.*limit=settings.limit"
    ),
    "class K: k = 2\nf = lambda c: c * K.k": "'K' in .* holds the class K",
    "class K:\n  def __call__(self, c): return c\nf = K()": "its function holds an instance of __main__.K",
    "class D(dict): pass\nd = [D()]\ndef g(c): return d and c\nf = lambda c: g(c)": "'d' in g holds .*D",
    "import pandas\ns = pandas.Series([1], dtype='category')\nf = lambda c, s=s: c": "of pandas.Series",
    f"big = [0] * {MAX_ITEMS + 1}\nf = lambda c: big and c": "'big' .* has 1,000,001 items.*JoinExternal",
    "d = []\nd.append(d)\nf = lambda c: d and c": "contains itself",
    "def f(c):\n  global n\n  n = 1\n  return c": "f assigns to the outer variable 'n'",
    "def g(n):\n  def f(c):\n    nonlocal n\n    n += 1\n    return c\n  return f\nf = g(0)": "variable 'n'",
    "k = 2\nf = lambda c: c * globals()['k']": "'globals', which hides",
    "f = lambda c: c if len(c) else missing": "'missing', which is not defined",
    "f = eval('lambda c: c')": r"source of <lambda> \(line 1 of <string>\).*a file or a notebook",
}


@pytest.mark.parametrize("text", REFUSALS, ids=range(len(REFUSALS)))
def test_what_cannot_come_back_is_refused_and_nothing_is_written(text, script, tmp_path):
    workflow = fitted(script(text)["f"])
    with pytest.raises(hr.HeadraceError, match=f"LambdaOp cannot be saved: .*{REFUSALS[text]}"):
        workflow.save(tmp_path / "saved")
    assert [each.name for each in tmp_path.iterdir()] == ["script.py"]


@pytest.mark.parametrize(
    ("kind", "alternative"),
    [
        (ops.LambdaOp, "ops.Derive"),
        (ops.Filter, r"expression such as hr\.col"),
        (ops.Rename, "a dict, postfix or name"),
    ],
)
def test_a_refusal_gives_the_alternatives(tmp_path, kind, alternative):
    with pytest.raises(hr.HeadraceError, match=f"top level of a module.*{alternative}"):
        fitted(kind(eval("lambda given: given"))).save(tmp_path / "saved")


@pytest.mark.parametrize("edited", ["f = lambda c: c * 3", "f = lambda c: c * 2.0", "f = lambda c: (", ""])
def test_an_edited_file_is_not_taken_for_the_source(edited, script, tmp_path):
    function = script("f = lambda c: c * 2")["f"]
    (tmp_path / "script.py").write_text(f"{edited}\n# edited")
    workflow = fitted(function)
    with pytest.raises(hr.HeadraceError, match="If its file was edited"):
        workflow.save(tmp_path / "saved")


def test_an_edit_elsewhere_or_after_the_fit_does_no_harm(script, tmp_path):
    function = script("f = lambda c: c * 2")["f"]
    (tmp_path / "script.py").write_text("g = lambda c: c * 3\nf = lambda c: c * 2")
    workflow = fitted(function)
    (tmp_path / "script.py").write_text("")
    assert results(reloaded(workflow, tmp_path / "saved")) == [2, 4, 6]


@pytest.mark.parametrize(
    ("change", "culprit"),
    [
        ("k = 3", "'k' in g"),
        ("k = 2.0", "'k' in g"),
        ("d[1].append(0)", "'d' in"),
        ("g = h", "the function h"),
    ],
)
def test_a_change_since_the_fit_is_refused_until_it_is_fitted_again(change, culprit, script, tmp_path):
    names = script("k, d = 2, {1: []}\ndef g(c): return c * k\ndef h(c): return c\nf = lambda c: d and g(c)")
    graph = ["x"] >> ops.LambdaOp(names["f"]) >> ops.Normalize()
    workflow = hr.Workflow(graph).fit(ROWS)
    before = fingerprint(hr.Workflow(graph.parent).fit(ROWS))
    exec(change, names)
    assert fingerprint(hr.Workflow(graph.parent).fit(ROWS)) != before
    for _ in range(2):
        with pytest.raises(hr.HeadraceError, match=f"{culprit}.* has changed since the fit.*or fit again"):
            workflow.save(tmp_path / "saved")
        workflow.partial_fit(ROWS)
    assert results(reloaded(workflow.fit(ROWS), tmp_path / "saved")) == pytest.approx([-1, 0, 1])


def test_nothing_is_compiled_without_consent():
    function_source._sources.clear()
    with pytest.raises(
        hr.HeadraceError, match=r"holds a Python function.*allow_imports=True.*--allow-imports"
    ):
        hr.Workflow.load(SAMPLE)
    assert not function_source._sources
    hr.Workflow.load(SAMPLE, allow_imports=True)
    assert function_source._sources


def test_only_a_workflow_that_needs_it_has_the_new_format(tmp_path):
    for function, version in [(np.log1p, 1), (lambda c: c, 3)]:
        fitted(function).save(tmp_path / "saved", overwrite=True)
        assert json.loads((tmp_path / "saved" / "workflow.json").read_text())["format"] == version


def test_the_sample_still_opens(device):
    workflow = hr.Workflow.load(SAMPLE, allow_imports=True)
    result = workflow.transform(ROWS, device=device)
    assert result.to_pydict() == {"X": [[20, 3], [30, 3]]}
    (captured,) = fitted_graph_of(workflow).graph.parent.op.f.__defaults__
    assert captured[:9] == (float("inf"), 1j, b"a", range(2), slice(1), {1}, frozenset(), {}, {"a": 1})
    day = dt.datetime(2020, 1, 2)
    assert captured[14:18] == (day.date(), dt.time(1), day.replace(tzinfo=dt.UTC), PARIS)
    assert (captured[22], captured[23].value, captured[26].to_dict()) == (day, 1, {0: 1})
    assert [kind for kind in KINDS if f'"{kind}"' not in (SAMPLE / "workflow.json").read_text()] == []
