"""How a rank's process ends.

Under NCCL, destroying the process group waits for the machine's other ranks, which may be waiting for this
one in a collective. So a rank that fails leaves the group as it is, and its launcher then ends the others.
"""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import NoReturn

_leave_by_process: dict[int, Callable[[], None]] = {}


def leave_after_success(leave: Callable[[], None]) -> None:
    """Call `leave` at exit, unless an exception or `sys.exit` with an error ends the program."""
    show, stop = sys.excepthook, sys.exit

    # Nothing that runs at exit can learn the status.
    def note_and_stop(status: str | int | None = None, /) -> NoReturn:
        if status not in (None, 0) and threading.current_thread() is threading.main_thread():
            atexit.unregister(leave)
        stop(status)

    def show_and_exit(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        show(kind, error, trace)
        if os.getpid() in _leave_by_process and not sys.flags.inspect:
            exit_after_error(1)

    if not _leave_by_process:
        sys.excepthook, sys.exit = show_and_exit, note_and_stop
        atexit.register(leave)
    _leave_by_process[os.getpid()] = leave


def exit_after_error(status: int) -> NoReturn:
    """`sys.exit`, which in a rank waits for no other rank and for no thread."""
    if (leave := _leave_by_process.get(os.getpid())) is None:
        sys.exit(status)
    atexit.unregister(leave)
    atexit._run_exitfuncs()  # Spill folders are removed there, and logs are flushed.
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)
