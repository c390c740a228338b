"""`headrace train ranking`, which is also called `headrace train ctr`."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any

from typer import Option

from headrace.cli.options import PresetOption, columns_option
from headrace.cli.train_flags import ItemTableFlags, Users, train_command


class Model(StrEnum):
    """The choices of --model."""

    DLRM = "dlrm"
    DCN = "dcn"


class PoolingOfHistory(StrEnum):
    """The choices of --history-pooling."""

    ATTENTION = "attention"
    MEAN = "mean"


def _held_out(use: str) -> Any:
    return Option(metavar="DATA", help=f"Rows to {use} on. By default a tenth of DATA, from its end.")


@dataclass(kw_only=True)
class RankingFlags:
    """Train a ranking model, as for clicks. The roles of the columns that you do not name are inferred."""

    label: Annotated[list[str] | None, columns_option("Columns of 0 and 1 to predict.")] = None
    regression: Annotated[list[str] | None, columns_option("Columns of numbers to predict.")] = None
    weight: Annotated[
        str | None,
        Option(metavar="COL", help="The column that says how much each row counts, in the metrics too."),
    ] = None
    group: Annotated[
        str | None,
        Option(
            metavar="COL", help="Also measure the order within each value of this column, such as a request."
        ),
    ] = None
    user: Annotated[str | None, Option(metavar="COL", help="The column with the user of each row.")] = None
    item: Annotated[str | None, Option(metavar="COL", help="The column with the item of each row.")] = None
    time: Annotated[
        str | None, Option(metavar="COL", help="The column of times. The latest rows are held out.")
    ] = None
    time_features: Annotated[
        bool, Option(help="With --time, add counts, recency and history of the user and the item.")
    ] = True
    negatives: Annotated[
        int | None,
        Option(
            min=1, metavar="N", help="For a log of positives only: how many other items to draw for each row."
        ),
    ] = None
    users: Users = None
    ignore: Annotated[list[str] | None, columns_option("Columns to leave out.")] = None
    valid: Annotated[str | None, _held_out("validate")] = None
    test: Annotated[str | None, _held_out("test")] = None
    preset: PresetOption = None
    model: Annotated[Model, Option(help="DLRM, or DCN-v2.")] = Model.DLRM
    history_pooling: Annotated[PoolingOfHistory, Option(help="How a user's earlier items are pooled.")] = (
        PoolingOfHistory.ATTENTION
    )
    search: Annotated[
        bool, Option(help="On small data, try a few settings and keep the best on the validation rows.")
    ] = True


train_ranking = train_command("train_ranking", RankingFlags, ItemTableFlags)
