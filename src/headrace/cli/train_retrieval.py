"""`headrace train retrieval`."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any

from typer import Option

from headrace.cli.options import count_option
from headrace.cli.train_flags import ExcludeSeen, ItemTableFlags, Users, train_command


class RetrievalModel(StrEnum):
    """The choices of --model."""

    TWO_TOWER = "two-tower"
    POPULARITY = "popularity"
    ITEM_KNN = "item-knn"
    EASE = "ease"


def _held_out(use: str) -> Any:
    return Option(
        metavar="DATA", help=f"Further events of the same users, to {use} on. By default some of DATA."
    )


@dataclass(kw_only=True)
class RetrievalFlags:
    """Train a model of the best items for each user, from one event per row."""

    user: Annotated[str, Option(metavar="COL", help="The column with the user of each event.")]
    item: Annotated[str, Option(metavar="COL", help="The column with the item of each event.")]
    time: Annotated[
        str | None, Option(metavar="COL", help="The column of times. Recent events then count for more.")
    ] = None
    weight: Annotated[
        str | None, Option(metavar="COL", help="The column that says how much each event counts, from 0.")
    ] = None
    exclude_seen: ExcludeSeen = False
    users: Users = None
    valid: Annotated[str | None, _held_out("validate")] = None
    test: Annotated[str | None, _held_out("test")] = None
    model: Annotated[RetrievalModel, Option(help="The two-tower model, or one of three baselines.")] = (
        RetrievalModel.TWO_TOWER
    )
    width: Annotated[int | None, count_option("The embedding dimension.")] = None
    temperature: Annotated[
        float | None,
        Option(metavar="T", help="The softmax's temperature. By default it follows from the data."),
    ] = None


train_retrieval = train_command("train_retrieval", RetrievalFlags, ItemTableFlags)
