"""What the CSV and JSON Lines sources share: typing their columns, and reporting how they were read."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.distributed.work_queue import map_between_ranks
from headrace.io.files import InputFile
from headrace.io.remote import unredacted
from headrace.io.source import Source, SourceView
from headrace.io.text import value_kinds as kind
from headrace.io.text.column_types import NULLS, TextColumn, declared_type, text_columns
from headrace.io.text.odd_values import BlockText, may_be_serial_dates, odd_value_warning, serial_date_warning
from headrace.io.text.options import TextOptions
from headrace.io.text.settings import ColumnSettings, TextSettings
from headrace.kernels.cpu.primitives import Array
from headrace.runtime.threads import on_all_cores
from headrace.table.dtypes import is_bytes

Item = TypeVar("Item")
Result = TypeVar("Result")

_log = logging.getLogger(__name__)
_logged: ContextVar[set[str]] = ContextVar("logged text warnings")

_SAMPLE_VALUES, _MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS = 5000, 10, 500


class TextWarning(NamedTuple):
    """Something that may have been misread. It matters only if `column`, where it has one, is used."""

    column: str | None
    message: str


class TextSource(Source):
    """Rows of text files, whose segments are blocks of whole lines."""

    files: Sequence[InputFile]
    segment_files: Sequence[InputFile]

    def __init__(self, options: TextOptions, remembered: TextSettings) -> None:
        null_words = remembered.null_words if options.null_words is None else options.null_words
        self._options, self._remembered = replace(options, null_words=null_words), remembered
        self._settled = TextSettings(remembered.version, null_words=null_words)
        self._columns: dict[str, TextColumn] = {}
        self.encoding = options.encoding or "utf-8"
        self.warnings: list[TextWarning] = []
        """For the Dataset to log: a source may be made on a worker, and more than once."""

    def settings(self) -> dict[str, Any]:
        """How every ambiguity was settled, as JSON that `open_text` takes as `remembered`."""
        columns = {}
        for each in self.schema:
            own = self._columns[each.name].settings if each.name in self._columns else ColumnSettings()
            columns[each.name] = ColumnSettings(str(each.dtype), own.decimal, own.day_first)
        return replace(self._settled, encoding=self.encoding, columns=columns).to_json()

    @abstractmethod
    def _text(self, segment: int, names: Sequence[str], rows: int | None = None) -> pa.Table:
        """The characters of some columns, in a segment or in at least its first `rows`."""

    @abstractmethod
    def _place(self, segment: int, row: int) -> str:
        """The file and line of a row."""

    def _type_columns(self, kinds: Mapping[str, Array], dtypes: Mapping[str, pa.DataType]) -> None:
        """Make `_columns`, given each one's kinds in every segment."""
        declared = {name: pa.string() for name in kinds if self._remembered.column(name).is_text}
        declared |= {name: declared_type(name, dtypes[name]) for name in kinds if name in dtypes}
        if self._options.null_words and not self._remembered.is_version_1:
            kinds = self._without_null_words(kinds, declared)
        of_all = {name: int(np.bitwise_or.reduce(each)) for name, each in kinds.items()}
        self._columns = text_columns(of_all, declared, self._options, self._remembered)

        inferred = [each for name, each in self._columns.items() if name not in declared]
        sampled = [each.name for each in inferred if is_bytes(each.dtype) or may_be_serial_dates(each)]
        for name, sample in self._samples(sampled).items():
            column = self._columns[name]
            if is_bytes(column.dtype):
                message = odd_value_warning(
                    column, sample, partial(self._blocks_of, name, kinds[name]), self._options
                )
            else:
                message = serial_date_warning(column, sample)
            if message:
                self.warnings.append(TextWarning(name, message))

    def _samples(self, names: Sequence[str]) -> dict[str, BlockText]:
        if not (names and self.segment_rows):
            return {}
        rows = min(max(_SAMPLE_VALUES // len(names), _MIN_SAMPLE_ROWS), _MAX_SAMPLE_ROWS)
        table = self._text(0, names, rows).slice(0, rows)
        place = partial(self._place, 0)
        return {name: BlockText(0, table[name].combine_chunks, place) for name in names}

    def _blocks_of(self, name: str, kinds: Array) -> Iterator[BlockText]:
        for segment, own in enumerate(map(int, kinds)):
            yield BlockText(own, partial(self._column_text, segment, name), partial(self._place, segment))

    def _column_text(self, segment: int, name: str) -> pa.Array:
        return self._text(segment, [name])[name].combine_chunks()

    def _kinds_of_null_words(self) -> int:
        """Those of the user's words that the survey takes for numbers or times, such as -999."""
        words = pa.array(self._options.null_words or [], pa.string())
        spelled = int(np.bitwise_or.reduce(kind.kinds_of_each(words), initial=0))
        return 0 if self._remembered.is_version_1 else spelled & ~NULLS & ~kind.TEXT

    def _without_null_words(
        self, kinds: Mapping[str, Array], declared: Mapping[str, pa.DataType]
    ) -> dict[str, Array]:
        """The survey takes the user's own words for null as text, so columns with text are read again."""
        words = pa.array(self._options.null_words, pa.string())

        def kinds_of(text: pa.Array) -> int:
            others = text.filter(pc.invert(pc.is_in(pc.ascii_trim_whitespace(text), words)))
            # PADDED keeps the column from the kernels, which would take a word such as "x0" for a number.
            return kind.kinds_of_all(others) | kind.NULL_WORD | kind.PADDED

        names = [name for name, own in kinds.items() if (own & kind.TEXT).any()]
        revised = dict(kinds)
        if spelled := self._kinds_of_null_words():
            for name, own in kinds.items():
                if name not in names and (own & spelled).any():
                    revised[name] = own | kind.NULL_WORD | kind.PADDED
        for name, sample in self._samples(names).items():
            if (name in declared and is_bytes(declared[name])) or kinds_of(sample.read()) & kind.TEXT:
                continue
            own = kinds[name].copy()
            for segment in np.flatnonzero(own & kind.TEXT).tolist():
                own[segment] = own[segment] & kind.EMPTY | kinds_of(self._column_text(segment, name))
                if own[segment] & kind.TEXT:
                    break
            else:
                revised[name] = own
        return revised


def surveyed(
    files: Sequence[InputFile], how: object, survey: Callable[[Item], Result], blocks: Sequence[Item]
) -> list[Result]:
    """`survey(block)` for each block of `files`, on all the cores of all the ranks that open them alike.

    The text of `how` has all that the results depend on, besides the files.
    """

    def identity() -> str | None:
        stamps = [(unredacted(each.original.path), each.size, each.original.version) for each in files]
        return None if any(version == "" for *_, version in stamps) else repr([stamps, how])

    return map_between_ranks(identity, partial(on_all_cores, survey), blocks)


def text_source_of(source: Source) -> TextSource | None:
    """The text files behind a source or a view of one, if that is where its rows come from."""
    while isinstance(source, SourceView):
        source = source.parent
    return source if isinstance(source, TextSource) else None


@contextmanager
def each_warning_once(logged: set[str]) -> Iterator[None]:
    """For code that opens files again. `logged` collects the messages, unless an outer block does."""
    token = _logged.set(_logged.get(logged))
    try:
        yield
    finally:
        _logged.reset(token)


def log_warnings(source: Source, names: Collection[str]) -> None:
    """Log what may have been misread in these columns, if the source reads text."""
    text, logged = text_source_of(source), _logged.get(set())
    for column, message in text.warnings if text else ():
        if (column is None or column in names) and message not in logged:
            logged.add(message)
            _log.warning("%s", message)
