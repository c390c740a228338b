"""Progress reports from long work. The library shows nothing; the command line installs a display."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Advance = Callable[[int], None]
Display = Callable[[str, int], AbstractContextManager[Advance]]

_display: ContextVar[Display | None] = ContextVar("display", default=None)


def progress(description: str, total_rows: int) -> AbstractContextManager[Advance]:
    """Enter it for a function to call with each number of rows done."""
    display = _display.get()
    return display(description, total_rows) if display else nullcontext(lambda rows: None)


@contextmanager
def showing_progress(display: Display) -> Iterator[None]:
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)
