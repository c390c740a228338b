"""The entry point: the commands by name, and how a mistake ends one."""

import os
import sys
from typing import Annotated

import typer

from headrace.cli.demo import demo
from headrace.cli.display import say, say_error, showing_results, showing_status
from headrace.cli.inspect import inspect
from headrace.cli.predict import predict
from headrace.cli.train_next_item import train_next_item
from headrace.cli.train_ranking import train_ranking
from headrace.cli.transform import transform
from headrace.errors import HeadraceError
from headrace.recipes.arguments import naming_flags
from headrace.version import __version__

_USER_MISTAKE = 2

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
_train = typer.Typer(no_args_is_help=True, help="Train a model on raw rows.")
_train.command("ranking")(train_ranking)
_train.command("ctr", help="Another name for `train ranking`.")(train_ranking)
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
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_say_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """From raw interaction logs to a trained recommender and its predictions."""
    context.with_resource(naming_flags())
    context.with_resource(showing_results())


def main() -> None:
    # PyTorch's idle threads spin by default, which makes training several times slower on shared cores.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    try:
        with showing_status():
            app(prog_name="headrace")
    except HeadraceError as error:
        say_error(str(error))
        sys.exit(_USER_MISTAKE)
