"""The entry point: the commands by name, and how a mistake ends one."""

import os
import sys
from typing import Annotated

import typer

from headrace.cli.demo import demo
from headrace.cli.display import say, say_error, showing_status
from headrace.cli.inspect import inspect
from headrace.cli.predict import predict
from headrace.cli.train import train_ctr
from headrace.cli.train_next_item import train_next_item
from headrace.cli.transform import transform
from headrace.errors import HeadraceError
from headrace.version import __version__

_USER_MISTAKE = 2

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
_train = typer.Typer(no_args_is_help=True, help="Train a model on raw rows.")
_train.command("ctr")(train_ctr)
_train.command("next-item")(train_next_item)
app.add_typer(_train, name="train")
for _command in (demo, inspect, predict, transform):
    app.command()(_command)


def _say_version(asked: bool) -> None:
    if asked:
        say(f"headrace {__version__}")
        raise typer.Exit


@app.callback()
def _headrace(
    version: Annotated[
        bool, typer.Option("--version", callback=_say_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """From raw interaction logs to a trained recommender and its predictions."""


def main() -> None:
    # PyTorch's idle threads spin by default, which makes training several times slower on shared cores.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    try:
        with showing_status():
            app(prog_name="headrace")
    except HeadraceError as error:
        say_error(str(error))
        sys.exit(_USER_MISTAKE)
