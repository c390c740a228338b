"""`headrace predict`."""

from typing import Annotated

from typer import Argument, Option

from headrace.cli.display import say
from headrace.cli.options import (
    AllowImports,
    Data,
    Device,
    MemoryLimit,
    Out,
    Overwrite,
    PresetOption,
    Scheduler,
    columns_option,
    listed,
)
from headrace.cli.text_flags import TextFlags, with_text_flags


@with_text_flags
def predict(
    run: Annotated[str, Argument(metavar="DIR", help="The folder that `headrace train` wrote.")],
    data: Data,
    out: Out,
    text: TextFlags,
    keep: Annotated[list[str] | None, columns_option("Columns to copy beside the predictions.")] = None,
    top_k: Annotated[
        int | None, Option(min=1, metavar="K", help="How many items to recommend. By default 10.")
    ] = None,
    exclude_seen: Annotated[
        bool | None,
        Option("--exclude-seen/--include-seen", help="A session's own items. By default as in training."),
    ] = None,
    preset: PresetOption = None,
    device: Device = None,
    memory_limit: MemoryLimit = None,
    scheduler: Scheduler = None,
    shard_tables: Annotated[
        bool, Option("--shard-tables", help="Divide a ranking model's tables among the ranks.")
    ] = False,
    resume: Annotated[bool, Option("--resume", help="Go on with the unfinished job in --out.")] = False,
    overwrite: Overwrite = False,
    allow_imports: AllowImports = False,
) -> None:
    """Score raw rows, or recommend each session's next items, and write Parquet."""
    from headrace.dataset import lazy_table_of
    from headrace.distributed.ranks import on_every_rank
    from headrace.distributed.world import current_world
    from headrace.execution.dask.cluster import connected
    from headrace.inference import Recommender
    from headrace.io.commit.destination import Destination
    from headrace.io.remote import as_path, redacted
    from headrace.recipes.arguments import as_spelled
    from headrace.recipes.reading import Reader
    from headrace.tasks.registry import family_of

    # No rank may begin to write before the others have looked.
    on_every_rank(Destination(as_path(out, None), overwrite, resume=resume).check)
    recommender = Recommender.load(
        run,
        device="cpu" if scheduler else device,
        allow_imports=allow_imports,
        shard_tables=shard_tables,
        memory_limit=memory_limit,
    )
    with connected(scheduler) as client:
        named = [*listed(keep), *recommender.workflow.input_schema.names]
        reader = Reader(text, preset, device, memory_limit, client, named)
        raw = reader.open_for(recommender.workflow, data)
        written = recommender.predict_to_parquet(
            raw,
            out,
            keep=as_spelled(listed(keep), [*raw.schema.names, *recommender.workflow.output_schema.names]),
            top_k=top_k,
            exclude_seen=exclude_seen,
            resume=resume,
            overwrite=overwrite,
        )
    if current_world().rank == 0:
        what = family_of(recommender.model).output_name
        where = lazy_table_of(raw).executor.description
        say(f"Wrote {written.num_rows:,} {what} to {redacted(out)}, working on {where}.")
