"""`headrace train next-item`."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any

from typer import Option

from headrace.cli.options import columns_option, count_option
from headrace.cli.train_flags import ExcludeSeen, ItemTableFlags, Users, train_command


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


def _held_out(use: str) -> Any:
    return Option(metavar="DATA", help=f"Other sessions to {use} on, by predicting the last item of each.")


@dataclass(kw_only=True)
class NextItemFlags:
    """Train a model of each session's next item, from one event per row."""

    session: Annotated[str, Option(metavar="COL", help="The column with the session or user of each event.")]
    item: Annotated[str, Option(metavar="COL", help="The column with the item of each event.")]
    time: Annotated[
        list[str] | None,
        Option(
            metavar="COL", help="The column that orders a session, or several as A,B. By default file order."
        ),
    ] = None
    exclude_seen: ExcludeSeen = False
    features: Annotated[list[str] | None, columns_option("Other columns that describe each event.")] = None
    context: Annotated[list[str] | None, columns_option("Columns that describe a whole session.")] = None
    users: Users = None
    user: Annotated[str | None, Option(metavar="COL", help="The key of --users. By default --session.")] = (
        None
    )
    valid: Annotated[str | None, _held_out("validate")] = None
    test: Annotated[str | None, _held_out("test")] = None
    window: Annotated[
        str | None,
        Option(metavar="LENGTH", help="Train on each window of time, such as 1d, and test on the next."),
    ] = None
    model: Annotated[Body, Option(help="The body. The last three need the extra transformers.")] = (
        Body.TRANSFORMER
    )
    objective: Annotated[
        Objective | None,
        Option(
            help="The training objective. By default masked for bert, permutation for xlnet, else causal."
        ),
    ] = None
    width: Annotated[int | None, count_option("The embedding dimension.")] = None
    layers: Annotated[int | None, count_option("The layers of the body.")] = None
    max_length: Annotated[int | None, count_option("The most events that a prediction reads.")] = None


train_next_item = train_command("train_next_item", NextItemFlags, ItemTableFlags)
