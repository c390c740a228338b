"""The flags that the `train` commands share, and how a command is made of its flags.

A dataclass lists some flags. Each field has the name of the recipe's argument that it sets.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Any

from typer import Context, Option

import headrace
from headrace.cli.options import (
    Data,
    Device,
    LogDir,
    MemoryLimit,
    Out,
    Overwrite,
    Resume,
    Scheduler,
    Seed,
    ShardTables,
    Text,
    TextModel,
    columns_option,
    count_option,
    listed,
)
from headrace.cli.text_flags import TextFlags, with_text_flags
from headrace.recipes.arguments import called_as

ExcludeSeen = Annotated[
    bool,
    Option("--exclude-seen/--include-seen", help="Never recommend an item that the user or session has had."),
]
Users = Annotated[
    str | None,
    Option(metavar="DATA", help="A table with the --user column and a row of features for each user."),
]

# `text` is taken by the options for text files.
_ARGUMENTS = {"free_text": "text"}
# The recipe splits these, since a comma may be part of a target's name.
_UNSPLIT = ("label", "regression")


def _excuse_required_flags(context: Context, file: str | None) -> str | None:
    """The recipe reads the file. Typer need only know which of the required flags it stands in for."""
    if file is not None:
        from headrace.recipes.config import read_config

        given = read_config(file)
        context.default_map = {
            each.name: "" for each in context.command.params if each.required and each.name in given
        }
    return file


@dataclass(kw_only=True)
class TrainFlags:
    """The flags of every `train` command."""

    data: Data
    out: Out
    config: Annotated[
        str | None,
        Option(
            metavar="FILE",
            is_eager=True,
            callback=_excuse_required_flags,
            help="Further flags in TOML, such as an earlier run's run.toml. Those given here win.",
        ),
    ] = None
    split_at: Annotated[
        str | None, Option(metavar="TIME", help="Train on the rows before this --time, and test on the rest.")
    ] = None
    epochs: Annotated[int | None, count_option("The most passes over the training data.")] = None
    batch_size: Annotated[int | None, count_option("The rows, sessions or users in one step.")] = None
    learning_rate: Annotated[
        float | None, Option(metavar="RATE", help="The optimiser's step size. By default the model's own.")
    ] = None
    seed: Seed = 0
    device: Device = None
    memory_limit: MemoryLimit = None
    scheduler: Scheduler = None
    shard_tables: ShardTables = False
    log_dir: LogDir = None
    resume: Resume = False
    overwrite: Overwrite = False


@dataclass(kw_only=True)
class ItemTableFlags:
    """The flags that give a table of items, and say what its columns are."""

    items: Annotated[
        str | None,
        Option(metavar="DATA", help="A table with the --item column and a row of features for each item."),
    ] = None
    multi_valued: Annotated[
        list[str] | None, columns_option("Columns of --items whose text is a list, such as a|b or a,b.")
    ] = None
    free_text: Text = None
    text_model: TextModel = None
    categorical: Annotated[list[str] | None, columns_option("Features to treat as ids.")] = None
    continuous: Annotated[list[str] | None, columns_option("Features to treat as quantities.")] = None
    ignore: Annotated[
        list[str] | None,
        columns_option(
            "Columns of --items or --users that are no features. Filters can still read an item's."
        ),
    ] = None


def train_command(recipe: str, *flags: type) -> Callable[..., None]:
    """The command that calls `hr.<recipe>`, with these flags, TrainFlags and the flags for text files.

    The first of `flags` gives the help its text. Of two flags with one name, the earlier counts.
    """

    def command(call: Context, text: TextFlags, **values: Any) -> None:
        # A flag that was left at its default must not overrule --config.
        typed = {
            _ARGUMENTS.get(name, name): _argument(name, value)
            for name, value in values.items()
            if getattr(call.get_parameter_source(name), "name", None) == "COMMANDLINE"
        }
        typed |= {name: each for name, each in text.items() if each is not None}
        with called_as(call.info_name):
            getattr(headrace, recipe)(**typed)

    parameters = {"call": inspect.Parameter("call", inspect.Parameter.KEYWORD_ONLY, annotation=Context)}
    for group in (*flags, TrainFlags):
        for name, parameter in inspect.signature(group).parameters.items():
            parameters.setdefault(name, parameter)
    vars(command)["__signature__"] = inspect.Signature(list(parameters.values()))
    command.__doc__ = flags[0].__doc__
    return with_text_flags(command)


def _argument(name: str, value: object) -> object:
    if isinstance(value, list) and name not in _UNSPLIT:
        return listed(value)
    return value.value if isinstance(value, Enum) else value
