"""Running the application under uvicorn, in this process or in several workers that share one socket."""

import gc
import logging
import multiprocessing
import os
import signal
import socket
import tempfile
import threading
import time
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors import Multiprocess

from headrace.errors import HeadraceError
from headrace.serving.settings import ServerSettings

_log = logging.getLogger(__name__)

DRAIN_SECONDS = 25
"""Kubernetes kills a process 30 seconds after SIGTERM."""
# Longer than a load balancer keeps an idle connection, so that it never reuses one that is being closed.
_KEEP_ALIVE_SECONDS = 75
_SILENT_WORKER_SECONDS = 60
_SECONDS_BETWEEN_REPEATS = 60
_SECONDS_BETWEEN_STARTS = 5
_SHARED_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def run_server(settings: ServerSettings) -> None:
    """Serve until SIGTERM or SIGINT, and then finish the requests under way."""
    with _bound_socket(settings) as listener:
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        config = uvicorn.Config(
            partial(_worker_application, settings, url),
            factory=True,
            workers=settings.workers,
            ws="none",
            lifespan="on",
            log_config=_log_config(),
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS,
            timeout_worker_healthcheck=_SILENT_WORKER_SECONDS,
        )
        if settings.workers == 1:
            # Once it has drained, uvicorn raises the signal again, which would end the process as killed.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            with suppress(KeyboardInterrupt):
                uvicorn.Server(config).run([listener])
            return
        with tempfile.TemporaryDirectory(prefix="headrace-metrics-") as folder:
            os.environ[_SHARED_FOLDER_VARIABLE] = folder
            supervisor = _Supervisor(config, sockets=[listener])
            supervisor.run()
        if any(each.exitcode == STARTUP_FAILURE for each in supervisor.processes):
            raise HeadraceError("A worker could not start, for the reason above.")


class _Supervisor(Multiprocess):
    """uvicorn's supervisor, which notices at once if a worker dies while it is asked whether it lives."""

    def keep_subprocess_alive(self) -> None:
        # uvicorn holds the worker's end of the pipe too, so it would wait out the timeout, deaf to SIGTERM.
        for each in self.processes:
            each.child_conn.close()
        super().keep_subprocess_alive()


def _bound_socket(settings: ServerSettings) -> socket.socket:
    """It listens only once a worker has loaded the model."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind(("127.0.0.1" if settings.host == "localhost" else settings.host, settings.port))
    except OSError as error:
        listener.close()
        raise HeadraceError(
            f"Port {settings.port} of {settings.host} cannot be used: {error.strerror}. Give another --port "
            "or --host."
        ) from error
    return listener


def _worker_application(settings: ServerSettings, url: str) -> Any:
    # Only workers import PyTorch, so the process that supervises them stays small.
    import torch

    from headrace.runtime.threads import core_count
    from headrace.serving.routes import application
    from headrace.serving.service import Service

    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, core_count() // settings.workers))
    # By default Python remembers the text of every warning, and these quote requests.
    warnings.simplefilter("always", UserWarning)
    logging.captureWarnings(True)
    # The garbage collector's pauses show in the latency. It now skips the libraries' objects, and a batch's
    # rows are freed before they set it off.
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        service = Service(settings)
    except Exception as error:
        if settings.workers == 1:
            raise
        _log.error("%s", error, exc_info=not isinstance(error, HeadraceError))
        # Once all have started, this is a replacement. The others answer on, and the supervisor tries again.
        is_replacement = len(list(_shared_folder().glob("*.started"))) >= settings.workers
        time.sleep(_SECONDS_BETWEEN_STARTS if is_replacement else 0)
        # At once, since the supervisor would wait in vain for a worker that it asks while that shuts down.
        os._exit(1 if is_replacement else STARTUP_FAILURE)
    if settings.workers > 1:
        (_shared_folder() / f"{os.getpid()}.started").touch()
        threading.Thread(target=_end_with_parent, daemon=True).start()
    _log.info("Model %s is served at %s.", service.model.id, url)
    return application(service)


def _shared_folder() -> Path:
    return Path(os.environ[_SHARED_FOLDER_VARIABLE])


def _end_with_parent() -> None:
    """A supervisor that was killed would leave its workers holding the port."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)


class _PrintableFormatter(logging.Formatter):
    """A caller's text can start no line of its own, and send a terminal no commands."""

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record).rstrip()
        return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


class _OccasionalWarnings(logging.Filter):
    """A warning that each request could cause is shown once a minute for each line that gives it."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        if (
            record.created
            < self._shown.get(line := (record.pathname, record.lineno), 0) + _SECONDS_BETWEEN_REPEATS
        ):
            return False
        self._shown[line] = record.created
        return True


def _log_config() -> dict[str, Any]:
    levels = {"headrace": "WARNING", "headrace.serving": "INFO", "uvicorn": "INFO", "py.warnings": "WARNING"}
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {
            "line": {"()": _PrintableFormatter, "fmt": "%(asctime)s %(levelname)s [%(process)d] %(message)s"}
        },
        "filters": {"occasional": {"()": _OccasionalWarnings}},
        "handlers": {
            "stderr": {"class": "logging.StreamHandler", "formatter": "line", "filters": ["occasional"]}
        },
        "loggers": {
            name: {"handlers": ["stderr"], "level": level, "propagate": False}
            for name, level in levels.items()
        },
    }
