import io
from collections import defaultdict

import numba
from rich.console import Console

from headrace.cli import display
from headrace.runtime.progress import progress


def shown(monkeypatch, *, terminal):
    monkeypatch.setattr("numba.core.event._registered", defaultdict(list))
    display._announce_compiling.cache_clear()
    monkeypatch.setenv("TERM", "xterm")
    screen = io.StringIO()
    monkeypatch.setattr(display, "_status", Console(file=screen, force_terminal=terminal, width=100))
    with display.showing_status(), progress("Epoch 1", 2000) as advance:
        advance(1000)
        with progress("Evaluating", 10):
            pass
    return screen.getvalue()


def test_a_terminal_gets_nested_bars_and_its_cursor_back(monkeypatch):
    text = shown(monkeypatch, terminal=True)
    assert all(part in text for part in ("Epoch 1", "50%", "Evaluating"))
    assert text.rindex("\x1b[?25h") > text.rindex("\x1b[?25l")


def test_a_log_hears_only_of_long_work(monkeypatch):
    assert shown(monkeypatch, terminal=False) == ""
    monkeypatch.setattr(display, "_SECONDS_BETWEEN_LINES", 0)
    assert shown(monkeypatch, terminal=False) == "Epoch 1: 1,000 of 2,000 rows\n"


def test_column_names_are_not_markup(capsys):
    display.say_table(["column"], [["[/bold]:smile:"]])
    assert "[/bold]:smile:" in capsys.readouterr().out


def test_a_narrow_terminal_cuts_a_table_between_its_numbers(monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(display, "_results", Console(file=screen, force_terminal=True, width=40))
    figures = [f"0.{digit * 4}±0.0100" for digit in "1234"]
    display.say_table(["", *"abcd"], [["popularity", *figures]], numbers_from=1)
    rows = [line.split() for line in screen.getvalue().splitlines() if "±" in line]
    assert rows == [["popularity", *figures[:2]], ["popularity", *figures[2:]]]


def test_a_terminal_is_told_once_of_compiling(monkeypatch):
    assert "Compiling" not in shown(monkeypatch, terminal=True)
    assert numba.njit(lambda: 1)() + numba.njit(lambda: 2)() == 3
    assert display._status.file.getvalue().count("Compiling kernels") == 1
