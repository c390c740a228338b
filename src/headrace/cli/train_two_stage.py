"""`headrace train two-stage`."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

from typer import Option

from headrace.cli.options import columns_option
from headrace.cli.train_flags import ExcludeSeen, ItemTableFlags, Users, train_command


class FirstStage(StrEnum):
    """The choices of --retrieval."""

    EASE = "ease"
    ITEM_KNN = "item-knn"


_HeldOut = Annotated[
    str | None, Option(metavar="DATA", help="Later events of the same users, to measure on.")
]


@dataclass(kw_only=True)
class TwoStageFlags:
    """Train a ranker over candidates from several sources, from one timed event per row."""

    user: Annotated[str, Option(metavar="COL", help="The column with the user of each event.")]
    item: Annotated[str, Option(metavar="COL", help="The column with the item of each event.")]
    time: Annotated[str, Option(metavar="COL", help="The column with the time of each event.")]
    label: Annotated[
        list[str] | None, columns_option("Outcomes of 0 or 1. Items are ranked for the first.")
    ] = None
    exclude_seen: ExcludeSeen = False
    users: Users = None
    valid: _HeldOut = None
    test: _HeldOut = None
    retrieval: Annotated[
        FirstStage | None,
        Option(help="The model that proposes candidates. By default EASE, if the catalogue is small."),
    ] = None
    horizon: Annotated[
        str | None,
        Option(
            metavar="SPAN", help="How far ahead to predict, such as 14d. By default it follows from the data."
        ),
    ] = None


train_two_stage = train_command("train_two_stage", TwoStageFlags, ItemTableFlags)
