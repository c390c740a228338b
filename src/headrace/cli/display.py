"""What the command line shows: results on stdout; progress, logs and errors on stderr.

Under torchrun only rank 0 shows anything, unless another fails alone.
"""

import logging
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from headrace.distributed.world import is_later_rank
from headrace.reporting.results import RESULTS, TextTable
from headrace.runtime.progress import Advance, showing_progress

_SECONDS_BETWEEN_LINES = 30
_SECONDS_FOR_RANK_0_TO_FAIL = 10
_GAP = 2

# Column names and paths are the user's text, never markup.
_results = Console(markup=False, emoji=False, highlight=False)
_unfolded = Console(markup=False, emoji=False, highlight=False, width=10_000)
_status = Console(markup=False, emoji=False, highlight=False, stderr=True)


def say(line: str = "") -> None:
    if not is_later_rank():
        _results.print(_printable(line), soft_wrap=True)


def say_error(message: str) -> None:
    if is_later_rank():
        # Rank 0 most likely has the same to say, and torchrun ends this process once it has.
        time.sleep(_SECONDS_FOR_RANK_0_TO_FAIL)
    _status.print(Text.assemble(("Error: ", "bold red"), _printable(message)), soft_wrap=True)


def say_table(
    headings: Sequence[str], rows: Sequence[Sequence[str]], *, numbers_from: int | None = None
) -> None:
    if is_later_rank():
        return
    # A short row ends in empty cells.
    cells = [[*map(_printable, row), *[Text()] * (len(headings) - len(row))] for row in rows]
    console = _results if _results.is_terminal else _unfolded
    widths = [
        max(each.cell_len for each in column) for column in zip(map(Text, headings), *cells, strict=True)
    ]
    labels = len(headings) if numbers_from is None else numbers_from
    numbers = [index for index in range(labels, len(headings)) if any(row[index] for row in cells)]
    for columns in _columns_that_fit(widths, labels, numbers, console.width):
        table = Table(box=None, pad_edge=False)
        for index in columns:
            table.add_column(headings[index], justify="left" if index < labels else "right", overflow="fold")
        for row in cells:
            table.add_row(*(row[index] for index in columns))
        say()
        console.print(table)
    say()


def _columns_that_fit(
    widths: Sequence[int], labels: int, numbers: Sequence[int], room: int
) -> Iterator[list[int]]:
    """The columns of each part of a table. A wide one is cut between its numbers, and repeats its labels."""
    part = list(range(labels))
    for index in numbers:
        if len(part) > labels and sum(widths[each] + _GAP for each in part) + widths[index] > room:
            yield part
            part = list(range(labels))
        part.append(index)
    yield part


def _printable(text: str) -> Text:
    """A terminal would obey the control characters in a column's name or a value."""
    return Text("".join(each if each.isprintable() else ascii(each)[1:-1] for each in text))


@contextmanager
def showing_status() -> Iterator[None]:
    """Show the library's progress and logs: as bars on a terminal, and as a few plain lines elsewhere."""
    if is_later_rank():
        yield
        return
    with (
        _handled_by(_StatusHandler(), logging.getLogger("headrace")),
        showing_progress(_Bars() if _status.is_interactive else _occasional_lines),
        warnings.catch_warnings(),
    ):
        warnings.showwarning = _say_warning
        yield


def _say_warning(message: Warning | str, *origin: object, **more: object) -> None:
    """Without the file and line that Python would give, which mean nothing to the user of a command."""
    _status.print(Text.assemble(("Warning: ", "bold yellow"), _printable(str(message))), soft_wrap=True)


def showing_results() -> AbstractContextManager[None]:
    """Print the lines and tables that recipes log as their results."""
    return _handled_by(_ResultHandler(), RESULTS)


@contextmanager
def _handled_by(handler: logging.Handler, logger: logging.Logger) -> Iterator[None]:
    level, propagates = logger.level, logger.propagate
    logger.propagate = False  # TorchRec gives the root logger a handler, which would repeat each line.
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagates


class _ResultHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if isinstance(table := record.msg, TextTable):
            say_table(table.rows[0], table.rows[1:], numbers_from=table.numbers_from)
        else:
            say(record.getMessage())


class _StatusHandler(logging.Handler):
    """Shows each warning once, although a command may open the same file several times."""

    def __init__(self) -> None:
        super().__init__()
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._warned:
            _status.print(_printable(message), soft_wrap=True)
        if record.levelno >= logging.WARNING:
            self._warned.add(message)


class _Bars:
    """A bar for each piece of work under way. They nest, as validation does inside an epoch."""

    def __init__(self) -> None:
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.completed:,} rows"),
            TimeRemainingColumn(),
            console=_status,
            transient=True,
            redirect_stdout=False,
        )

    @contextmanager
    def __call__(self, description: str, total_rows: int) -> Iterator[Advance]:
        _announce_compiling()
        task = self._bars.add_task(description, total=total_rows)
        self._bars.start()
        try:
            yield lambda rows: self._bars.advance(task, rows)
        finally:
            self._bars.remove_task(task)
            if not self._bars.tasks:
                self._bars.stop()


@cache
def _announce_compiling() -> None:
    """Say once why the bars stand still while Numba compiles. A cached kernel is no such event."""
    from numba.core import event

    class Announcer(event.Listener):  # type: ignore[misc]
        has_spoken = False

        def on_start(self, _: object) -> None:
            if not self.has_spoken:
                self.has_spoken = True
                _status.print(
                    "Compiling kernels. They are cached, so later runs start sooner.", soft_wrap=True
                )

        def on_end(self, _: object) -> None:
            pass

    event.register("numba:compile", Announcer())


@contextmanager
def _occasional_lines(description: str, total_rows: int) -> Iterator[Advance]:
    """Silent about short work. Long work shows in a log that it is alive."""
    done, last_line = 0, time.monotonic()

    def advance(rows: int) -> None:
        nonlocal done, last_line
        done += rows
        if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            _status.print(f"{description}: {done:,} of {total_rows:,} rows", soft_wrap=True)

    yield advance
