"""Writing small text files and reading them back, for the tests of the text readers."""

import re

import pytest

import headrace as hr
from headrace.io.files import InputFile
from headrace.io.source import Span
from headrace.io.text.csv import CsvSource
from headrace.io.text.csv.survey import BLOCK_BYTES
from headrace.io.text.options import TextOptions
from headrace.runtime.threads import ThreadPool


def opened(folder, content, device="cpu", **options):
    """A Dataset over the file `logs`, written from text or bytes."""
    (folder / "logs").write_bytes(content.encode() if isinstance(content, str) else content)
    return hr.Dataset(folder / "logs", device=device, **options)


def refused(message):
    return pytest.raises(hr.HeadraceError, match=re.escape(message))


def source_at(*paths, dtypes=None, block_bytes=BLOCK_BYTES, **options):
    files = [InputFile.at(path) for path in paths]
    return CsvSource(files, TextOptions(**options), dtypes or {}, block_bytes)


def source_of(folder, *contents, **options):
    """A source over the files 0.csv, 1.csv and so on, written from text or bytes."""
    paths = [folder / f"{index}.csv" for index in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return source_at(*paths, **options)


def whole_spans(source):
    return [Span(segment, 0, rows) for segment, rows in enumerate(source.segment_rows)]


def read(source, device, spans=None, names=None):
    """Read in a thread pool, as a Dataset does, and return an Arrow table."""
    names = source.schema.names if names is None else names
    spans = whole_spans(source) if spans is None else spans
    with ThreadPool(device) as pool:
        [table] = pool.map(lambda spans: source.read(spans, names, device), [spans], ahead=1)
    assert all(len(column) == table.num_rows for column in table.columns.values())
    arrow = table.to_arrow(source.schema.select(names))
    arrow.validate(full=True)
    return arrow


def kernel_decoder(device):
    return "gpu" if device.type == "cuda" else "cpu"
