"""Values that keep a column from its type, and JSON's values beside those of CSV."""

import json
import math
from datetime import UTC, date, datetime

import pyarrow as pa
import pyarrow.json
import pytest

import headrace as hr
from headrace import ops
from headrace.io.text import json_blocks, json_syntax
from tests.io.csv_reading import opened, refused, source_of


def as_csv(values):
    return "n;v\n" + "".join(f"1;{value}\n" for value in values)


def as_json(values):
    return "".join(json.dumps({"n": 1, "v": value}) + "\n" for value in values)


def values_of(*arguments, **options):
    return opened(*arguments, **options).to_arrow()["v"].to_pylist()


@pytest.mark.parametrize(("saved", "first_line"), [(as_csv, 2), (as_json, 1)])
@pytest.mark.parametrize(
    ("values", "odd"),
    [
        (["$12.5", "$3"], 0),
        (["12,5", "1 299,99"], 1),
        (["12.5", "NA", "about 12.5", "3", "4", "or so"], 2),
        (["", "12.5 kg", "3 kg"], 1),
        (["5%", "7.5%"], 0),
        (["3.5", "(2.5)"], 1),
        (["3", "\u22122"], 1),
        (["1.234", "1.234.567"], 1),
        (["0.5", str(2**53 + 1)], 1),
        (["2024-01-02", "2024-01-03", "soon"], 2),
        (["2024-01-02T03:04:05Z", "2024-01-02T03:04:06"], 1),
        (["14 Mar 2024", "15 Mar 2024"], 0),
        (["true", "false", "maybe"], 2),
    ],
)
def test_the_value_that_makes_a_column_text_is_named(tmp_path, caplog, saved, first_line, values, odd):
    assert opened(tmp_path, saved(values)).schema["v"].dtype == pa.string()
    [message] = caplog.messages
    assert f"logs, line {first_line + odd}, column 'v': {values[odd]!r} cannot be read as" in message
    caplog.clear()
    opened(tmp_path, saved(values), columns=["n"])
    opened(tmp_path, saved(values), dtypes={"v": "string"})
    assert not caplog.text


@pytest.mark.parametrize("early", ["", "7"])
def test_an_odd_value_is_found_in_any_block(tmp_path, early):
    source = source_of(tmp_path, as_csv([early] * 900 + ["1", "2", "about 3", "4"]), block_bytes=1000)
    [(_, message)] = source.warnings
    assert "line 904, column 'v': 'about 3'" in message


@pytest.mark.parametrize(("saved", "first_line"), [(as_csv, 2), (as_json, 1)])
@pytest.mark.parametrize("early", ["", "NULL", "-"])
def test_first_rows_without_values_hide_no_odd_one(tmp_path, caplog, saved, first_line, early):
    opened(tmp_path, saved([early] * 900 + ["1.5", "2", "x1"]))
    assert f"line {first_line + 902}, column 'v': 'x1'" in caplog.text


def test_a_word_that_fills_the_first_rows_is_named(tmp_path):
    source = source_of(tmp_path, as_csv(["unknown"] * 900 + list(range(900))), block_bytes=1000)
    [(_, message)] = source.warnings
    assert "line 2, column 'v': 'unknown'" in message


@pytest.mark.parametrize("saved", [as_csv, as_json])
@pytest.mark.parametrize("other", [5, 5.5])
def test_a_word_for_null_may_spell_a_number(tmp_path, device, saved, other):
    assert values_of(tmp_path, saved([-999, other]), device, null_words=["-999"]) == [None, other]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"ORC\x0a\x03\0", "ORC format"),
        (b"Obj\x01\x04", "Avro format"),
        (b"ARROW1\0\0\xff", "Feather"),
        (b"\xd0\xcf\x11\xe0\xa1", "Excel"),
        ("<!DOCTYPE html>\n<p>Denied</p>\n", "HTML"),
        ("version https://git-lfs.github.com/spec/v1\nsize 12\n", "git lfs pull"),
        ("[[1,2],[3,4]]", "rows are arrays"),
        ("{'a': 1, 'b': 2}\n{'a': 3, 'b': 4}\n", "json.dumps"),
    ],
)
def test_what_is_no_table_is_refused_by_its_name(tmp_path, content, message):
    with refused(message):
        opened(tmp_path, content)


def test_infinity_in_a_list_is_read_where_pyarrow_reads_it_and_else_refused(tmp_path):
    text = '{"a": [-Infinity]}'
    try:
        expected = pyarrow.json.read_json(pa.BufferReader(text.encode()))
    except pa.ArrowInvalid:
        with refused("line 1"):
            opened(tmp_path, text)
    else:
        assert opened(tmp_path, text).to_arrow().to_pylist() == expected.to_pylist()


def test_an_empty_array_has_no_rows(tmp_path):
    (tmp_path / "0.json").write_text("[]\n")
    assert hr.Dataset(tmp_path).num_rows == 0
    (tmp_path / "1.json").write_text('[{"v": 1}]')
    assert hr.Dataset(tmp_path).to_arrow().to_pylist() == [{"v": 1}]


def test_the_separator_of_hive_is_found(tmp_path):
    assert values_of(tmp_path, "n\x01v\n1\x01a, b\n") == ["a, b"]


@pytest.mark.parametrize(
    "values",
    [
        ["Blue mug", "1984", "Low"],
        ["02134", "10001", "94103"],
        ["12345678", "68fd1e64"],
        ["+4930123456", "+4930654321"],
        ["192.168.0.1", "10.0.0.1"],
        ["NA", "DE"],
        ["a", "A"],
    ],
)
def test_text_and_ids_are_not_reported(tmp_path, caplog, values):
    assert values_of(tmp_path, as_csv(values)) == values
    assert not caplog.text


def test_a_spreadsheets_count_of_days_is_reported(tmp_path, caplog):
    opened(tmp_path, "day,candidate,views\n3,45354,45354\n")
    opened(tmp_path, "eventdate\n45354\n", dtypes={"eventdate": "int64"})
    assert not caplog.text
    opened(tmp_path, "n,eventdate\n1,\n2,45354.5\n")
    assert "line 3, column 'eventdate': '45354.5' is read as a number" in caplog.text


@pytest.mark.parametrize("other", [" Zürich", "ZÜRICH", "Zürich.", "Zu\u0308rich"])
def test_two_spellings_of_a_value_are_kept_and_reported(tmp_path, caplog, other):
    assert values_of(tmp_path, as_csv(["Zürich", other])) == ["Zürich", other]
    assert f"line 3, column 'v': {other!r}" in caplog.text


@pytest.mark.parametrize("saved", [as_csv, as_json])
def test_the_users_words_for_null_count_among_numbers(tmp_path, device, saved):
    assert values_of(tmp_path, saved(["1,5", "x0", "2"]), device, null_words=["x0"]) == [1.5, None, 2]
    assert values_of(tmp_path, saved(["a", "x0", "2"]), device, null_words=["x0"]) == ["a", None, "2"]
    assert values_of(tmp_path, saved(["1", "x0"]), device, null_words=["x0"], dtypes={"v": "int8"}) == [
        1,
        None,
    ]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (
            ["2024-10-27T02:30:00.000+02:00", "2024-10-27T02:10:00.000+01:00"],
            [datetime(2024, 10, 27, 0, 30, tzinfo=UTC), datetime(2024, 10, 27, 1, 10, tzinfo=UTC)],
        ),
        (["14/03/2024", "01/04/2024", ""], [date(2024, 3, 14), date(2024, 4, 1), None]),
        (["2024-03-14", "NaT"], [date(2024, 3, 14), None]),
        (["2024-03-14T10:00:00Z"], [datetime(2024, 3, 14, 10, tzinfo=UTC)]),
        (["2024-03-14 10:00:00"], [datetime(2024, 3, 14, 10)]),
        (["3/14/2024 1:05 PM"], [datetime(2024, 3, 14, 13, 5)]),
        (["1.234,5", "2.500"], [1234.5, 2500]),
        (["1,234,567", "8"], [1234567, 8]),
        (["true", "False"], [True, False]),
        (["007", "8"], ["007", "8"]),
        ([9.5, "-"], [9.5, None]),
        ([1, "2", "N/A"], [1, 2, None]),
        ([1, "x", True], ["1", "x", "true"]),
        ([1.5, math.nan, -math.inf], [1.5, None, -math.inf]),
        ([1, math.nan], [1, None]),
        (["a NaN", math.nan], ["a NaN", None]),
        ([-1, 2**63], ["-1", str(2**63)]),
    ],
)
def test_json_and_csv_give_one_type(tmp_path, device, values, expected):
    from_json = opened(tmp_path, as_json(values), device).to_arrow()
    assert from_json["v"].to_pylist() == expected
    spelled = [value if isinstance(value, str) else json.dumps(value) for value in values]
    assert opened(tmp_path, as_csv(spelled), device).to_arrow().equals(from_json)


def test_json_in_doubt_takes_the_options_of_csv(tmp_path):
    with refused("logs, line 2, column 'v': '01/02/2024' and the other values do not settle"):
        values_of(tmp_path, as_json([None, "01/02/2024"]))
    assert values_of(tmp_path, as_json([None, "01/02/2024"]), day_first=True) == [None, date(2024, 2, 1)]
    with refused("contradict each other"):
        values_of(tmp_path, as_json([1.234, "0,5"]))


@pytest.mark.parametrize("fitted_on", ["csv", "json"])
def test_a_workflow_reads_both_formats_as_it_read_its_own(tmp_path, device, fitted_on):
    rows = [{"id": str(7 + n % 3), "word": ["a", "N/A", "NULL", "a"][n % 4]} for n in range(12)]
    (tmp_path / "csv").write_text("id,word\n" + "".join(f"{row['id']},{row['word']}\n" for row in rows))
    (tmp_path / "json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {name: hr.Dataset(tmp_path / name, device=device) for name in ("csv", "json")}
    for op in (ops.Categorify(), ops.HashBucket(1000)):
        workflow = hr.Workflow(["id", "word"] >> op).fit(data[fitted_on])
        assert workflow.transform(data["csv"]).to_arrow().equals(workflow.transform(data["json"]).to_arrow())


def test_json_keeps_its_own_strings(tmp_path, caplog):
    assert values_of(tmp_path, as_json(["", "NULL", None, "x"])) == ["", "NULL", None, "x"]
    assert values_of(tmp_path, as_json(["12", "34"])) == ["12", "34"]
    assert "holds whole numbers in quotes" in caplog.text


@pytest.mark.parametrize("block_bytes", [30, 1000])
@pytest.mark.parametrize(
    "values", [["9.50", '"-"', "1e3"], ["9.50", "2"], ["[1, 2]", "3", '{"v": 4}'], ['"2024-03-14"']]
)
def test_a_json_column_may_be_left_out_or_read_as_its_characters(tmp_path, monkeypatch, values, block_bytes):
    monkeypatch.setattr(json_blocks, "BLOCK_BYTES", block_bytes)
    text = "".join(f'{{"n": {{"v": 1}}, "v": {value}}}\n' for value in values)
    assert opened(tmp_path, text, columns=["n"]).to_arrow()["n"].to_pylist() == [{"v": 1}] * len(values)
    assert values_of(tmp_path, text, dtypes={"v": "string"}) == [value.strip('"') for value in values]


def test_infinity_in_a_key_that_is_left_out(tmp_path):
    assert values_of(tmp_path, '{"n": Infinity, "v": "x"}', columns=["v"]) == ["x"]


def test_kinds_may_change_between_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(json_blocks, "BLOCK_BYTES", 30)
    assert values_of(tmp_path, as_json([9.5, 3, None, "-", "2.25"])) == [9.5, 3, None, None, 2.25]
    assert values_of(tmp_path, as_json([None, "2024-03-14"])) == [None, date(2024, 3, 14)]
    with refused("line 2, column 'v': no one type holds"):
        values_of(tmp_path, as_json([1000, [2000]]))


def test_json_times_take_a_declared_type(tmp_path):
    text = as_json(["1970-01-02T01:00:00+01:00"])
    assert values_of(tmp_path, text, dtypes={"v": "int64"}) == [86400]
    assert values_of(tmp_path, text, dtypes={"v": "timestamp[s]"}) == [datetime(1970, 1, 2)]


ROWS = [{"v": 'a,"]\\', "seen": [1, 2]}, {"v": "é\n", "seen": []}]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(ROWS),
        "\ufeff" + json.dumps(ROWS, indent=2).replace("\n", "\r\n"),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
        json.dumps(ROWS, ensure_ascii=False).encode("windows-1252"),
        "\n  \n".join(map(json.dumps, ROWS)),
    ],
)
def test_ways_to_save_json(tmp_path, device, monkeypatch, content):
    monkeypatch.setattr(json_syntax, "_PIECE_BYTES", 7)
    monkeypatch.setattr(json_blocks, "BLOCK_BYTES", 40)
    assert opened(tmp_path, content, device).to_arrow().to_pylist() == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [('[{"v": 1}, {"v": 2}', "is cut short"), ('[{"v": 1},\n\n{"v": }]', "logs, item 2: ")],
)
def test_a_damaged_array_is_refused(tmp_path, text, message):
    with refused(message):
        opened(tmp_path, text)
