"""What is refused, and bytes that differ from those of the survey."""

import lzma
import os
import random

import pyarrow as pa
import pytest
import torch

from headrace.errors import HeadraceError
from headrace.io.source import Span
from headrace.io.text import limits
from headrace.kernels.fields import PADDING, Wanted, line_starts, split_fields
from tests.io.csv_reading import read, refused, source_of


@pytest.mark.parametrize("block_bytes", [2, 7, 1000])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"1", "line 7 has 1 field, not 2: it ends before column 'b'"),
        (b"1,2,3", "line 7 has 3 fields, not 2: it goes on after column 'b'"),
        (b"1" + b"," * 200, "line 7 has 201 fields"),
        (b'1,"open', "line 7, column 'b': a quote is never closed"),
        (b'"a"b,2', "line 7, column 'a': text follows a closing quote"),
        (b"1\r2,3", "line 7, column 'a': a carriage return"),
        (b"1,\x00", "line 7, column 'b': there is a NUL byte"),
        (b"1,caf\xe9", "line 7, column 'b': the text is not valid UTF-8"),
        (b'1,"\n\xff"', "line 8, column 'b': the text is not valid UTF-8"),
    ],
)
def test_a_malformed_line_is_located(tmp_path, line, message, block_bytes):
    text = b'\na,b\n1,"x\ny,z"\n\r\n2,w\n' + line + b"\n3,v\n"
    with refused(f"1.csv, {message}"):
        source_of(tmp_path, "a,b\n1,x\n", text, block_bytes=block_bytes)


def test_utf8_is_judged_as_python_judges_it(tmp_path):
    for lead in (0x80, 0xC1, 0xC2, 0xDF, 0xE0, 0xED, 0xEF, 0xF0, 0xF4, 0xF5):
        for second in (0x7F, 0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBF, 0xC0):
            for tail in range(3):
                text = b"a\n" + bytes([lead, second]) + b"\x80" * tail
                if text.decode(errors="ignore").encode() == text:
                    assert source_of(tmp_path, text).num_rows == 1
                else:
                    with refused("not valid UTF-8"):
                        source_of(tmp_path, text)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "0.csv is empty"),
        (lzma.compress(b"a,b\n1,2\n"), {}, "0.csv is compressed with xz"),
        ("a,b\n1,2\n".encode("utf-16-le"), {}, "0.csv, line 1, column 1: there is a NUL byte"),
        ('// Orders\n{"a": 1}\n', {}, "0.csv is JSON under a comment"),
        ("a,b\r1,2\r", {}, "0.csv, line 1, column 2: a carriage return"),
        ("name\nSmith, Ann\nLee, Bo\n", {}, "title above its header, give skip_lines"),
        ("a,b\n1,x,y\n2,x,y\n", {}, "line 2 has 3 fields, not 2"),
        ("a,b\n", {"decimal": ";"}, "decimal must be"),
        ("a,b\n", {"encoding": "rot13"}, "encoding='rot13' is unknown"),
        ("a,b\n", {"null_words": "NULL"}, "null_words must be a list"),
        ("a,a\n1,2\n", {}, "the header names two columns 'a'"),
        ("3,4.5\n1,2\n", {}, "line 1 holds numbers where a header should be"),
        ("1,2,3\n", {"names": ["a", "b"]}, "has 3 fields separated by ',', but names has 2"),
        ("a,b\n1,2\n", {"names": ["a", "b"]}, "line 1 is a header"),
        ("1,2\n", {"names": ["a", "a"]}, "names has 'a' twice"),
        ("1,2\n", {"names": "ab"}, "names must be a list"),
        ("a,b\n", {"sep": ":a"}, "sep=':a' cannot separate fields"),
        ("a,b\n", {"quote": "''"}, "quote=\"''\" cannot be used"),
        ("a,b\n", {"escape": ","}, "escape=',' cannot be used"),
        ("user,b\n", {"dtypes": {"usr": pa.int8()}}, "There is no column 'usr' in"),
        ("a,b\n", {"dtypes": {"a": pa.list_(pa.int8())}}, "cannot be read from CSV"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, content, options, message):
    with refused(message):
        source_of(tmp_path, content, **options)


def test_a_conflict_names_both_files(tmp_path):
    with pytest.raises(HeadraceError, match=r"1\.csv has the column 'c', but .*0\.csv does not"):
        source_of(tmp_path, "a,b\n1,2\n", "b,c,a\n1,2,3\n")


@pytest.mark.parametrize("before", ["", "a,b\n"])
def test_a_row_has_a_limit(tmp_path, monkeypatch, before):
    monkeypatch.setattr(limits, "MAX_LINE_BYTES", 100_000)
    with refused("or the row is longer than"):
        source_of(tmp_path, before + "x" * 300_000 + ",y\n", block_bytes=50_000)


def test_a_misfit_counts_blank_lines_and_breaks_in_quotes(tmp_path, device):
    source = source_of(tmp_path, 'a,b\n1,"x\ny"\n\n2,z\n\n300,w\n', dtypes={"a": pa.int8()})
    assert read(source, device, [Span(0, 0, 2)])["a"].to_pylist() == [1, 2]
    with refused("line 7, column 'a': '300'"):
        read(source, device, [Span(0, 1, 3)])


@pytest.mark.parametrize("same_time", [False, True])
@pytest.mark.parametrize("text", ["a,b\n1,xxxxxx\n", 'a,b\n1,"xxxx"\n'])
def test_a_file_that_changed_is_noticed(tmp_path, device, text, same_time):
    source = source_of(tmp_path, text)
    path = tmp_path / "0.csv"
    modified = path.stat().st_mtime_ns
    path.write_text("a,b\n1,x\n2,yy\n")
    os.utime(path, ns=(modified, modified if same_time else 0))
    with refused("0.csv changed after its Dataset was made"):
        read(source, device)


@pytest.mark.parametrize("seed", range(10))
def test_kernels_stay_within_any_bytes(device, seed):
    rng = random.Random(seed)
    body = bytes(rng.choices(b'\n\r,,,,-"\xff' + b"0123456789" * rng.randint(1, 5), k=rng.randint(1, 5000)))
    text = torch.tensor([*body, *rng.choices(b"\n,1", k=PADDING)], dtype=torch.uint8, device=device)
    expected = [0] + [at + 1 for at, byte in enumerate(body[:-1]) if byte == ord("\n")]
    assert line_starts(text, len(expected) - 1, keep_blank=True) is None
    starts = line_starts(text, len(expected), keep_blank=True)
    assert starts.tolist() == expected
    _, strings = split_fields(text, starts, ord(","), 3, [Wanted(0, False, True), Wanted(2, True, True)])
    assert (strings.offsets.diff() >= 0).all()
    assert strings.offsets[-1] == len(strings.values) <= len(body) + PADDING
