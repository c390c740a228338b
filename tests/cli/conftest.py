import shlex
import sys
from typing import NamedTuple

import pytest

from headrace.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def headrace(device, tmp_path, monkeypatch, capsys):
    """Runs a command line in this process, in an empty folder, on the device under test."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        arguments = shlex.split(line)
        on_device = [] if "--device" in arguments else ["--device", str(device)]
        monkeypatch.setattr(sys, "argv", ["headrace", *arguments, *on_device])
        with pytest.raises(SystemExit) as ended:
            main()
        return Outcome(ended.value.code, *capsys.readouterr())

    return run
