"""Checks of a recipe's raw data for what would otherwise give a wrong model without a word.

Each runs before training. Under torchrun every rank calls them, and all come to the same result.
"""

import logging
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import pyarrow as pa
import pyarrow.compute as pc
import torch

from headrace.dataset import Dataset, lazy_table_of
from headrace.distributed.ranks import on_every_rank
from headrace.distributed.world import current_world, is_later_rank
from headrace.errors import HeadraceError
from headrace.ops.conversion import both, numbers_of
from headrace.ops.text_times import DATE, ISO_TIME, NUMBER, conflicting_forms
from headrace.recipes.arguments import option
from headrace.recipes.roles import ColumnRole, Role, is_named_like_an_id
from headrace.recipes.splits import Split, Splits
from headrace.schema import ColumnSchema
from headrace.table import Table
from headrace.table.arrow import to_arrow
from headrace.table.dtypes import is_numeric, is_text

Found = TypeVar("Found")

_log = logging.getLogger(__name__)

# Models compute in float32.
MAX_FEATURE = torch.finfo(torch.float32).max
_MIN_SHARE_OF_QUANTITIES = 0.8
_SAMPLE_ROWS = 1000
_NAMES_SHOWN = 12
_NAMES_OF_TIMES = frozenset({"timestamp", "ts", "event_time", "event_timestamp", "created_at", "unix_time"})
# What pandas, Polars and R call an index once it has become a column.
_NAMES_OF_ROW_NUMBERS = r"index|level_\d+|Unnamed: 0(\.\d+)?|row_nr|\.\.\.1"

_AMOUNT = r"[-+]?[$€£¥] ?[\d.,]+|[-+]?[\d.,]+ ?[$€£¥%]|[-+]?\d{1,3}([ ,.'\x{a0}\x{202f}]\d{3})+([.,]\d+)?"


def check_magnitudes(part: Split, roles: Sequence[ColumnRole], how_to_drop: Callable[[str], str]) -> None:
    """Refuse an infinite or huge value of a continuous feature. `how_to_drop(name)` is advice."""
    continuous = [column.name for column in roles if column.role == Role.CONTINUOUS]
    names = [name for name in continuous if pa.types.is_floating(part.dataset.schema[name].dtype)]

    def huge(table: Table, first_row: int) -> list[tuple[int, str, float]]:
        found = []
        for name in names:
            numbers = numbers_of(table[name])
            values = numbers.as_float64()
            is_huge = both(values.abs() > MAX_FEATURE, numbers.valid)
            assert is_huge is not None
            if is_huge.any():
                row = int(is_huge.byte().argmax())
                found.append((first_row + row, name, float(values[row])))
        return found

    if names and (found := _findings(part.dataset.select(names), "Checking values", huge)):
        row, name, value = min(found)
        raise HeadraceError(
            f"The feature {name!r} is {value:g} in row {part.first_row + row + 1:,} of {part.origin}, which "
            f"is too large to learn from. Mend or empty such values, or {how_to_drop(name)}."
        )


def check_times(part: Split, name: str) -> None:
    """Refuse a column of times that is text, unless sorting its bytes puts it in order of time."""
    dtype = part.dataset.schema[name].dtype
    if not (is_text(dtype) or pa.types.is_binary(dtype) or pa.types.is_large_binary(dtype)):
        return

    def forms(table: Table, first_row: int) -> list[tuple[str, object, int]]:
        return _forms_of_times(to_arrow(table[name]).drop_null())

    counts, firsts = Counter[str](), dict[str, object]()
    for form, first, count in _findings(part.dataset.select([name]), "Checking times", forms):
        counts[form] += count
        firsts.setdefault(form, first)
    advice = f"or leave out {option('time')} if the rows are in order."
    named = f"{option('time')} names {name!r}, but"
    if "other" in firsts:
        raise HeadraceError(
            f"{named} {firsts['other']!r:.60} in {part.origin} is neither a number nor a date such as "
            f"2024-05-09 13:00:00. Mend or empty such values, {advice}"
        )
    if conflict := conflicting_forms(counts):
        raise HeadraceError(
            f"{named} it is text in {part.origin}, and {firsts[min(conflict, key=counts.__getitem__)]!r:.60} "
            "would not sort by time. Store it as numbers or timestamps, or write every value in one time "
            f"zone and like 2024-05-09 13:00:00, {advice}"
        )


def warn_of_surprising_roles(
    roles: Sequence[ColumnRole], given: Mapping[str, Role], rows: Dataset, sample: pa.Table
) -> None:
    """Name the columns that are left out unasked, row numbers, and quantities that stray text has spoilt."""
    inferred = [column for column in roles if column.name not in given]
    warn_of_unused([f"{each.name!r} ({each.reason})" for each in inferred if each.role == Role.IGNORE])
    for column in inferred:
        if _numbers_the_rows(column, sample):
            _warn(
                f"The feature {column.name!r} looks like a frame's index. If the rows were ever sorted by "
                f"their label, it gives the label away. Name it in {option('ignore')}, or in "
                f"{option('continuous')} if it is a feature."
            )
        if is_text(column.dtype) and (stray := _stray_among_quantities(column.name, rows, sample)):
            _warn(
                f"The feature {column.name!r} looks like numbers or dates, but it is text, because of values "
                f"such as {stray!r:.60}. It is therefore taken as categorical. Mend or empty such values, or "
                f"name it in {option('categorical')} if that is right."
            )


def _numbers_the_rows(column: ColumnRole, sample: pa.Table) -> bool:
    is_named_so = pa.types.is_integer(column.dtype) and re.fullmatch(_NAMES_OF_ROW_NUMBERS, column.name)
    return bool(is_named_so and 2 * pc.count_distinct(sample[column.name]).as_py() > len(sample))


def warn_of_unused(columns: Sequence[str]) -> None:
    if columns:
        more = f" and {len(columns) - _NAMES_SHOWN:,} more" if len(columns) > _NAMES_SHOWN else ""
        _warn(
            f"These columns are left out of the features: {', '.join(columns[:_NAMES_SHOWN])}{more}. "
            f"Name them in {option('ignore')} if that is right."
        )


def warn_if_not_in_order_of_time(splits: Splits) -> None:
    """Warn if, by every column of times, some of the first training rows are later than most test rows."""
    train, test = splits.train.dataset, splits.test.dataset
    names = [
        each.name
        for each in train.schema
        if _holds_times(each) and each.name in test.schema and test.schema[each.name].dtype == each.dtype
    ]
    if not names:
        return
    past, future = (part.select(names).slice(0, _SAMPLE_ROWS).to_arrow() for part in (train, test))
    if all((pc.mean(pc.less(future[name], pc.max(past[name]))).as_py() or 0) > 0.5 for name in names):
        _warn(
            f"By {names[0]!r}, some training rows are later than the test rows, so the metrics may be better "
            f"than the model will be in use. Sort the rows from old to new, or give later ones as "
            f"{option('valid')} and {option('test')}."
        )


def _holds_times(column: ColumnSchema) -> bool:
    if pa.types.is_timestamp(column.dtype) or pa.types.is_date(column.dtype):
        return True
    return is_numeric(column.dtype) and column.name.lower() in _NAMES_OF_TIMES


def warn_if_files_are_shared(train: Split, held_out: Mapping[str, Split]) -> None:
    """A folder of training data may also hold the file that is given for testing."""
    for argument, part in held_out.items():
        if shared := train.files & part.files:
            _warn(
                f"{min(map(str, shared))} is part of both the training data and {option(argument)}, so the "
                "model is measured on rows that it has learnt. Give a file from outside the training data."
            )


def _warn(message: str) -> None:
    if not is_later_rank():
        _log.warning(message)


def _findings(dataset: Dataset, label: str, work: Callable[[Table, int], list[Found]]) -> list[Found]:
    """What `work(table, first_row)` finds in each chunk, in order. Each rank reads its share."""

    def in_own_share() -> list[Found]:
        with lazy_table_of(dataset).start_pass(current_world().share_of(dataset.num_rows)) as scan:
            return [each for found in scan.map(label, work) for each in found]

    return [each for found in on_every_rank(in_own_share) for each in found]


def _matches(texts: pa.Array | pa.ChunkedArray, *patterns: str) -> pa.Array | pa.ChunkedArray:
    return pc.match_substring_regex(texts, f"^(?:{'|'.join(patterns)})$")


def _forms_of_times(texts: pa.Array) -> list[tuple[str, object, int]]:
    """Each way in which the times are written, with its first value and its count."""
    texts = texts.cast(pa.binary())
    forms = pc.if_else(_matches(texts, NUMBER), "number", pc.if_else(_matches(texts, DATE), "date", "other"))
    iso = pc.extract_regex(texts, f"^{ISO_TIME}$")
    dash, gap, zone = (each.cast(pa.string()) for each in iso.flatten())
    # A Z sorts after any digits that another value has in its place.
    length = pc.if_else(pc.equal(zone, "Z"), pc.binary_length(texts).cast(pa.string()), "")
    clock = pc.if_else(pc.equal(gap, ""), "", pc.binary_join_element_wise("", gap, zone, length, " "))
    forms = pc.coalesce(pc.binary_join_element_wise(dash, "day", clock, ""), forms)
    return [
        (
            each["values"],
            texts[pc.index(forms, each["values"]).as_py()].as_py().decode(errors="replace"),
            each["counts"],
        )
        for each in pc.value_counts(forms).to_pylist()
    ]


def _stray_among_quantities(name: str, rows: Dataset, sample: pa.Table) -> str | None:
    """If most of a text column's `sample` is numbers or dates, the first of its values that is not."""
    texts = sample[name].drop_null().cast(pa.string())
    if len(texts) == 0:
        return None
    dates, quantities = (pc.mean(_matches(texts, *each)).as_py() for each in ([DATE], [NUMBER, _AMOUNT]))
    is_quantity = quantities >= _MIN_SHARE_OF_QUANTITIES and not is_named_like_an_id(name)
    if not is_quantity and dates < _MIN_SHARE_OF_QUANTITIES:
        return None

    def strays(values: pa.Array | pa.ChunkedArray) -> list[str]:
        is_stray = pc.invert(_matches(values, NUMBER if is_quantity else DATE))
        return list(values.filter(is_stray)[:1].to_pylist())

    found = strays(texts) or _findings(
        rows.select([name]), "Checking text", lambda table, _: strays(to_arrow(table[name]).cast(pa.string()))
    )
    # Whole numbers that are all stored as text are most likely codes, but fractions are not.
    fractions = [text for text in texts[:_SAMPLE_ROWS].to_pylist() if re.fullmatch(r"-?\d+[.,]\d+", text)]
    return next(iter(found or fractions), None)
