"""Opening text files, however they are compressed and encoded, as a CSV or a JSON Lines source."""

from collections.abc import Mapping, Sequence

import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.io.files import InputFile
from headrace.io.text.csv import CsvSource
from headrace.io.text.json_lines import JsonLinesSource, is_json_lines
from headrace.io.text.options import TextOptions
from headrace.io.text.unpacking import NotUtf8Error, Unpacker
from headrace.runtime.scratch import Scratch
from headrace.runtime.threads import on_all_cores


def open_text(
    files: Sequence[InputFile],
    options: TextOptions,
    dtypes: Mapping[str, pa.DataType],
    scratch: Scratch | None,
) -> CsvSource | JsonLinesSource:
    unpacker = Unpacker(scratch)
    files = on_all_cores(lambda file: unpacker.plain(file, options.encoding), files)
    filled = [file for file in files if file.size]
    are_json = on_all_cores(is_json_lines, filled)
    if any(are_json):
        if not all(are_json):
            json, other = (filled[are_json.index(each)] for each in (True, False))
            raise HeadraceError(f"{json} is JSON Lines but {other} is not. Pick one kind with a glob.")
        options.refuse_for(f"the JSON Lines file {filled[0]}", allowed=["encoding"])
        return JsonLinesSource(files, dtypes)
    try:
        return CsvSource(files, options, dtypes)
    except NotUtf8Error:
        if options.encoding is not None:
            raise
    return CsvSource(on_all_cores(unpacker.from_windows, files), options, dtypes)
