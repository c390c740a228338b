"""The arguments that several commands share."""

from enum import StrEnum
from typing import Annotated, Any

from typer import Argument, Option


class Preset(StrEnum):
    """The layouts of files that --preset knows."""

    CRITEO = "criteo"


Data = Annotated[
    str,
    Argument(
        metavar="DATA",
        help="A Parquet, CSV, TSV or JSON Lines file, a folder of them, a quoted glob, or a Delta or Iceberg "
        "table, which may end in a version: events@v3 or events@2024-05-01.",
    ),
]
Out = Annotated[str, Option(metavar="DIR", help="A new or empty folder. It appears only once it is whole.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier output of this kind in --out.")]
Resume = Annotated[bool, Option("--resume", help="Go on from where an unfinished run into --out stopped.")]
AllowImports = Annotated[
    bool,
    Option("--allow-imports", help="Run the Python code that the workflow holds or names, if you trust it."),
]
Device = Annotated[
    str | None,
    Option("--device", metavar="cpu|cuda|cuda:N", help="Where to work. By default a GPU if there is one."),
]
MemoryLimit = Annotated[
    str | None,
    Option(metavar="SIZE", help="The memory budget, such as 2GB. By default a share of the free memory."),
]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="A Dask scheduler, whose workers then make the features.")
]
LogDir = Annotated[str | None, Option(metavar="DIR", help="Where to write logs for TensorBoard.")]
Text = Annotated[
    list[str] | None,
    Option("--text", metavar="COL", help="A column of free text in --items, to encode as vectors."),
]
TextModel = Annotated[
    str | None,
    Option(metavar="NAME|DIR", help="The Hugging Face encoder of --text. By default all-MiniLM-L6-v2."),
]
PresetOption = Annotated[
    Preset | None, Option("--preset", help="A known layout. criteo: label, I1..I13 and C1..C26.")
]
ShardTables = Annotated[
    bool, Option("--shard-tables", help="Divide the rows of the embedding tables among torchrun's ranks.")
]
Seed = Annotated[
    int,
    Option(min=0, max=2**63 - 1, metavar="N", help="The seed of the first weights and of the order of rows."),
]


def count_option(meaning: str) -> Any:
    """A flag for a size that the recipe otherwise chooses."""
    return Option(min=1, metavar="N", help=f"{meaning} By default it follows from the data.")


def columns_option(meaning: str) -> Any:
    """A flag for a list of columns. It may be repeated."""
    return Option(metavar="A,B", help=meaning)


def listed(names: str | list[str] | None) -> list[str]:
    """The names in a comma-separated flag, or in all its repeats."""
    joined = ",".join(names) if isinstance(names, list) else names or ""
    return [name.strip() for name in joined.split(",") if name.strip()]
