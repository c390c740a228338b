"""`headrace train next-item`."""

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


_Count = Annotated[int | None, Option(min=1, metavar="N", help="By default it follows from the data.")]
_HeldOut = Annotated[
    str | None, Option(metavar="DATA", help="Other sessions, whose last item is to be predicted.")
]


@with_text_flags
def train_next_item(
    data: Data,
    out: Out,
    text: TextFlags,
    session: Annotated[str, Option(metavar="COL", help="The session or user of each event.")],
    item: Annotated[str, Option(metavar="COL", help="The item of each event.")],
    time: Annotated[
        list[str] | None,
        Option(metavar="COL", help="Orders a session, or several as A,B. By default, file order."),
    ] = None,
    exclude_seen: Annotated[
        bool, Option("--exclude-seen", help="Never recommend an item that the session already has.")
    ] = False,
    features: Annotated[list[str] | None, columns_option("Other columns that describe each event.")] = None,
    context: Annotated[list[str] | None, columns_option("Columns that describe a whole session.")] = None,
    items: Annotated[
        str | None, Option(metavar="DATA", help="A row of features for each item, with the --item column.")
    ] = None,
    multi_valued: Annotated[
        list[str] | None, columns_option("Columns of --items that hold text such as a|b.")
    ] = None,
    free_text: Text = None,
    text_model: TextModel = None,
    categorical: Annotated[list[str] | None, columns_option("Features to treat as ids.")] = None,
    continuous: Annotated[list[str] | None, columns_option("Features to treat as quantities.")] = None,
    ignore: Annotated[list[str] | None, columns_option("Columns of --items to leave out.")] = None,
    valid: _HeldOut = None,
    test: _HeldOut = None,
    window: Annotated[
        str | None, Option(metavar="LENGTH", help="Such as 1d: train on each window and test on the next.")
    ] = None,
    model: Annotated[Body, Option(help="The body. The last three need transformers.")] = Body.TRANSFORMER,
    objective: Annotated[Objective | None, Option(help="By default the one that suits --model.")] = None,
    width: _Count = None,
    layers: _Count = None,
    max_length: _Count = None,
    epochs: _Count = None,
    batch_size: _Count = None,
    learning_rate: Annotated[float | None, Option(metavar="RATE", help="By default 0.002.")] = None,
    seed: Seed = 0,
    device: Device = None,
    memory_limit: MemoryLimit = None,
    scheduler: Scheduler = None,
    log_dir: LogDir = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Train a model of each session's next item, from one event per row."""
    from headrace import train_next_item as train

    train(
        data,
        out=out,
        session=session,
        item=item,
        exclude_seen=exclude_seen,
        items=items,
        window=window,
        width=width,
        layers=layers,
        max_length=max_length,
        valid=valid,
        test=test,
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
        time=listed(time),
        features=listed(features),
        context=listed(context),
        multi_valued=listed(multi_valued),
        text=listed(free_text),
        text_model=text_model,
        categorical=listed(categorical),
        continuous=listed(continuous),
        ignore=listed(ignore),
        model=model.value,
        objective=objective and objective.value,
        **text,
    )
