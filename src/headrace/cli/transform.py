"""`headrace transform`."""

from typing import Annotated

from typer import Argument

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
)
from headrace.cli.text_flags import TextFlags, with_text_flags


@with_text_flags
def transform(
    workflow: Annotated[
        str, Argument(metavar="WORKFLOW", help="A saved workflow, or the folder that `headrace train` wrote.")
    ],
    data: Data,
    out: Out,
    text: TextFlags,
    preset: PresetOption = None,
    device: Device = None,
    memory_limit: MemoryLimit = None,
    scheduler: Scheduler = None,
    overwrite: Overwrite = False,
    allow_imports: AllowImports = False,
) -> None:
    """Apply a fitted workflow to raw rows, and write the features as Parquet in the same order."""
    from headrace.dataset import lazy_table_of
    from headrace.execution.dask.cluster import connected
    from headrace.inference.storage import workflow_folder
    from headrace.io.commit.destination import Destination
    from headrace.io.remote import as_path, redacted
    from headrace.recipes.reading import Reader
    from headrace.workflow import Workflow

    Destination(as_path(out, None), overwrite).check()
    fitted = Workflow.load(workflow_folder(workflow), allow_imports=allow_imports, memory_limit=memory_limit)
    with connected(scheduler) as client:
        raw = Reader(text, preset, device, memory_limit, client).open_for(fitted, data)
        features = fitted.transform(raw).to_parquet(out, overwrite=overwrite)
    where = lazy_table_of(raw).executor.description
    say(f"Wrote {features.num_rows:,} rows of features to {redacted(out)}, working on {where}.")
