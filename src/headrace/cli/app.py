"""The entry point: the commands by name, and how a mistake ends one."""

import copy
import gc
import os
from collections import defaultdict
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from headrace.cli.demo import demo
from headrace.cli.display import say, say_error, showing_results, showing_status
from headrace.cli.evaluate import evaluate
from headrace.cli.export import export
from headrace.cli.inspect import inspect
from headrace.cli.predict import predict
from headrace.cli.serve import serve
from headrace.cli.train_next_item import train_next_item
from headrace.cli.train_ranking import train_ranking
from headrace.cli.train_retrieval import train_retrieval
from headrace.cli.train_two_stage import train_two_stage
from headrace.cli.transform import transform
from headrace.cli.update import update
from headrace.distributed.exits import exit_after_error
from headrace.errors import HeadraceError
from headrace.recipes.arguments import naming_flags
from headrace.version import __version__

_OBJECTS_BETWEEN_COLLECTIONS = 20_000
_USER_MISTAKE = 2


class _Command(TyperCommand):
    """A command that refuses a flag given twice with different values, where the last would win unnoticed."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        single = [
            copy.copy(each) for each in self.params if isinstance(each, TyperOption) and not each.multiple
        ]
        names = {each.name for each in single}
        collecting = copy.copy(self)
        collecting.params = [*single, *(each for each in self.params if each.name not in names)]
        for flag in single:
            flag.multiple = True
        given = collecting.make_parser(ctx).parse_args(list(args))[0]
        for flag in single:
            if len(set(given.get(flag.name or "", ()))) > 1:
                spelled = "/".join([*flag.opts, *flag.secondary_opts])
                raise HeadraceError(f"{spelled} is given more than once, but takes one value. Keep one.")
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Each flag has a line of its own above its help, so that a narrow terminal cuts off neither."""
        sections = defaultdict(list)
        for each in self.get_params(ctx):
            kind = "Options" if isinstance(each, TyperOption) else "Arguments"
            sections[getattr(each, "rich_help_panel", None) or kind].append(each.get_help_record(ctx))
        for heading in sorted(sections):
            with formatter.section(heading):
                formatter.write_dl(filter(None, sections[heading]), col_max=2)

    def get_short_help_str(self, limit: int = 0) -> str:
        """The whole first sentence, however narrow the terminal is."""
        return (self.help or "").split(". ")[0].removesuffix(".") + "."


app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
_train = typer.Typer(no_args_is_help=True, help="Train a model on raw rows.", rich_markup_mode=None)
_train.command("ranking", cls=_Command)(train_ranking)
_train.command("ctr", cls=_Command, help="Another name for `train ranking`.")(train_ranking)
_train.command("next-item", cls=_Command)(train_next_item)
_train.command("retrieval", cls=_Command)(train_retrieval)
_train.command("two-stage", cls=_Command)(train_two_stage)
app.add_typer(_train, name="train")
for _command in (demo, evaluate, export, inspect, predict, serve, transform, update):
    app.command(cls=_Command)(_command)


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
    # Imports and compiling make so many objects that, by default, collecting takes a fifth of the start.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        with showing_status():
            app(prog_name="headrace")
    except HeadraceError as error:
        say_error(str(error))
        exit_after_error(_USER_MISTAKE)
