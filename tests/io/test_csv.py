"""Rows, blocks and files."""

import csv
import io
import os
import pickle
import random

import pyarrow as pa
import pytest
from pyarrow import csv as arrow_csv

from headrace.errors import HeadraceError
from headrace.io.source import ReadPath, Span
from headrace.io.text.csv import decoding
from tests.io.csv_reading import kernel_decoder, read, source_at, source_of, whole_spans

CRITEO = ["label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]


@pytest.mark.parametrize("block_bytes", [3, 1000])
@pytest.mark.parametrize(
    "text",
    [
        "a,b\n1,x\n,é\n-2,\n",
        "a\tb\n1\tx\n\té\n-2\t",
        "a;b\r\n1;x\r\n;é\r\n-2;\r\n",
        "\ufeffa|b\n1|x\n|é\n-2|\n",
        "\n\r\na,b\n\n1,x\r\n\r\n\n,é\n-2,\n\n\n",
        '"a","b"\n"1","x"\n"","é"\n"-2",""',
    ],
)
def test_ways_to_save_one_table(tmp_path, device, text, block_bytes):
    source = source_of(tmp_path, text, block_bytes=block_bytes)
    assert read(source, device).equals(pa.table({"a": [1, None, -2], "b": ["x", "é", None]}))


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ('a,b\n"x,y","say ""hi""\r\nbye\r"\n', {}, {"a": ["x,y"], "b": ['say "hi"\r\nbye\r']}),
        ('a,b\n5" disk,x"y"\n', {}, {"a": ['5" disk'], "b": ['x"y"']}),
        ('"a\n""1""";"b,c,d"\n1;2\n', {}, {'a\n"1"': [1], "b,c,d": [2]}),
        ('a,b\n\ufeffx,"y"\n', {}, {"a": ["\ufeffx"], "b": ["y"]}),
        ("a\n1\n\n3\n", {}, {"a": [1, None, 3]}),
        ('a\n\n"1"\r\n\r\n3', {}, {"a": [None, 1, None, 3]}),
        ("a\nx,y\nz\n", {}, {"a": ["x,y", "z"]}),
        ("a,b\tc\nx,y\t1\n", {}, {"a,b": ["x,y"], "c": [1]}),
        ("x,y,z;1\nu,v,w;2\n", {"names": ["a", "b"]}, {"a": ["x,y,z", "u,v,w"], "b": [1, 2]}),
        ("\ufeff1 2\n3 4", {"names": ["a", "b"], "sep": " "}, {"a": [1, 3], "b": [2, 4]}),
        ("0,1\n5,6\n", {}, {"0": [5], "1": [6]}),
        ("a,b", {}, {"a": [], "b": []}),
        ("", {"names": ["a"]}, {"a": []}),
    ],
)
def test_hand_worked_files(tmp_path, device, text, options, expected):
    assert read(source_of(tmp_path, text, **options), device).to_pydict() == expected


def test_files_may_differ_in_order_and_separator_or_have_no_rows(tmp_path, device):
    source = source_of(tmp_path, "", "a,b\n", "a,b\n1,x", "b\ta\n7\t2.5\n", "a,b\n,z\n")
    assert source.segment_rows == [1, 1, 1]
    assert read(source, device).to_pydict() == {"a": [1.0, 2.5, None], "b": ["x", "7", "z"]}


@pytest.mark.parametrize("quote", ["", '"'])
def test_lines_longer_than_any_first_guess(tmp_path, device, quote):
    name, value = "n" * 70_000, "é" * 150_000
    source = source_of(tmp_path, f"a,{name}\n1,{quote}{value}{quote}\n2,x\n", block_bytes=50_000)
    assert read(source, device).to_pydict() == {"a": [1, 2], name: [value, "x"]}


def test_more_columns_than_a_tile_holds(tmp_path, device):
    names = [f"c{i}" for i in range(5000)]
    row = ",".join(map(str, range(5000)))
    source = source_of(tmp_path, f"{row}\n{row}\n", names=names)
    assert read(source, device, names=["c4999", "c7"]).to_pydict() == {"c4999": [4999] * 2, "c7": [7] * 2}


def random_rows(rng, with_quotes):
    letters = "ab é€😀" + (',;\t|"\n\n' if with_quotes else "")
    makers = [
        lambda: rng.randint(-(10 ** rng.randint(0, 18)), 10 ** rng.randint(0, 18)),
        lambda: rng.uniform(-1, 1) * 10.0 ** rng.randint(-30, 30),
        lambda: "x" + "".join(rng.choices(letters, k=rng.choice([0, 1, 7, 70]))),
        lambda: rng.random() < 0.5,
    ]
    columns = rng.choices(makers, k=rng.randint(1, 20))
    return [[None if rng.random() < 0.2 else make() for make in columns] for _ in range(rng.randint(1, 40))]


@pytest.mark.parametrize("seed", range(40))
def test_any_spans_of_what_python_writes(tmp_path, device, seed):
    rng = random.Random(seed)
    rows = random_rows(rng, with_quotes=seed % 2)
    names = [f"c{i}" for i in range(len(rows[0]))]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=rng.choice(",;\t|"), lineterminator=rng.choice(["\n", "\r\n"]))
    writer.writerows([names, *rows])
    source = source_of(tmp_path, text.getvalue(), block_bytes=rng.choice([17, 200, 2000]))
    expected = pa.table(list(zip(*rows, strict=True)), names=names)
    assert read(source, device).equals(expected)

    spans, positions = [], []
    for segment, _, size in rng.choices(whole_spans(source), k=5):
        start, stop = sorted(rng.sample(range(size + 1), 2))
        spans.append(Span(segment, start, stop))
        positions += [sum(source.segment_rows[:segment]) + row for row in range(start, stop)]
    some = rng.sample(names, rng.randint(1, len(names)))
    assert read(source, device, spans, some).equals(expected.select(some).take(positions))


def test_any_text_is_refused_or_read_as_python_reads_it(tmp_path, device):
    rng = random.Random(0)
    pieces = ["x", "é", "x,x\n", '"x",', '"', '""', ",", "\n", "\r\n"]
    options = {"sep": ",", "dtypes": {"a": pa.string(), "b": pa.string()}}
    for _ in range(300):
        text = "a,b\n" + "".join(rng.choices(pieces, k=rng.randint(1, 8)))
        try:
            rows = [row for row in csv.reader(io.StringIO(text, newline=""), strict=True) if row][1:]
        except csv.Error:
            rows = [[]]
        if any(len(row) != 2 for row in rows):
            with pytest.raises(HeadraceError):
                source_of(tmp_path, text, block_bytes=4, **options)
        else:
            table = read(source_of(tmp_path, text, block_bytes=4, **options), device)
            assert table.to_pylist() == [{"a": a or None, "b": b or None} for a, b in rows]


def test_many_rows_in_several_pieces_and_batches(tmp_path, device, monkeypatch):
    monkeypatch.setattr(decoding, "_STAGED_BYTES", 300_000)
    monkeypatch.setattr(decoding, "_ROWS_PER_CAST", 9_000)
    monkeypatch.setattr("headrace.io.text.csv.source._MIN_BATCH_BYTES", 1)
    rows = range(70_000)
    table = pa.table({"a": [i * 7919 for i in rows], "b": [f"x{i:020x}" for i in rows]})
    table = table.append_column("c", pa.array([i + 0.5 for i in rows]))
    arrow_csv.write_csv(table, tmp_path / "many.csv", arrow_csv.WriteOptions(quoting_style="none"))
    source = source_at(tmp_path / "many.csv", block_bytes=100_000)
    assert read(source, device).equals(table)
    assert read(source, device, names=["a"]).equals(table.select(["a"]))


def test_read_paths_say_what_runs(tmp_path, device, monkeypatch):
    source = source_of(tmp_path, '"a",b,c\n1,5" disk,0.5\n')
    kernel = ReadPath(kernel_decoder(device))
    converted = ReadPath("pyarrow", "text is converted to double on the host")
    assert source.read_paths(["a", "b", "c"], device) == {"a": kernel, "b": kernel, "c": converted}
    with monkeypatch.context() as patch:
        patch.delattr(decoding, "split_by_arrow")
        patch.delattr(decoding, "cast_text")
        table = source.read(whole_spans(source), ["a", "b"], device)
    assert {column.device for column in table.columns.values()} == {device}
    assert table["a"].valid is None

    source = source_of(tmp_path, 'a,b\n1,xyz\n2,"y"\n', block_bytes=6)
    assert source.read_paths(["a"], device) == {"a": ReadPath("pyarrow", "quoted fields in 1 of 2 blocks")}


def test_decoded_bytes_and_reads_of_no_columns(tmp_path, device):
    source = source_of(tmp_path, "a,b\n" + "1,abcd\n" * 10)
    assert source.decoded_bytes([Span(0, 0, 10), Span(0, 2, 7)], ["a", "b"]) == [200, 100]
    assert source.decoded_bytes([Span(0, 0, 10)], ["a"]) == [80]
    assert source.read([Span(0, 2, 7)], [], device).num_rows == 5


def test_fingerprint_follows_the_bytes_alone(tmp_path):
    text = "a,b\n" + "".join(f"{i},x\n" for i in range(100))
    original = source_of(tmp_path, text)
    copy = tmp_path / "copy.txt"
    copy.write_text(text)
    os.utime(copy, (0, 0))
    assert source_at(copy).fingerprint() == original.fingerprint()
    assert pickle.loads(pickle.dumps(original)).fingerprint() == original.fingerprint()
    edits = [("50,x", "50,y"), ("99,x", "98,x"), ("a,b", "b,a"), ("41,x\n42,x", "42,x\n41,x")]
    others = {source_of(tmp_path, text.replace(*edit)).fingerprint() for edit in edits}
    assert len(others - {original.fingerprint()}) == len(edits)


def by_pyarrow(path, separator, names=None):
    return arrow_csv.read_csv(
        path,
        arrow_csv.ReadOptions(column_names=names),
        arrow_csv.ParseOptions(delimiter=separator),
        arrow_csv.ConvertOptions(strings_can_be_null=True),
    )


@pytest.mark.parametrize(("name", "names"), [("sample.train", CRITEO), ("sample.test", CRITEO[1:])])
def test_criteo(public_data, device, name, names):
    path = public_data / "criteo" / name
    source = source_at(path, names=names, block_bytes=100_000)
    assert {path.decoder for path in source.read_paths(names, device).values()} == {kernel_decoder(device)}
    table = read(source, device)
    assert table.equals(by_pyarrow(path, "\t", names))
    assert table.schema.types[-39:] == [pa.int64()] * 13 + [pa.string()] * 26
    assert {-1, -2} <= set(table["I2"].to_pylist())


def test_criteo_with_a_header_and_crlf_has_the_same_features(public_data, device):
    tiny = read(source_at(public_data / "criteo" / "train.tiny.csv"), device, names=CRITEO[1:])
    sample = read(source_at(public_data / "criteo" / "sample.train", names=CRITEO), device, names=CRITEO[1:])
    assert tiny.equals(sample.slice(0, 1999))


def test_diginetica(public_data, device):
    path = public_data / "diginetica" / "sample_train-item-views.csv"
    table = read(source_at(path), device)
    assert table.equals(by_pyarrow(path, ";"))
    assert (len(table), len(table["session_id"].unique()), table["user_id"].null_count) == (12391, 2986, 7681)
