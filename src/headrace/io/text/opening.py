"""Opening text files, however they are compressed and encoded, as a CSV or a JSON Lines source."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from headrace.distributed.world import current_world
from headrace.errors import HeadraceError
from headrace.io.files import InputFile
from headrace.io.text.csv import CsvSource
from headrace.io.text.json_blocks import is_json
from headrace.io.text.json_lines import JsonLinesSource
from headrace.io.text.options import TextOptions
from headrace.io.text.settings import VERSION_1_SETTINGS, TextSettings
from headrace.io.text.source import TextSource, TextWarning
from headrace.io.text.unpacking import WESTERN, NotUtf8Error, Unpacker
from headrace.runtime.scratch import Scratch
from headrace.runtime.threads import on_all_cores

_JSON_OPTIONS = ("encoding", "decimal", "day_first", "null_words")


def open_text(
    files: Sequence[InputFile],
    options: TextOptions,
    dtypes: Mapping[str, pa.DataType],
    scratch: Scratch | None,
    remembered: Mapping[str, Any] | None = None,
) -> CsvSource | JsonLinesSource:
    """Survey the files. `remembered` is the `settings()` of the source that a model was trained on."""
    settings = TextSettings.from_json(remembered)
    unpacker = Unpacker(scratch, settings.encoding)
    # The ranks on a machine share their copies, so each begins at another file.
    first = len(files) * current_world().local_rank // current_world().local_size % len(files)
    turned = on_all_cores(
        lambda file: unpacker.plain(file, options.encoding), [*files[first:], *files[:first]]
    )
    files = turned[len(files) - first :] + turned[: len(files) - first]
    try:
        source = _surveyed(files, options, dtypes, settings, unpacker)
    except NotUtf8Error:
        # The survey validates UTF-8 as it goes, so only other text pays for detecting its encoding.
        if options.encoding is not None:
            raise
        source = _surveyed(on_all_cores(unpacker.as_utf8, files), options, dtypes, settings, unpacker)
    if recoded := sorted(unpacker.encodings.items()):
        file, source.encoding = min(recoded, key=lambda pair: pair[1] != WESTERN)
        if source.encoding == WESTERN:
            advice = "If that is wrong, give its encoding (--encoding)."
            source.warnings.append(
                TextWarning(None, f"{file} is not UTF-8, and is read as Windows-1252. {advice}")
            )
    return source


def version_1_fingerprint(
    source: TextSource, options: TextOptions, dtypes: Mapping[str, pa.DataType], fingerprint: str
) -> str:
    """A `fingerprint` of rows that come from `source`, as it was in the first release.

    That typed some values otherwise, so this surveys the files again. The rows and their order are the same.
    """
    held = {name: dtype for name, dtype in dtypes.items() if name in source.schema}
    try:
        earlier = open_text(source.files, options, held, None, VERSION_1_SETTINGS)
    except HeadraceError:
        return fingerprint
    return fingerprint.replace(source.fingerprint(), earlier.fingerprint())


def _surveyed(
    files: Sequence[InputFile],
    options: TextOptions,
    dtypes: Mapping[str, pa.DataType],
    remembered: TextSettings,
    unpacker: Unpacker,
) -> CsvSource | JsonLinesSource:
    filled = [file for file in files if file.size]
    are_json = on_all_cores(is_json, filled)
    if not any(are_json):
        return CsvSource(files, options, dtypes, remembered=remembered, unpacker=unpacker)
    if not all(are_json):
        json, other = (filled[are_json.index(each)] for each in (True, False))
        raise HeadraceError(f"{json} is JSON Lines but {other} is not. Pick one kind with a glob.")
    options.refuse_for(f"the JSON file {filled[0]}", allowed=_JSON_OPTIONS)
    return JsonLinesSource(files, options, dtypes, remembered, unpacker)
