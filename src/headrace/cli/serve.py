"""`headrace serve`."""

import os
from importlib.util import find_spec
from typing import Annotated

from typer import Argument, Option

from headrace.cli.options import AllowImports, Device
from headrace.errors import HeadraceError, install_hint
from headrace.serving.settings import API_KEY_VARIABLE, ServerSettings

_PACKAGES = ("msgspec", "prometheus_client", "starlette", "uvicorn")
_INDEX_RECALL = 0.95


def serve(
    run: Annotated[
        str, Argument(metavar="DIR", help="A saved model. It is loaded again when it is replaced.")
    ],
    host: Annotated[
        str,
        Option(
            metavar="ADDRESS",
            help=f"Where to listen. Any address but loopback needs a key in {API_KEY_VARIABLE}.",
        ),
    ] = ServerSettings.host,
    port: Annotated[
        int, Option(min=0, max=65535, metavar="N", help="The port. 0 takes a free one.")
    ] = ServerSettings.port,
    workers: Annotated[
        int, Option(min=1, metavar="N", help="How many processes answer, each with a copy of the model.")
    ] = 1,
    history: Annotated[
        str | None, Option(metavar="EVENTS", help="Past events, which count before those that are posted.")
    ] = None,
    state: Annotated[
        str | None,
        Option(
            metavar="DIR|URL",
            envvar="HEADRACE_STATE",
            help="Where to keep what is posted: a folder, or redis://host:port/0. By default DIR.state.",
        ),
    ] = None,
    state_size: Annotated[
        str, Option(metavar="SIZE", help="About how large the state may grow.")
    ] = ServerSettings.state_size,
    device: Device = None,
    index: Annotated[
        bool, Option("--index", help="Search an approximate index, for a large catalogue on a CPU.")
    ] = False,
    index_recall: Annotated[
        float | None,
        Option(metavar="SHARE", help="How much of the exact top 10 the index must find. By default 0.95."),
    ] = None,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="The model's name under /v2. By default DIR's.")
    ] = None,
    max_queue: Annotated[
        int, Option(min=1, metavar="N", help="How many requests may wait in a worker. More get a 503.")
    ] = ServerSettings.max_queue,
    allow_unauthenticated: Annotated[
        bool, Option("--allow-unauthenticated", help="Take any caller on any --host, without a key.")
    ] = False,
    allow_imports: AllowImports = False,
) -> None:
    """Answer requests over HTTP with a saved model."""
    settings = ServerSettings(
        run,
        host=host,
        port=port,
        workers=workers,
        device=device,
        history=history,
        state=state,
        state_size=state_size,
        index_recall=_INDEX_RECALL if index and index_recall is None else index_recall,
        name=name,
        max_queue=max_queue,
        allow_imports=allow_imports,
        allow_unauthenticated=allow_unauthenticated,
        api_key=os.environ.get(API_KEY_VARIABLE, "").strip() or None,
    )
    if not all(map(find_spec, _PACKAGES)):
        raise HeadraceError(f"`headrace serve` needs more packages. {install_hint('serve')}")
    from headrace.serving.server import run_server

    run_server(settings)
