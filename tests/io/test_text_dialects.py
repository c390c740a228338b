"""Titles, blank lines, spaces, quotes, separators and encodings, as other programs write them."""

import csv
import io
import random

import pytest

from headrace.io.text.csv import dialect
from tests.io.csv_reading import kernel_decoder, opened, read, refused, source_of


def rows_of(*arguments, **options):
    return [tuple(row.values()) for row in opened(*arguments, **options).to_arrow().to_pylist()]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("user,item\nu1,i1,extra\nu2,i2,3\nu3,i3,4\n", "line 2 has 3 fields, not 2"),
        ("user,item\nann,mug,extra\nbob,pen,3\ncy,cup,4\n", "line 2 has 3 fields, not 2"),
        ("user;item;day\nann;gift\nbob;3\ncy;4\n", "line 2 has 2 fields, not 3"),
        ("user,item\n\nu1,i1,extra\nu2,i2,3\nu3,i3,4\n", "line 3 has 3 fields, not 2"),
        ("user, item\nann, mug, extra\nbob, pen, 3\n", "line 2 has 3 fields, not 2"),
        ("user\nu1,extra\nu2,3\nu3,4\n", "line 2 has 2 fields, not 1"),
    ],
)
def test_a_header_is_not_skipped_as_a_title(tmp_path, text, message):
    with refused(message):
        opened(tmp_path, text)


@pytest.mark.parametrize(
    "title", ["Clicks", "Clicks, as of May", "Exported,2024-05-01", "By,Ann\n", " \nClicks\n "]
)
def test_a_title_is_still_skipped(tmp_path, title):
    assert rows_of(tmp_path, f"{title}\nuser,item,price\nu1,i1,3\n") == [("u1", "i1", 3)]


@pytest.mark.parametrize("block_bytes", [3, 1000])
@pytest.mark.parametrize("value", ["x", '"x"'])
@pytest.mark.parametrize(
    "text",
    ["a,b\n1,{}\n   \n2,y\n", "a,b\r\n \t\r\n1,{}\r\n2,y\r\n \r\n", "  \na\tb\n1\t{}\n \n\n \n2\ty\n  "],
)
def test_a_line_of_spaces_is_skipped(tmp_path, device, text, value, block_bytes):
    source = source_of(tmp_path, text.format(value), block_bytes=block_bytes)
    assert read(source, device).to_pydict() == {"a": [1, 2], "b": ["x", "y"]}


def test_lines_of_spaces_count_as_lines_and_stay_inside_quotes(tmp_path, device):
    text = 'a,b\n  \n1,"x\n  \ny"\n \n300,z\n'
    assert rows_of(tmp_path, text, device) == [(1, "x\n  \ny"), (300, "z")]
    with refused("line 7, column 'a': '300'"):
        rows_of(tmp_path, text, device, dtypes={"a": "int8"})
    assert rows_of(tmp_path, "a\nx\n  \ny\n", device) == [("x",), (None,), ("y",)]


@pytest.mark.parametrize(
    "text",
    [
        "user, item, price\nu1, Blue mug, 12.5\nu2, , 3\n",
        "user,item,price\r\nu1, Blue mug, 12.5\r\nu2, NULL, 3",
        'user; item; price\n"u1"; "Blue mug"; 12,5\n"u2"; ""; 3\n',
        "user | item     | price\nu1   | Blue mug |  12.5\nu2   |          |     3\n",
    ],
)
def test_spaces_after_every_separator_are_dropped(tmp_path, device, text):
    assert rows_of(tmp_path, text, device) == [("u1", "Blue mug", 12.5), ("u2", None, 3)]


def test_spaces_that_are_part_of_a_value_stay(tmp_path, device):
    assert rows_of(tmp_path, 'a, b\n1, " x, y "\n', device) == [(1, " x, y ")]
    assert rows_of(tmp_path, "a,b\n1, x\n2,y \n", device) == [(1, " x"), (2, "y ")]


def test_spaced_numbers_are_copied_only_if_one_column_is_text(tmp_path, device):
    assert source_of(tmp_path, "a, b\n1, 2.5\n")._blocks[0].layout.file.path == tmp_path / "0.csv"
    assert rows_of(tmp_path, "a, b\n1, 007\n", device) == [(1, "007")]


TITLES = 'id\ttitle\n1\t"Heroes\n2\tLow\n3\tSingle 12"\n4\tLodger\n'


def test_quotes_that_join_rows_are_reported(tmp_path, device, caplog):
    assert len(rows_of(tmp_path, TITLES, device)) == 2
    assert "logs, line 2: a field opens with a quote" in caplog.text
    caplog.clear()
    assert rows_of(tmp_path, TITLES, device, quote="") == [
        (1, '"Heroes'),
        (2, "Low"),
        (3, 'Single 12"'),
        (4, "Lodger"),
    ]
    assert len(rows_of(tmp_path, TITLES, device, quote='"')) == 2
    assert rows_of(tmp_path, 'id,note\n1,"two\nlines"\n', device) == [(1, "two\nlines")]
    assert not caplog.text


@pytest.mark.parametrize(
    ("text", "options", "title"),
    [
        (r'1,"The \"Best\" Of"', {"escape": "\\"}, 'The "Best" Of'),
        (r'1,"a, \\ and 12\""', {"escape": "\\"}, 'a, \\ and 12"'),
        (r"1,Smith\, Ann in C:\dir", {"escape": "\\"}, r"Smith, Ann in C:\dir"),
        (r"1,\N", {"escape": "\\"}, None),
        ("1,'It''s \"so\", yes'", {"quote": "'"}, 'It\'s "so", yes'),
        ('1,"Heroes" live', {"quote": ""}, '"Heroes" live'),
        ('1,"a ""b"""', {"escape": '"'}, 'a "b"'),
    ],
)
def test_quote_and_escape(tmp_path, device, text, options, title):
    assert rows_of(tmp_path, f"id,title\n{text}\n2,x\n", device, **options) == [(1, title), (2, "x")]


@pytest.mark.parametrize("seed", range(12))
def test_any_dialect_that_python_writes(tmp_path, device, monkeypatch, seed):
    monkeypatch.setattr(dialect, "_PIECE_BYTES", 16)
    rng = random.Random(seed)
    rows = [tuple("x" + "".join(rng.choices("aé ,;'\"\\\n", k=6)) for _ in "ab") for _ in range(20)]
    sep, quote, text = rng.choice(",;"), rng.choice("'\""), io.StringIO()
    quoting = [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONE][seed % 3]
    details = {"delimiter": sep, "quotechar": quote, "doublequote": seed % 2, "quoting": quoting}
    csv.writer(text, escapechar="\\", **details).writerows([("a", "b"), *rows])
    assert rows_of(tmp_path, text.getvalue(), device, sep=sep, quote=quote, escape="\\") == rows


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("'a'b,2", "line 3, column 1: text follows"),
        ("1,'open", "line 3, column 2: a quote is never"),
        ("1", "line 3 has"),
    ],
)
def test_a_fault_in_another_dialect_is_located(tmp_path, line, message):
    with refused(message):
        opened(tmp_path, f"a,b\n1,'x'\n{line}\n", quote="'")


@pytest.mark.parametrize(
    ("sep", "given"), [("::", "::"), ("::", None), ("||", "||"), ("¦", "¦"), (" ~ ", " ~ ")]
)
def test_a_separator_of_several_bytes(tmp_path, device, sep, given):
    rows = [(1, "A: b", "x|y|z"), (2, "Net, The (1995)", "x|z|y")]
    text = "".join(sep.join(map(str, row)) + "\n" for row in rows)
    dataset = opened(tmp_path, text, device, sep=given, names=["id", "title", "genres"])
    assert [tuple(row.values()) for row in dataset.to_arrow().to_pylist()] == rows
    assert {path.decoder for path in dataset.read_paths().values()} == {kernel_decoder(device)}
    assert rows_of(tmp_path, f"a{sep}b{sep}c\n{text}", device, sep=given) == rows
    with refused(f"Quote any field that holds {sep!r}"):
        opened(tmp_path, f"a{sep}b\n{text}", sep=sep)


def test_two_colons_in_a_value_separate_nothing(tmp_path):
    assert rows_of(tmp_path, "std::map,1\nstd::set,2\n", names=["a", "b"]) == [
        ("std::map", 1),
        ("std::set", 2),
    ]
    assert rows_of(tmp_path, "a\nstd::map\nstd::set\n") == [("std::map",), ("std::set",)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1::A: b::x\n2::B::y\n", "line 1 is taken for the header, although '1'"),
        ("u1,Blue mug,12.5\nu2,Pen,3\n", "line 1 is taken for the header, although '12.5'"),
        ("a,b\n,-\n2,3\n", "line 2 has only dashes"),
        ("shop,sales\nnorth,2\nTotal,2\n", "starts with 'Total', and is read as a row"),
        ("a,b\n1,x\n,\n2,y\n", "line 3 has only separators"),
        ("a;b;c\r\n1;x;y\r\n;;\r\n", "line 3 has only separators"),
        ("n,v\n1,2\nn,v\n3,4\n", "line 3 repeats the header"),
        ("user,item\n\nann,mug,extra\nbob,pen,3\ncy,cup,4\n", "line 1 is skipped as a title"),
        ("user\nann,mug\nbob,3\ncy,4\n", "line 1 is skipped as a title"),
        ('{"data": [{"a": 1}, {"a": 2}], "page": 1}', "is read as one row"),
        ('{"a": {"0": 1, "1": 2}}', "is read as one row"),
        ('{"v": ["a", "b"]}\n{"v": ["e\\u0301"]}', "line 2, column 'v': 'e\u0301' has its accents"),
    ],
)
def test_a_line_that_may_be_something_else_is_reported(tmp_path, caplog, text, message):
    opened(tmp_path, text)
    assert message in caplog.text


@pytest.mark.parametrize(
    ("header", "names"),
    [(",a", ["a"]), ('"","a"', ["a"]), ("Unnamed: 0,a", ["a"]), ("column 1,a", ["column 1", "a"])],
)
def test_an_index_without_a_name_is_no_column_unless_it_is_asked_for(tmp_path, header, names):
    dataset = opened(tmp_path, f"{header}\n7,x\n")
    assert list(dataset.schema.names) == names
    assert dataset.select([header.split(",")[0].strip('"') or "column 1"]).to_arrow()[0].to_pylist() == [7]


def cities(values, rows=0):
    return "id,city,price\n" + "1,Paris,2.5\n" * rows + "".join(f"2,{value},3.5\n" for value in values)


@pytest.mark.parametrize("rows", [0, 2000])
@pytest.mark.parametrize(
    ("values", "encoding"),
    [
        (["Москва"], "windows-1251"),
        (["Київ", "Львів"], "windows-1251"),
        (["東京", "大阪"], "shift_jis"),
        (["こんにちは"], "shift_jis"),
        (["Αθήνα"], "windows-1253"),
        (["北京", "上海"], "gbk"),
    ],
)
def test_another_script_needs_its_encoding(tmp_path, values, encoding, rows):
    content = cities(values, rows).encode(encoding)
    with refused("--encoding"):
        opened(tmp_path, content)
    assert opened(tmp_path, content, encoding=encoding).to_arrow()["city"].to_pylist()[rows:] == values


@pytest.mark.parametrize("rows", [0, 2000])
@pytest.mark.parametrize(
    "values",
    [
        *(["é"], ["5€", "£3"], ["“x” \u2013 y…"], ["Été", "Œuvre à côté"], ["x" * 5000 + "ß"]),
        *(["äöüß"], ["ÄÖÜäöüß"] * 99, list("éèàüç") * 99, ["áéíóú", "æøå", "éèêë"], ["€€€€", "€"]),
    ],
)
def test_western_text_is_read_with_a_warning(tmp_path, caplog, values, rows):
    dataset = opened(tmp_path, cities(values, rows).encode("windows-1252"))
    assert dataset.to_arrow()["city"].to_pylist()[rows:] == values
    assert "is read as Windows-1252" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", ["a,b\n1,東京😀\n", '{"a": 1, "b": "東京😀"}\n'])
def test_wide_encodings_are_known_by_their_byte_order_mark(tmp_path, encoding, text):
    assert rows_of(tmp_path, f"\ufeff{text}".encode(encoding)) == [(1, "東京😀")]
    with refused("encoding='utf-16-le'"):
        opened(tmp_path, "a,b\n1,2\n".encode(encoding))
    assert rows_of(tmp_path, text.encode(encoding), encoding=encoding) == [(1, "東京😀")]


def test_utf8_is_not_given_to_the_detector(tmp_path, monkeypatch):
    monkeypatch.delattr("headrace.io.text.unpacking.from_bytes")
    assert rows_of(tmp_path, "a,b\n1,Москва\n") == [(1, "Москва")]
