"""The rules for the source that no linter holds, and the examples in its docstrings."""

import ast
import doctest
from collections import defaultdict
from importlib import import_module
from pathlib import Path

import pytest
import torch

import headrace as hr

ROOT = Path(hr.__file__).parent
SOURCES = {path.relative_to(ROOT): path.read_text() for path in sorted(ROOT.rglob("*.py"))}
# Members of other libraries whose names Headrace may use too. The source alone cannot tell them apart.
OF_OTHER_LIBRARIES = {*dir(torch.Tensor), *dir(torch.nn.Module()), "_cache"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def is_own(attribute):
    return isinstance(attribute.value, ast.Name) and attribute.value.id in ("self", "cls")


def without_docstring(sources):
    found = []
    for path, text in sources.items():
        module = ast.parse(text)
        classes = [node for node in module.body if isinstance(node, ast.ClassDef)]
        for node in [module, *(each for each in classes if not is_private(each.name))]:
            if not ast.get_docstring(node):
                found.append(f"{path}: {getattr(node, 'name', 'the module')}")
    return found


def defined_names(module):
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_own(node):
            yield node.attr


def foreign_private_members(sources):
    """Uses of an underscore name that another package defines, and the using package does not."""
    modules, owners = {path: ast.parse(text) for path, text in sources.items()}, defaultdict(set)
    for path, module in modules.items():
        for name in filter(is_private, set(defined_names(module)) - OF_OTHER_LIBRARIES):
            owners[name].add(path.parts[0])
    found = []
    for path, module in modules.items():
        package = path.parts[0]
        for node in ast.walk(module):
            if isinstance(node, ast.Attribute) and package not in owners.get(node.attr, [package]):
                found.append(f"{path}:{node.lineno}: {node.attr}")
            elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("headrace."):
                _, source, *inner = node.module.split(".")
                names = filter(is_private, [*inner, *(alias.name for alias in node.names)])
                found += [f"{path}:{node.lineno}: {name}" for name in names if source != package]
    return found


def test_every_module_and_public_class_has_a_docstring():
    assert without_docstring(SOURCES) == []


def test_no_package_uses_the_underscore_members_of_another():
    assert foreign_private_members(SOURCES) == []


def test_the_rules_find_what_breaks_them():
    sources = {
        Path("a/x.py"): '"""Text."""\nclass A:\n    def _own(self): self._rows = 1',
        Path("a/y.py"): '"""Text."""\nfrom headrace.a.x import _own\nthing._rows',
        Path("b/z.py"): "from headrace.a.x import _own\nthing._rows\nrow._replace()",
    }
    assert without_docstring(sources) == ["a/x.py: A", "b/z.py: the module"]
    assert foreign_private_members(sources) == ["b/z.py:1: _own", "b/z.py:2: _rows"]


@pytest.mark.parametrize("path", [path for path, text in SOURCES.items() if ">>> " in text], ids=str)
def test_the_examples_in_docstrings_print_what_they_show(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = import_module(".".join(["headrace", *path.with_suffix("").parts]).removesuffix(".__init__"))
    results = doctest.testmod(module, verbose=False, optionflags=doctest.ELLIPSIS)
    assert results.failed == 0
    # An example where doctest does not look, such as under an attribute, would never run.
    assert results.attempted == sum(line.lstrip().startswith(">>> ") for line in SOURCES[path].splitlines())
