"""`headrace train next-item`."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

from typer import Option

from headrace.cli.options import columns_option
from headrace.cli.train_flags import Count, ExcludeSeen, ItemTableFlags, Users, train_command


class Body(StrEnum):
    """The choices of --model."""

    TRANSFORMER = "transformer"
    GRU = "gru"
    GPT2 = "gpt2"
    BERT = "bert"
    XLNET = "xlnet"


class Objective(StrEnum):
    """The choices of --objective."""

    CAUSAL = "causal"
    MASKED = "masked"
    PERMUTATION = "permutation"
    REPLACED = "replaced"


_HeldOut = Annotated[
    str | None, Option(metavar="DATA", help="Other sessions, whose last item is to be predicted.")
]


@dataclass(kw_only=True)
class NextItemFlags:
    """Train a model of each session's next item, from one event per row."""

    session: Annotated[str, Option(metavar="COL", help="The session or user of each event.")]
    item: Annotated[str, Option(metavar="COL", help="The item of each event.")]
    time: Annotated[
        list[str] | None,
        Option(metavar="COL", help="Orders a session, or several as A,B. By default, file order."),
    ] = None
    exclude_seen: ExcludeSeen = False
    features: Annotated[list[str] | None, columns_option("Other columns that describe each event.")] = None
    context: Annotated[list[str] | None, columns_option("Columns that describe a whole session.")] = None
    users: Users = None
    user: Annotated[str | None, Option(metavar="COL", help="The key of --users. By default --session.")] = (
        None
    )
    valid: _HeldOut = None
    test: _HeldOut = None
    window: Annotated[
        str | None, Option(metavar="LENGTH", help="Such as 1d: train on each window and test on the next.")
    ] = None
    model: Annotated[Body, Option(help="The body. The last three need transformers.")] = Body.TRANSFORMER
    objective: Annotated[Objective | None, Option(help="By default the one that suits --model.")] = None
    width: Count = None
    layers: Count = None
    max_length: Count = None


train_next_item = train_command("train_next_item", NextItemFlags, ItemTableFlags)
