"""`headrace predict`."""

from typing import Annotated, Any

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
    ShardTables,
    columns_option,
    listed,
)
from headrace.cli.text_flags import TextFlags, with_text_flags

_FILE_HELP = "Items for {}: a table with the item column, or a .txt file with one on each line."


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
        Option(
            "--exclude-seen/--include-seen",
            help="A session's or user's own items. By default as in training.",
        ),
    ] = None,
    allow: Annotated[list[str] | None, Option(metavar="A,B", help="Recommend only these items.")] = None,
    allow_file: Annotated[str | None, Option(metavar="FILE", help=_FILE_HELP.format("--allow"))] = None,
    block: Annotated[list[str] | None, Option(metavar="A,B", help="Never recommend these items.")] = None,
    block_file: Annotated[str | None, Option(metavar="FILE", help=_FILE_HELP.format("--block"))] = None,
    where: Annotated[
        list[str] | None,
        Option(
            metavar="TEST", help='Only items whose row of --items passes, as in "price < 20 and stock > 0".'
        ),
    ] = None,
    preset: PresetOption = None,
    device: Device = None,
    memory_limit: MemoryLimit = None,
    scheduler: Scheduler = None,
    shard_tables: ShardTables = False,
    resume: Annotated[bool, Option("--resume", help="Go on with the unfinished job in --out.")] = False,
    overwrite: Overwrite = False,
    allow_imports: AllowImports = False,
) -> None:
    """Score raw rows, or recommend items to each session or user, and write Parquet."""
    from headrace.cli.filter_flags import listed_items, parse_where
    from headrace.dataset import lazy_table_of
    from headrace.distributed.ranks import on_every_rank
    from headrace.distributed.world import current_world
    from headrace.execution.dask.cluster import connected
    from headrace.inference import Recommender
    from headrace.inference.recommender import FILTERING, items_of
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
        raw = reader.open_for(recommender.workflow, data, recommender.provenance)
        filters: dict[str, Any] = {}
        if any(each is not None for each in (allow, allow_file, block, block_file, where)):
            items = items_of(recommender, FILTERING)
            filters = {
                "allow": listed_items("--allow", allow, allow_file, items.ids, reader),
                "block": listed_items("--block", block, block_file, items.ids, reader),
                "where": parse_where(where, items.filter.schema.excluding_by_name(items.ids.name))
                if where
                else None,
            }
        written = recommender.predict_to_parquet(
            raw,
            out,
            keep=as_spelled(listed(keep), [*raw.schema.names, *recommender.workflow.output_schema.names]),
            top_k=top_k,
            exclude_seen=exclude_seen,
            resume=resume,
            overwrite=overwrite,
            **filters,
        )
    if current_world().rank == 0:
        what = family_of(recommender.model).output_name
        place = lazy_table_of(raw).executor.description
        say(f"Wrote {written.num_rows:,} {what} to {redacted(out)}, working on {place}.")
