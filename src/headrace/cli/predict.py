"""`headrace predict`."""

from typing import Annotated

from typer import Argument, Option

from headrace.cli.display import say
from headrace.cli.options import (
    AllowImports,
    Data,
    Device,
    MemoryLimit,
    Names,
    Out,
    Overwrite,
    PresetOption,
    listed,
)


def predict(
    run: Annotated[str, Argument(metavar="DIR", help="The folder that `headrace train` wrote.")],
    data: Data,
    out: Out,
    keep: Annotated[str | None, Option(metavar="A,B", help="Raw columns to copy beside the score.")] = None,
    preset: PresetOption = None,
    names: Names = None,
    device: Device = None,
    memory_limit: MemoryLimit = None,
    overwrite: Overwrite = False,
    allow_imports: AllowImports = False,
) -> None:
    """Score raw rows, and write the probabilities as Parquet in the same order."""
    from headrace.cli.inputs import Reading
    from headrace.dataset.destination import Destination
    from headrace.formats.remote import as_path
    from headrace.inference import Recommender

    Destination(as_path(out, None), overwrite).check()
    recommender = Recommender.load(run, device=device, allow_imports=allow_imports)
    raw = Reading(names, preset, device, memory_limit).open(data, like=recommender.workflow.input_schema)
    scores = recommender.predict_to_parquet(raw, out, keep=listed(keep), overwrite=overwrite)
    say(f"Wrote {scores.num_rows:,} scores to {out}, working on {raw.device}.")
