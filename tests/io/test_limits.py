import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace.io.text.limits import MAX_COLUMNS, MAX_LINE_BYTES, MAX_NESTING, MAX_PAGE_BYTES


def nested(depth):
    value = 1
    for _ in range(depth):
        value = {"a": value}
    return value


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: gzip.compress(b"x" * 2**20) * (MAX_LINE_BYTES // 2**20 + 9000), "line 1 is longer than 64"),
        (lambda: b'{"a": 1}\n{"a": "' + b"x" * MAX_LINE_BYTES + b'"}\n', "line 2 is longer than 64"),
        (lambda: b"a," * MAX_COLUMNS + b"a\n", "over 50,000 columns"),
        (lambda: json.dumps(dict.fromkeys(range(MAX_COLUMNS + 1))).encode(), "over 50,000 columns"),
        (lambda: "\n".join(f'{{"k{key}": 1}}' for key in range(40_000)).encode(), "40,000 different keys"),
        (lambda: b'{"a": "]]"}\n{"a": ' + b"[" * 10**6, "line 2 is nested over 64"),
    ],
)
def test_text_past_a_limit_is_refused(tmp_path, content, message):
    (tmp_path / "logs").write_bytes(content())
    with pytest.raises(hr.HeadraceError, match=message):
        hr.Dataset(tmp_path / "logs")


def test_parquet_may_be_nested_up_to_the_limit(tmp_path):
    for depth in (MAX_NESTING, MAX_NESTING + 1):
        pq.write_table(
            pa.Table.from_pylist([nested(depth)]), tmp_path / f"{depth}.parquet", store_schema=False
        )
    assert hr.Dataset(tmp_path / f"{MAX_NESTING}.parquet").num_rows == 1
    with pytest.raises(hr.HeadraceError, match="nested over 64"):
        hr.Dataset(tmp_path / f"{MAX_NESTING + 1}.parquet")


def test_a_page_past_the_limit_is_refused_from_its_header(tmp_path, device):
    def varint(number):
        return bytes((2 * number >> 7 * place) & 127 | 128 * (place < 4) for place in range(5))

    # A size of 2^27 takes five bytes in the header, so a larger one fits in its place.
    table = pa.table({"a": pa.array([bytes(2**27 - 4)])}, pa.schema([pa.field("a", pa.binary(), False)]))
    file = tmp_path / "a.parquet"
    pq.write_table(table, file, compression="zstd", use_dictionary=False, write_statistics=False)
    file.write_bytes(file.read_bytes().replace(varint(2**27), varint(MAX_PAGE_BYTES + 1), 1))
    with pytest.raises(hr.HeadraceError, match=r"a page of over 1\.0GB in column 'a'"):
        hr.Dataset(file, device=device).to_arrow()
