"""`headrace train retrieval`."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

from typer import Option

from headrace.cli.train_flags import Count, ExcludeSeen, ItemTableFlags, Users, train_command


class RetrievalModel(StrEnum):
    """The choices of --model."""

    TWO_TOWER = "two-tower"
    POPULARITY = "popularity"
    ITEM_KNN = "item-knn"
    EASE = "ease"


_HeldOut = Annotated[str | None, Option(metavar="DATA", help="Further events of the same users.")]


@dataclass(kw_only=True)
class RetrievalFlags:
    """Train a model of the best items for each user, from one event per row."""

    user: Annotated[str, Option(metavar="COL", help="The user of each event.")]
    item: Annotated[str, Option(metavar="COL", help="The item of each event.")]
    time: Annotated[str | None, Option(metavar="COL", help="With it, recent events count for more.")] = None
    weight: Annotated[str | None, Option(metavar="COL", help="How much each event counts, from 0.")] = None
    exclude_seen: ExcludeSeen = False
    users: Users = None
    valid: _HeldOut = None
    test: _HeldOut = None
    model: Annotated[RetrievalModel, Option(help="The others are baselines.")] = RetrievalModel.TWO_TOWER
    width: Count = None
    temperature: Annotated[
        float | None, Option(metavar="T", help="Of the softmax. By default it follows from the data.")
    ] = None


train_retrieval = train_command("train_retrieval", RetrievalFlags, ItemTableFlags)
