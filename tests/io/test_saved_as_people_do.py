"""One table, saved in many ways, and read through Dataset."""

import bz2
import gc
import gzip
import json
from datetime import UTC, date, datetime

import pyarrow as pa
import pytest

import headrace as hr
from headrace.dataset import lazy_table_of
from tests.io.csv_reading import opened, refused

ROWS = [
    {"user": 1, "city": "Zürich", "price": 1234.5, "land": "NA", "day": date(2024, 2, 13)},
    {"user": None, "city": None, "price": 0.25, "land": "DE", "day": date(2024, 3, 1)},
]
PLAIN = "user,city,price,land,day\n1,Zürich,1234.5,NA,2024-02-13\n,,0.25,DE,2024-03-01\n"
GERMAN = "user;city;price;land;day\r\n1;Zürich;1.234,5;NA;13.02.2024\r\n-;;0,25;DE;1.3.2024\r\n"
AMERICAN = 'user,city,price,land,day\n1,Zürich,"1,234.5",NA,2/13/2024\nNULL,NULL,0.25,DE,3/1/2024\n'
WAYS = {
    "german": GERMAN.encode("cp1252"),
    "american": AMERICAN.encode("utf-8-sig"),
    "utf-16": PLAIN.replace(",", "\t").encode("utf-16"),
    "big-endian": ("\ufeff" + GERMAN).encode("utf-16-be"),
    "gzip": gzip.compress(PLAIN[:40].encode()) + gzip.compress(PLAIN[40:].encode()),
    "zstd of windows": pa.compress(GERMAN.encode("cp1252"), "zstd", asbytes=True),
    "bzip2 of utf-16": bz2.compress(PLAIN.encode("utf-16")),
    "title": ("Clicks, as of May\n" + GERMAN).encode(),
    "titles and a gap": ("Clicks\nBy: 'us\"\n\n" + PLAIN).encode(),
    "padded title": ("Clicks,,,,\n,,,,\n" + PLAIN).encode(),
    "excel's hint": ("sep=;\r\n" + GERMAN).encode(),
    "spaces": PLAIN.replace("user,city,", " user , city,").replace(",1234.5", ", 1234.5 ").encode(),
    "macintosh": PLAIN.replace("\n", "\r").encode(),
    "mysql": PLAIN.replace("\n,,", "\n\\N,\\N,").replace("2024-03-01", "2024/3/1").encode(),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_gives_the_same_table(tmp_path, device, way):
    assert opened(tmp_path, WAYS[way], device).to_arrow().equals(pa.Table.from_pylist(ROWS))


def test_files_of_one_dataset_may_be_saved_differently_and_copies_go_with_it(tmp_path, monkeypatch):
    logs, spill = tmp_path / "logs" / "part=1", tmp_path / "spill"
    for folder in (logs, spill):
        folder.mkdir(parents=True)
    monkeypatch.setenv("TMPDIR", str(spill))
    for name, content in {
        "a.csv": PLAIN.encode(),
        "b.csv": PLAIN.encode("cp1252"),
        "c.gz": WAYS["gzip"],
    }.items():
        (logs / name).write_bytes(content)
    for name in ("_SUCCESS", ".a.csv.crc"):
        (logs / name).write_bytes(b"\0")
    dataset = hr.Dataset(logs.parent, device="cpu")
    assert dataset.to_arrow().to_pylist() == [row | {"part": 1} for row in ROWS] * 3
    assert any(spill.iterdir())
    del dataset
    gc.collect()
    assert not any(spill.iterdir())


@pytest.mark.parametrize(
    ("values", "message", "answers"),
    [
        (
            ["", "01/02/2024"],
            "day_first=True",
            {("day_first", True): date(2024, 2, 1), ("day_first", False): date(2024, 1, 2)},
        ),
        (["", "13/02/24"], "day_first=True", {("day_first", True): date(2024, 2, 13)}),
        (["7", "1,234"], "decimal=','", {("decimal", ","): 1.234, ("decimal", "."): 1234}),
    ],
)
def test_what_is_in_doubt_names_the_argument_that_settles_it(tmp_path, device, values, message, answers):
    text = "a;b\n" + "".join(f"1;{value}\n" for value in values)
    assert opened(tmp_path, text, device, columns=["a"]).to_arrow().num_rows == 2
    with pytest.raises(hr.HeadraceError, match=f"logs, line 3, column 'b': '{values[1]}'.*{message}"):
        opened(tmp_path, text, device).to_arrow()
    for answer, expected in answers.items():
        assert repr(opened(tmp_path, text, device, **dict([answer])).to_arrow()["b"][1].as_py()) == repr(
            expected
        )


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a;b\n0,5;1,234\n", {}, 1.234),
        ("a;b\n0.5;1,234\n", {}, 1234),
        ("a;b\n0,5;48.25\n", {}, 48.25),
        ("a;b\n1;1.234\n", {}, 1.234),
        ("a;b\n0,5;1.234\n", {"decimal": ","}, 1234),
        ("a;b\n1;-1.234.567\n", {"decimal": ","}, -1234567),
        ("a;b\n1;1,5\n", {"decimal": "."}, "1,5"),
        ("a;b\n1;-1,5E-03\n", {}, -0.0015),
        ("a;b\n1;12/31/2024 12:05 AM\n", {}, datetime(2024, 12, 31, 0, 5)),
        ("a;b\n1;12/31/2024 1:05:09 PM\n", {}, datetime(2024, 12, 31, 13, 5, 9)),
        ("a;b\n1;31-12-2024 7:05\n", {}, datetime(2024, 12, 31, 7, 5)),
        ("a;b\n1;2024-12-31 07:05:00 UTC\n", {}, datetime(2024, 12, 31, 7, 5, tzinfo=UTC)),
        ("a;b\n1;2024-12-31 07:05:00+01\n", {}, datetime(2024, 12, 31, 6, 5, tzinfo=UTC)),
        ("a;b\n1;2024-12-31T07:05:00-0130\n", {}, datetime(2024, 12, 31, 8, 35, tzinfo=UTC)),
        ("a;b\n1;NULL\n2;x\n", {"null_words": []}, "NULL"),
        ("a;b\n1;unknown\n2;x\n", {"null_words": ["unknown"]}, None),
        ('a;b\n1;"N/A"\n2;x\n', {}, None),
        ("Names\na;b\nx;y\n", {"skip_lines": 1}, "y"),
        ("Names\nx;y\n", {"skip_lines": 1, "names": ["a", "b"]}, "y"),
        ("a;b;;\n1;2;;\n", {}, 2),
        ("a;b\n1;東京\n".encode("shift_jis"), {"encoding": "shift_jis"}, "東京"),
    ],
)
def test_values_worked_by_hand(tmp_path, text, options, expected):
    found = opened(tmp_path, text, **options).to_arrow()["b"][0].as_py()
    assert (found, type(found)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a;b\n0,5;1.234\n", "line 2, column 'b': '1.234' and the other values do not settle"),
        ("a;b\n1;13/01/2024\n1;01/13/2024\n", "do not settle whether the day"),
        ("a;b\n1;é\n".encode() + b"2;\xff\n", "logs, line 3, column 'b': the text is not valid UTF-8"),
        (b"a;b\n1;x\n2;\x81\n", "logs, line 3: the text is not valid cp1252. Give its encoding"),
        (gzip.compress(b"Title\n\na;b\n1;2\n3\n"), "logs, line 5 has 1 field, not 2"),
        (gzip.compress(PLAIN.encode() * 99)[:-20], "logs is damaged or cut short"),
        ('{"a": 1}\n\n{"a": 2,}\n{"a": 3}\n', "logs, line 3: "),
        ('{"a": 1}\n{"a": [2]}\n', "logs, line 2, column 'a': no one type holds this value"),
        ('{"a": 1}\n{"a": 2', "logs, line 2"),
        (f'{{"a": [-1, {2**63}]}}', "logs, line 1, column 'a': no one type holds this value"),
    ],
    ids=range(10),
)
def test_a_fault_is_located(tmp_path, content, message):
    with refused(message):
        opened(tmp_path, content).to_arrow()


def test_json_lines_take_the_types_that_hold_all_their_blocks(tmp_path, device):
    rows = [{"id": row, "price": row, "note": "x" * 200} for row in range(25_000)]
    rows.append({"id": 2**64 - 1, "price": 0.5, "seen": [1, 2], "place": {"city": "Zürich"}})
    text = "\ufeff" + "\r\n".join(map(json.dumps, rows))
    dataset = opened(tmp_path, gzip.compress(text.encode(), 1), device)
    assert len(lazy_table_of(dataset).source.segment_rows) > 1
    assert dataset.schema["id"].dtype == pa.uint64()
    assert dataset.slice(5).to_arrow().to_pylist() == [
        dict.fromkeys(dataset.schema.names) | row for row in rows[5:]
    ]
    assert opened(tmp_path, text, device, dtypes={"price": "string"}).head(1)["price"].to_pylist() == ["0"]
