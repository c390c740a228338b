"""`headrace inspect`."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

from typer import Option

from headrace.cli.display import say, say_table
from headrace.cli.options import Data, Device, MemoryLimit, PresetOption, Scheduler
from headrace.cli.text_flags import TextFlags, with_text_flags


@with_text_flags
def inspect(
    data: Data,
    text: TextFlags,
    as_json: Annotated[bool, Option("--json", help="Print JSON, for scripts.")] = False,
    preset: PresetOption = None,
    device: Device = None,
    memory_limit: MemoryLimit = None,
    scheduler: Scheduler = None,
) -> None:
    """Show what the files hold, and how they would be read. It reads every row."""
    from headrace.execution.dask.cluster import connected
    from headrace.recipes.reading import Reader
    from headrace.reporting.inspection import inspected
    from headrace.runtime.memory import format_size

    with connected(scheduler) as client:
        found = inspected(Reader(text, preset, device, memory_limit, client).open(data))
    if as_json:
        for line in json.dumps(found, indent=1).split("\n"):
            say(line)
        return
    if "version" in found:
        say(f"{found['version']}.")
    say(f"{found['rows']:,} rows and {len(found['columns']):,} columns, in {format_size(found['bytes'])}.")
    headings = ["column", "type", "decoded by", "nulls", "distinct", "list lengths"]
    say_table(headings, [_row_of(column, found["rows"]) for column in found["columns"]], numbers_from=3)
    for column in found["columns"]:
        if column["decoder_reason"]:
            say(f"{column['name']}: {column['decoder_reason']}.")
    if any(column["decoder"] == "cpu" for column in found["columns"]):
        say("A GPU would decode the columns marked cpu.")
    parts = [
        [
            name,
            *(f"{own[key]:,}" for key in ("count", "min_rows", "median_rows", "max_rows")),
            f"{own['skew']:.1f}",
        ]
        for name, own in {"files": found["files"], "row groups or blocks": found["row_groups"]}.items()
    ]
    say_table(["", "count", "fewest rows", "median", "most", "most / mean"], parts, numbers_from=1)
    for each in found["devices"]:
        on_device, on_host = format_size(each["budget_bytes"]), format_size(each["host_budget_bytes"])
        budget = on_device if each["device"] == "cpu" else f"{on_device}, and {on_host} on its host"
        say(f"It would use {each['device']} ({each['name']}), with a budget of {budget}.")


def _row_of(column: Mapping[str, Any], rows: int) -> list[str]:
    count, lengths = column["cardinality"], column["list_lengths"]
    return [
        column["name"],
        column["type"],
        column["decoder"],
        f"{column['nulls']:,} ({column['nulls'] / rows:.1%})" if column["nulls"] else "0",
        "" if count is None else f"{'' if column['cardinality_is_exact'] else '~'}{count:,}",
        "{min:,} to {max:,}, mean {mean:,.1f}".format_map(lengths) if lengths else "",
    ]
