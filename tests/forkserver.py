"""Starts Python programs for the tests without the seconds that importing PyTorch takes.

`forked_python()` stands in for `sys.executable`, before a script, -m or -c. It is a small client. A server
that has imported the libraries, but not Headrace, forks the program with the client's arguments, variables,
folder and standard streams. The client passes on signals, and ends as the program does. If the client is
killed, so is the program, a moment later.

Use `sys.executable` to test start-up or memory, where the process's id matters, and for variables that Python
or the libraries read as they start.
"""

# The client must start quickly, so all that it does not need is imported later.
import os
import signal
import socket
import sys
from functools import cache
from marshal import dumps, loads

# Each has its own hash seed, so ranks and successive programs differ in the order of sets, as real ones do.
_SERVERS = 3
_LIBRARIES = ("numba", "pandas", "pyarrow.compute", "pyarrow.parquet", "torch.distributed.run")
_STREAMS = (0, 1, 2)
_PYTHON = sys.executable


@cache
def forked_python():
    """The client's path. On a machine with a GPU, which a forked process cannot use, it is Python itself."""
    import atexit
    import shlex
    import shutil
    import subprocess
    import tempfile
    from pathlib import Path

    import torch

    if torch.cuda.is_available():
        return _PYTHON
    folder = Path(tempfile.mkdtemp(dir="/tmp"))  # The path of a socket may have only about 100 characters.
    atexit.register(shutil.rmtree, folder)
    for number in range(_SERVERS):
        with socket.create_server(f"{folder}/{number}", family=socket.AF_UNIX) as listener:
            server = subprocess.Popen(
                [_PYTHON, "-E", "-P", "-u", __file__, str(listener.fileno())],
                stdin=subprocess.PIPE,  # It ends when this closes.
                pass_fds=[listener.fileno()],
                env=os.environ | {"OMP_NUM_THREADS": "1"},
            )
        atexit.register(server.wait)
        atexit.register(server.kill)
    client = folder / "python"
    client.write_text(f'#!/bin/sh\nexec {shlex.join([_PYTHON, "-I", "-S", __file__, str(folder)])} "$@"\n')
    client.chmod(0o700)
    return str(client)


def _request(folder, *arguments):
    with open(f"{folder}/turns", "ab", buffering=0) as turns:  # noqa: PTH123
        turns.write(b".")
        turn = turns.tell()
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(f"{folder}/{turn % _SERVERS}")
    request = dumps((arguments, dict(os.environ), os.getcwd()))  # noqa: PTH109
    socket.send_fds(connection, [len(request).to_bytes(4)], _STREAMS)
    connection.sendall(request)
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: connection.sendall(bytes([number])))
    status = int(connection.recv(8))
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


def _serve(listener):
    """Returns a client's connection, in a new process each time."""
    import gc
    import select
    from importlib import import_module

    gc.set_threshold(20_000)  # As in conftest.py.
    for name in _LIBRARIES:
        import_module(name)
    # Numba does this before it loads its first kernel.
    import_module("numba.core.registry").cpu_target.target_context.refresh()
    gc.freeze()
    signal.signal(signal.SIGCHLD, _reap)
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        connection = listener.accept()[0]
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()
    os._exit(0)


def _reap(*_):
    """Waiting, unlike ignoring the signal, counts the programs' CPU time as that of the tests."""
    from contextlib import suppress

    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _supervise(connection):
    """Returns the client's request, in the process that is to run it. This one reports how that ends."""
    import threading
    from contextlib import suppress

    size, streams, _, _ = socket.recv_fds(connection, 4, len(_STREAMS))
    request = loads(connection.recv(int.from_bytes(size), socket.MSG_WAITALL))
    for given, own in zip(streams, _STREAMS, strict=True):
        os.dup2(given, own)
        os.close(given)
    if not (program := os.fork()):
        connection.close()
        os.setsid()
        return request

    def pass_on_signals():
        with suppress(OSError):
            while number := connection.recv(1):
                os.kill(program, number[0])
        with suppress(OSError):
            os.killpg(program, signal.SIGKILL)

    threading.Thread(target=pass_on_signals).start()
    status = os.waitstatus_to_exitcode(os.waitpid(program, 0)[1])
    with suppress(OSError):
        connection.sendall(b"%d" % status)
    os._exit(0)


def _run(arguments, variables, folder):
    import runpy
    import tempfile
    from pathlib import Path

    import numpy as np
    import torch

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None
    np.random.seed()
    torch.default_generator.seed()
    first, *rest = arguments[arguments[0] == "-u" :]
    own = folder if first in ("-m", "-c") else str(Path(first).resolve().parent)
    sys.path[:0] = [own, *filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))]
    sys.argv = [first, *rest[first in ("-m", "-c") :]]
    if first == "-m":
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        exec(rest[0], {"__name__": "__main__"})
    else:
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    if len(sys.argv) > 2:
        _request(*sys.argv[1:])
    _run(*_supervise(_serve(socket.socket(fileno=int(sys.argv[1])))))
