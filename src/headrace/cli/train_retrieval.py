"""`headrace train retrieval`."""

from enum import StrEnum
from typing import Annotated

from typer import Option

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
    Text,
    TextModel,
    columns_option,
    listed,
)
from headrace.cli.text_flags import TextFlags, with_text_flags


class RetrievalModel(StrEnum):
    """The choices of --model."""

    TWO_TOWER = "two-tower"
    POPULARITY = "popularity"
    ITEM_KNN = "item-knn"
    EASE = "ease"


_Count = Annotated[int | None, Option(min=1, metavar="N", help="By default it follows from the data.")]
_HeldOut = Annotated[str | None, Option(metavar="DATA", help="Further events of the same users.")]


@with_text_flags
def train_retrieval(
    data: Data,
    out: Out,
    text: TextFlags,
    user: Annotated[str, Option(metavar="COL", help="The user of each event.")],
    item: Annotated[str, Option(metavar="COL", help="The item of each event.")],
    time: Annotated[str | None, Option(metavar="COL", help="With it, recent events count for more.")] = None,
    weight: Annotated[str | None, Option(metavar="COL", help="How much each event counts, from 0.")] = None,
    exclude_seen: Annotated[
        bool, Option("--exclude-seen", help="Never recommend an item that the user already has.")
    ] = False,
    items: Annotated[
        str | None, Option(metavar="DATA", help="A row of features for each item, with the --item column.")
    ] = None,
    multi_valued: Annotated[
        list[str] | None, columns_option("Columns of --items that hold text such as a|b.")
    ] = None,
    free_text: Text = None,
    text_model: TextModel = None,
    categorical: Annotated[list[str] | None, columns_option("Columns of --items to treat as ids.")] = None,
    continuous: Annotated[list[str] | None, columns_option("Columns of --items that are quantities.")] = None,
    ignore: Annotated[list[str] | None, columns_option("Columns of --items to leave out.")] = None,
    valid: _HeldOut = None,
    test: _HeldOut = None,
    model: Annotated[RetrievalModel, Option(help="The others are baselines.")] = RetrievalModel.TWO_TOWER,
    width: _Count = None,
    temperature: Annotated[
        float | None, Option(metavar="T", help="Of the softmax. By default it follows from the data.")
    ] = None,
    epochs: _Count = None,
    batch_size: _Count = None,
    learning_rate: Annotated[float | None, Option(metavar="RATE", help="By default 0.01.")] = None,
    seed: Seed = 0,
    device: Device = None,
    memory_limit: MemoryLimit = None,
    scheduler: Scheduler = None,
    log_dir: LogDir = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Train a model of the best items for each user, from one event per row."""
    from headrace import train_retrieval as train

    train(
        data,
        out=out,
        user=user,
        item=item,
        time=time,
        weight=weight,
        exclude_seen=exclude_seen,
        items=items,
        multi_valued=listed(multi_valued),
        text=listed(free_text),
        text_model=text_model,
        categorical=listed(categorical),
        continuous=listed(continuous),
        ignore=listed(ignore),
        valid=valid,
        test=test,
        model=model.value,
        width=width,
        temperature=temperature,
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=learning_rate,
        seed=seed,
        device=device,
        memory_limit=memory_limit,
        scheduler=scheduler,
        log_dir=log_dir,
        resume=resume,
        overwrite=overwrite,
        **text,
    )
