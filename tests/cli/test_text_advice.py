"""The advice in each error and warning about text is followed to the letter, in Python and as flags."""

import ast
import json
import logging
import re
from pathlib import Path

import pytest

import headrace as hr

TITLES = 'n\tv\n1\t"Heroes\n2\tSingle 12"\n'
CASES = [
    # The file, which argument's advice is taken, and the first value and the type of `v` that result.
    ("n;v\n1;1,234\n", "decimal=','", 1.234, "double"),
    ("n;v\n1;1,234\n", "decimal='.'", 1234, "int64"),
    ("n;v\n1;1,234\n", "dtypes", "1,234", "string"),
    ("n;v\n1;0,5\n2;0.5\n", "dtypes", "0,5", "string"),
    ("n;v\n1;1.234.567\n2;12\n", "decimal", 1234567, "int64"),
    (f"n,v\n1,0.5\n2,{2**53 + 1}\n", "dtypes", 0.5, "double"),
    ("n,v\n1,01/02/2024\n", "day_first=True", "2024-02-01", "date32[day]"),
    ("n,v\n1,01/02/2024\n", "day_first=False", "2024-01-02", "date32[day]"),
    ("n,v\n1,2.5\n2,not known\n", "null_words", 2.5, "double"),
    ("n,v\n1,2.5\n2,--\n", "null_words", 2.5, "double"),
    ("n,v\n1,$2.5\n", "dtypes", "$2.5", "string"),
    (TITLES, "quote=''", '"Heroes', "string"),
    (TITLES, "quote='\"'", "Heroes\n2\tSingle 12", "string"),
    ('n\tv\n1\t"Heroes" live\n', "quote", '"Heroes" live', "string"),
    ('n,v\n1,"The \\"Best\\" Of"\n', "escape", 'The "Best" Of', "string"),
    ('n,v\n1,"12\\", vinyl"\n', "escape", '12", vinyl', "string"),
    ("n,v\n1,'x'\n", "quote", "x", "string"),
    ("n,v\n1,東京都\n2,大阪\n".encode("shift_jis"), "encoding", "東京都", "string"),
    ("n,v\n1,x\n".encode("utf-16-le"), "encoding", "x", "string"),
    ('{"v": 9.50}\n{"v": [1]}\n', "dtypes", "9.50", "string"),
    ('{"v": "12"}\n', "dtypes", 12, "int64"),
]
_ADVICE = r"""(\w+)=(\{.*?\}|\[.*?\]|'[^']*'|"[^"]*"|True|False) \((--[^)]*)\)"""


def advice_for(content, wanted, caplog):
    """The arguments and the flags that the message about the file gives."""
    Path("logs.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    try:
        with caplog.at_level(logging.WARNING, "headrace"):
            hr.Dataset("logs.csv", device="cpu").to_arrow()
        [message] = caplog.messages
    except hr.HeadraceError as error:
        message = str(error)
    caplog.clear()
    advice = next(each for each in re.finditer(_ADVICE, message) if each[0].startswith(wanted))
    return {advice[1]: ast.literal_eval(advice[2])}, advice[3]


@pytest.mark.parametrize(("content", "wanted", "value", "dtype"), CASES)
def test_advice_works(headrace, caplog, content, wanted, value, dtype):
    arguments, flags = advice_for(content, wanted, caplog)
    column = hr.Dataset("logs.csv", device="cpu", **arguments).to_arrow()["v"]
    assert (str(column[0].as_py()), str(column.type)) == (str(value), dtype)
    assert not caplog.text

    outcome = headrace(f"inspect logs.csv --json {flags}")
    found = json.loads(outcome.out)
    assert (found["rows"], found["columns"][-1]["type"]) == (len(column), dtype)
    assert "logs.csv" not in outcome.err


def test_the_flag_for_types_takes_any_names_and_may_be_repeated(headrace):
    Path("logs.csv").write_text("a,b;c=d;e\n1;2;3\n")
    outcome = headrace("inspect logs.csv --json --sep ';' --dtypes a,b=string,c=d=int8 --dtypes e=float32")
    assert [column["type"] for column in json.loads(outcome.out)["columns"]] == ["string", "int8", "float"]
    assert "--dtypes takes pairs" in headrace("inspect logs.csv --dtypes e").err
