"""`headrace evaluate`."""

import json
import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from headrace.cli.display import say
from headrace.cli.options import AllowImports, Data, Device, MemoryLimit, PresetOption, columns_option, listed
from headrace.cli.text_flags import TextFlags, with_text_flags
from headrace.distributed.world import is_later_rank
from headrace.errors import HeadraceError, install_hint

_log = logging.getLogger(__name__)


@with_text_flags
def evaluate(
    run: Annotated[str, Argument(metavar="DIR", help="The folder that `headrace train` or `update` wrote.")],
    data: Data,
    text: TextFlags,
    history: Annotated[
        str | None, Option(metavar="PAST", help="Earlier events, from which those of DATA are predicted.")
    ] = None,
    by: Annotated[list[str] | None, columns_option("Also measure each value of these columns apart.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of tables.")] = False,
    report: Annotated[
        str | None, Option(metavar="FILE", help="The HTML report. By default DIR-evaluation.html.")
    ] = None,
    preset: PresetOption = None,
    device: Device = None,
    memory_limit: MemoryLimit = None,
    allow_imports: AllowImports = False,
) -> None:
    """Measure a trained model on later data, beside baselines and slice by slice."""
    from headrace.inference import Recommender
    from headrace.io.remote import as_path
    from headrace.recipes.evaluate.recipe import check_report, evaluation_of, write_report
    from headrace.reporting.report import can_report

    if report is not None:
        check_report(report)
    recommender = Recommender.load(run, device=device, allow_imports=allow_imports, memory_limit=memory_limit)
    found = evaluation_of(
        recommender, data, history=history, by=listed(by), preset=preset, memory_limit=memory_limit, **text
    )
    if as_json:
        for line in json.dumps(found.results, indent=1).splitlines():
            say(line)
    else:
        found.log()
    if not can_report():
        note = f"There is no HTML report. {install_hint('report')}"
    else:
        # The report of a model on a store goes to the working directory.
        folder = place if isinstance(place := as_path(run, None), Path) else Path(place.name)
        file = report or f"{folder if folder.name not in ('', '..') else folder.resolve()}-evaluation.html"
        try:
            write_report(found, file)
            note = f"The report is in {file}."
        except HeadraceError as error:
            if report is not None:
                raise
            note = str(error)  # A model is often kept where nothing may be written.
    if not is_later_rank():
        _log.info(note)
