"""`headrace update`."""

from typing import Annotated

from typer import Argument, Option

from headrace.cli.options import AllowImports, Device, MemoryLimit, Overwrite, PresetOption, ShardTables
from headrace.cli.text_flags import TextFlags, with_text_flags


@with_text_flags
def update(
    run: Annotated[str, Argument(metavar="DIR", help="The folder that `headrace train` or `update` wrote.")],
    data: Annotated[str, Argument(metavar="DATA", help="The new rows only: a file, a folder or a glob.")],
    out: Annotated[str, Option(metavar="DIR", help="The folder to write. It may be the model's own.")],
    text: TextFlags,
    items: Annotated[
        str | None, Option(metavar="DATA", help="Rows to add to the table of items, or to replace there.")
    ] = None,
    epochs: Annotated[
        int | None, Option(min=1, metavar="N", help="By default from 1 to 3, by the kind of model.")
    ] = None,
    skip_old: Annotated[
        bool,
        Option("--skip-old", help="Leave out rows that are older than the model's, and not refuse them."),
    ] = False,
    force: Annotated[
        bool, Option("--force", help="Learn from the rows even if they look old, or like ones given before.")
    ] = False,
    preset: PresetOption = None,
    device: Device = None,
    memory_limit: MemoryLimit = None,
    shard_tables: ShardTables = False,
    overwrite: Overwrite = False,
    allow_imports: AllowImports = False,
) -> None:
    """Let a trained model learn from new rows, without training it again."""
    from headrace.recipes.update.recipe import update_folder

    update_folder(
        run,
        data,
        out=out,
        items=items,
        epochs=epochs,
        skip_old=skip_old,
        force=force,
        preset=preset,
        device=device,
        memory_limit=memory_limit,
        shard_tables=shard_tables,
        overwrite=overwrite,
        allow_imports=allow_imports,
        **text,
    )
