"""What programs may rely on is listed in samples/public_api.txt. Lines are added there, and never changed.

A line is a name, and for what can be called its parameters: those after `*` may be given by keyword only.
"""

import inspect
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest
from typer.main import get_command

import headrace as hr
from headrace.cli.app import app

LISTING = Path(__file__).parent / "samples" / "public_api.txt"
LINES = [line.split() for line in LISTING.read_text().splitlines()]


def found_at(path):
    for package in ("merlin", "nvtabular"):
        import_module(f"headrace.compat.{package}")
    return reduce(getattr, path.split("."), hr)


def parameters_of(function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    by_place = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return by_place, [each.name for each in parameters if each.kind == each.KEYWORD_ONLY]


def test_every_listed_name_takes_its_listed_arguments():
    for path, *listed in (line for line in LINES if line[0] != "headrace"):
        found = found_at(path)
        if listed:
            (by_place, by_keyword), star = parameters_of(found), [*listed, "*"].index("*")
            assert by_place[:star] == listed[:star], path
            assert set(listed[star + 1 :]) <= {*by_place, *by_keyword}, path


def test_every_listed_command_takes_its_listed_flags():
    for _, *words in (line for line in LINES if line[0] == "headrace"):
        command = get_command(app)
        for word in (word for word in words if not word.startswith("-")):
            command = command.commands[word]
        flags = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        assert {word for word in words if word.startswith("-")} <= flags, words


@pytest.mark.parametrize(
    "module", ["", "ops.", "models.", "compat.merlin.", "compat.nvtabular.", "compat.nvtabular.ops."]
)
def test_every_export_is_listed(module):
    exported = {module + name for name in (found_at(module[:-1]) if module else hr).__all__}
    assert exported - {line[0] for line in LINES} == set()
