"""`headrace train ranking`, which is also called `headrace train ctr`."""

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
    PresetOption,
    Resume,
    Scheduler,
    Seed,
    columns_option,
    listed,
)
from headrace.cli.text_flags import TextFlags, with_text_flags


class Model(StrEnum):
    """The choices of --model."""

    DLRM = "dlrm"
    DCN = "dcn"


_Count = Annotated[
    int | None, Option(min=1, metavar="N", help="By default it follows from the number of rows.")
]
_HeldOut = Annotated[str | None, Option(metavar="DATA", help="By default a tenth of DATA, from its end.")]


@with_text_flags
def train_ranking(
    data: Data,
    out: Out,
    text: TextFlags,
    label: Annotated[list[str] | None, columns_option("Columns of 0 and 1 to predict.")] = None,
    regression: Annotated[list[str] | None, columns_option("Columns of numbers to predict.")] = None,
    weight: Annotated[str | None, Option(metavar="COL", help="How much each row counts.")] = None,
    group: Annotated[
        str | None, Option(metavar="COL", help="Also measure the order within each of its values.")
    ] = None,
    categorical: Annotated[list[str] | None, columns_option("Columns to treat as ids.")] = None,
    continuous: Annotated[list[str] | None, columns_option("Columns to treat as quantities.")] = None,
    ignore: Annotated[list[str] | None, columns_option("Columns to leave out.")] = None,
    valid: _HeldOut = None,
    test: _HeldOut = None,
    preset: PresetOption = None,
    model: Annotated[Model, Option(help="DLRM, or DCN-v2.")] = Model.DLRM,
    epochs: _Count = None,
    batch_size: _Count = None,
    learning_rate: Annotated[float | None, Option(metavar="RATE", help="For all but the tables.")] = None,
    seed: Seed = 0,
    device: Device = None,
    memory_limit: MemoryLimit = None,
    scheduler: Scheduler = None,
    shard_tables: Annotated[
        bool,
        Option("--shard-tables", help="Divide the tables among torchrun's ranks, with TorchRec."),
    ] = False,
    log_dir: LogDir = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Train a ranking model, as for clicks. The roles of the columns that you do not name are inferred."""
    from headrace import train_ranking as train

    train(
        data,
        out=out,
        label=label,
        regression=regression,
        weight=weight,
        group=group,
        shard_tables=shard_tables,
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
        categorical=listed(categorical),
        continuous=listed(continuous),
        ignore=listed(ignore),
        model=model.value,
        preset=preset and preset.value,
        **text,
    )
