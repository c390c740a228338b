"""The type of a column, inferred or declared."""

import math
import random
import re
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from headrace.errors import HeadraceError
from headrace.io.text.value_kinds import NULL_WORDS
from tests.io.csv_reading import kernel_decoder, read, source_of

both_readers = pytest.mark.parametrize("quote", ["", '"'], ids=["plain", "quoted"])


def column_of(folder, values, quote, **options):
    """A source whose column "v" has each value in a block of its own."""
    lines = [f"{row}\t{quote}{value}{quote}\n" for row, value in enumerate(values)]
    return source_of(folder, "row\tv\n" + "".join(lines), **{"block_bytes": 3, **options})


@both_readers
@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        (["", ""], pa.null(), [None, None]),
        (["0", "-1", "", "99999999", "-9999999"], pa.int64(), [0, -1, None, 99999999, -9999999]),
        ([str(2**63 - 1), str(-(2**63)), "NA"], pa.int64(), [2**63 - 1, -(2**63), None]),
        (["1", str(2**63), str(2**64 - 1), ""], pa.uint64(), [1, 2**63, 2**64 - 1, None]),
        (["1", *NULL_WORDS], pa.int64(), [1] + [None] * len(NULL_WORDS)),
        (["1", str(2**53), "2.5", "NaN"], pa.float64(), [1, 2**53, 2.5, None]),
        ([".5", "5.", "1e5", "1E-05", "-inf"], pa.float64(), [0.5, 5, 1e5, 1e-5, -math.inf]),
        (["1.7976931348623157e308", "5e-324"], pa.float64(), [1.7976931348623157e308, 5e-324]),
        (["true", "False", "TRUE", "", "NA"], pa.bool_(), [True, False, True, None, None]),
        (["2024-02-29", "", "0001-01-01"], pa.date32(), [date(2024, 2, 29), None, date(1, 1, 1)]),
        (
            ["2024-01-02", "2024-01-02 03:04", "2024-01-02T03:04:05.5"],
            pa.timestamp("us"),
            [datetime(2024, 1, 2), datetime(2024, 1, 2, 3, 4), datetime(2024, 1, 2, 3, 4, 5, 500_000)],
        ),
        (["1970-01-01 00:00:01.000000002"], pa.timestamp("ns"), [1_000_000_002]),
        (
            ["2024-01-02T03:04:05Z", "2024-01-02 04:04:05+01:00"],
            pa.timestamp("us", "UTC"),
            [datetime(2024, 1, 2, 3, 4, 5, tzinfo=UTC)] * 2,
        ),
    ],
)
def test_inferred_types(tmp_path, device, quote, values, dtype, expected):
    column = read(column_of(tmp_path, values, quote), device)["v"]
    assert column.combine_chunks().equals(pa.array(expected, dtype))


@both_readers
@pytest.mark.parametrize(
    "values",
    [
        ["12345678", "1234e567"],
        ["12345678", "12345e67"],
        ["7", "007"],
        ["7", "+7"],
        ["7", " x"],
        ["192.168.100.200", "1.234.567"],
        ["1.2.3", "10.11.12", "2024.1.2"],
        ["31/31/2024"],
        ["", "", "x"],
        ["NA", "DE", ""],
        ["NA", "None"],
        ["1", "true"],
        ["1", str(2**64)],
        ["1", str(-(2**63) - 1)],
        ["-1", str(2**63)],
        ["0.5", str(2**53 + 1)],
        ["0.5", "1.8e308"],
        ["0.5", "1e-400"],
        ["1,2", "1,2,3"],
        ["2024-01-01", "2023-02-29"],
        ["2024-01-01 00:00", "2024-01-01 00:00Z"],
        ["1000-01-01", "2024-01-01 00:00:00.123456789"],
    ],
    ids=" ".join,
)
def test_what_no_other_type_holds_stays_text(tmp_path, device, quote, values):
    column = read(column_of(tmp_path, values, quote), device)["v"]
    assert column.combine_chunks().equals(pa.array([value or None for value in values], pa.string()))


@pytest.mark.parametrize(("early", "late", "expected"), [("", "x", [None, "x"]), ("1", "1.5", [1.0, 1.5])])
def test_the_last_of_a_million_lines_counts(tmp_path, device, early, late, expected):
    source = source_of(tmp_path, "a,v\n" + f"1,{early}\n" * 1_000_000 + f"1,{late}", block_bytes=1 << 20)
    assert read(source, device, names=["v"])["v"].take([0, 1_000_000]).to_pylist() == expected


def test_near_numbers_are_numbers_only_if_they_follow_the_grammar(tmp_path, device):
    rng = random.Random(0)
    values = ["".join(rng.choices("00123456789-.e+:", k=rng.randint(1, 10))) for _ in range(600)]
    names = [f"c{i}" for i in range(len(values))]
    table = read(source_of(tmp_path, "\t".join(values), names=names), device)
    for value, column in zip(values, table.columns, strict=True):
        expected = value
        if re.fullmatch(r"0|-?[1-9]\d*", value):
            expected = int(value)
        elif re.fullmatch(r"-?((0|[1-9]\d*)(\.\d*)?|\.\d+)(e[+-]?\d{1,4})?", value):
            fits = math.isfinite(float(value)) and (float(value) == 0) == (Decimal(value) == 0)
            expected = float(value) if fits and not re.fullmatch(r"-?\d+e\d+", value) else value
        assert repr(column[0].as_py()) == repr(expected)


@both_readers
@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        (["1", "NA", ""], pa.string(), ["1", "NA", None]),
        (["1,5"], pa.large_string(), ["1,5"]),
        (["é"], pa.binary(), ["é".encode()]),
        (["-128", "127", "NA"], pa.int8(), [-128, 127, None]),
        (["4294967295", ""], pa.uint32(), [2**32 - 1, None]),
        (["007", "+8", " 9", "10.0", "NA"], pa.int32(), [7, 8, 9, 10, None]),
        (["1", "", "-3"], pa.float32(), [1, None, -3]),
        (["1e5", "0.25"], pa.float32(), [1e5, 0.25]),
        (["0", "1", "true", "Yes", "NO", "NA"], pa.bool_(), [False, True, True, True, False, None]),
        (["", ""], pa.date32(), [None, None]),
        (["1.25"], pa.decimal128(5, 2), [Decimal("1.25")]),
    ],
)
def test_declared_types(tmp_path, device, quote, values, dtype, expected):
    column = read(column_of(tmp_path, values, quote, dtypes={"v": dtype}), device)["v"]
    assert column.combine_chunks().equals(pa.array(expected, dtype))


@pytest.mark.parametrize("dtype", [pa.int8(), pa.uint64(), pa.float32(), pa.string()])
def test_integers_take_the_kernels_in_any_declared_type(tmp_path, device, dtype):
    source = column_of(tmp_path, ["1", "NA"], "", dtypes={"v": dtype})
    assert source.read_paths(["v"], device)["v"].decoder == kernel_decoder(device)


@both_readers
@pytest.mark.parametrize("block_bytes", [3, 1000])
@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        ("128", pa.int8()),
        ("-1", pa.uint16()),
        ("-1", pa.uint64()),
        (str(2**63), pa.int64()),
        ("1.5", pa.int64()),
        ("0x10", pa.int64()),
        ("1e39", pa.float32()),
        ("x", pa.float64()),
        ("2", pa.bool_()),
    ],
)
def test_a_value_that_does_not_fit_is_located(tmp_path, device, quote, block_bytes, value, dtype):
    source = column_of(tmp_path, ["1", "", value, "1"], quote, dtypes={"v": dtype}, block_bytes=block_bytes)
    message = f"0.csv, line 4, column 'v': '{value}' does not fit the type {dtype}. Correct"
    with pytest.raises(HeadraceError, match=re.escape(message)):
        read(source, device)
