import datetime
import math
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace.recipes.checks import check_times
from headrace.recipes.splits import Split

ROWS = 60
NEXT_ITEM = "train next-item events.parquet --session s --item i --width 8 --epochs 1 --out run"


def replaced(values, row, value):
    return [*values[:row], value, *values[row + 1 :]]


def logs_with(**columns):
    return pa.table({"shop": ["a", "b", "c"] * (ROWS // 3), "click": [0, 1] * (ROWS // 2), **columns})


def events_with(**columns):
    return pa.table({"s": np.arange(ROWS) // 5, "i": np.arange(ROWS) % 7, **columns})


def warnings_of_training(data, caplog, device, **arguments):
    hr.train_ranking(data, label="click", epochs=1, device=device, **arguments)
    return caplog.messages


PRICES = [row + 0.5 for row in range(ROWS)]
DAYS = [datetime.date(2024, 1, 1) + datetime.timedelta(row) for row in range(ROWS)]


@pytest.mark.parametrize(("row", "value"), [(3, 1e300), (50, math.inf), (59, -1e39)])
def test_a_huge_feature_is_named_in_any_split_and_the_advice_works(headrace, row, value):
    pq.write_table(logs_with(price=replaced(PRICES, row, value)), "logs.parquet")
    line = "train ranking logs.parquet --label click --epochs 1 --out run"
    status, out, err = headrace(line)
    assert (status, out) == (2, "")
    assert f"'price' is {value:g} in row {row + 1} of logs.parquet" in err
    assert "--ignore" in err
    assert headrace(f"{line} --ignore price").status == 0


@pytest.mark.parametrize(
    ("flag", "file"), [("features", "events"), ("context", "events"), ("features", "test")]
)
def test_a_huge_feature_of_events_is_named(headrace, flag, file):
    for name in ("events", "test"):
        pq.write_table(
            events_with(price=replaced(PRICES, 9, math.inf if name == file else None)), f"{name}.parquet"
        )
    err = headrace(f"{NEXT_ITEM} --{flag} price --test test.parquet").err
    assert f"'price' is inf in row 10 of {file}.parquet" in err
    assert f"out of --{flag}" in err


@pytest.mark.parametrize(
    ("values", "shown"),
    [
        (replaced([None, *[[0.5, 1.0]] * 6], 4, [0.5, math.inf]), "inf"),
        (replaced([[0.5, 1.0]] * 7, 4, [-1e25, 0.0]), "-1e+25"),
        (replaced(PRICES[:7], 4, 1e300), "1e+300"),
    ],
)
def test_a_huge_value_in_the_item_table_is_named_and_the_advice_works(headrace, values, shown):
    pq.write_table(events_with(), "events.parquet")
    pq.write_table(pa.table({"i": range(7), "kind": [*"abababa"], "x": values}), "items.parquet")
    err = headrace(f"{NEXT_ITEM} --items items.parquet").err
    assert f"'x' of items.parquet has {shown} for the item 4" in err
    assert "--ignore" in err
    assert headrace(f"{NEXT_ITEM} --items items.parquet --ignore x").status == 0


@pytest.mark.parametrize(
    ("usual", "odd", "message"),
    [
        ("2024-05-09 13:00:00", "soon", "'soon' in events is neither a number nor a date"),
        ("1715259600", "n/a?", r"'n/a\?' in events is neither a number nor a date"),
        ("2024-05-09", "0000-00-00", "'0000-00-00' would not sort"),
        ("2024-05-09 13:00", "2024-05-09 01:00 PM", "'2024-05-09 01:00 PM' would not sort"),
        ("2024-05-09 13:00", "2024-05-09T09:00", "'2024-05-09T09:00' would not sort"),
        ("2024-10-27T02:30:00+02:00", "2024-10-27T02:10:00+01:00", r"\+01:00' would not sort"),
        ("2024-05-09T13:00:00Z", "2024-05-09T13:00:00.5Z", "00.5Z' would not sort"),
        ("9", "10", "'9' would not sort"),
        ("14/03/2024", "01/04/2024", "'14/03/2024' would not sort"),
    ],
)
def test_times_that_are_text_are_refused_by_their_first_odd_value(device, usual, odd, message):
    times = hr.Dataset(pa.table({"t": [None, *[usual] * 3000, odd, usual]}), device=device)
    with pytest.raises(hr.HeadraceError, match=f"time= names 't'.*{message}"):
        check_times(Split(times, "events"), "t")


def test_times_whose_text_sorts_by_time_order_a_session(device):
    times = ["2024-05-09 13:00:00.5", "2024-05-10", "2024-05-09 13:00:00", "2024-05-09", None]
    events = events_with(t=times * (ROWS // 5))
    trained = hr.train_next_item(events, session="s", item="i", time="t", width=8, epochs=1, device=device)
    assert trained.workflow.decode("i", trained.workflow.transform(events)["i"][0].as_py()).tolist() == [
        3,
        2,
        0,
        1,
    ]


def test_a_stray_word_in_a_file_of_times_is_named(headrace):
    pyarrow.csv.write_csv(events_with(t=replaced(list(map(str, range(ROWS))), 40, "later")), "events.csv")
    err = headrace("train next-item events.csv --session s --item i --time t --out run").err
    assert "--time names 't', but 'later' in events.csv" in err


@pytest.mark.parametrize(
    ("values", "stray"),
    [
        (replaced(list(map(str, PRICES)), 7, "about 12.5"), "about 12.5"),
        (replaced(list(map(str, range(ROWS))), 58, "unknown"), "unknown"),
        (replaced(list(map(str, PRICES)), 2, "1 299,99"), "1 299,99"),
        ([f"${price}" for price in PRICES], "$0.5"),
        (replaced(list(map(str, DAYS)), 20, "never"), "never"),
    ],
)
def test_a_feature_that_stray_values_make_text_is_warned_of(device, caplog, values, stray):
    (warning,) = warnings_of_training(logs_with(x=values), caplog, device)
    assert "'x' looks like numbers or dates" in warning
    assert repr(stray) in warning


def test_codes_and_named_roles_get_no_warning(device, caplog):
    codes = replaced(list(map(str, range(ROWS))), 5, "C536379")
    logs = logs_with(invoice_id=codes, size=codes, postal=[f"{row:05d}" for row in range(ROWS)], day=DAYS)
    assert warnings_of_training(logs, caplog, device, categorical="size", ignore="day") == []


def test_columns_that_are_left_out_unasked_are_warned_of(device, caplog):
    (warning,) = warnings_of_training(logs_with(day=DAYS, nothing=[None] * ROWS), caplog, device)
    assert (
        "left out of the features: 'day' (the model cannot read this type), 'nothing' (always empty)"
        in warning
    )
    items = pa.table({"i": range(7), "kind": [*"abababa"], "added": DAYS[:7]})
    hr.train_next_item(events_with(), session="s", item="i", items=items, width=8, epochs=1, device=device)
    assert "left out of the features: 'added'" in caplog.messages[1]


@pytest.mark.parametrize("order", [np.arange(ROWS)[::-1], np.random.default_rng(0).permutation(ROWS)])
def test_rows_that_are_not_in_order_of_time_are_warned_of(device, caplog, order):
    (warning,) = warnings_of_training(logs_with(day=DAYS).take(order), caplog, device, ignore="day")
    assert "By 'day', some training rows are later than the test rows" in warning


def test_a_test_file_inside_the_training_folder_is_warned_of(device, caplog):
    Path("logs").mkdir()
    for name in ("old", "new"):
        pq.write_table(logs_with(), f"logs/{name}.parquet")
    (warning,) = warnings_of_training("logs", caplog, device, test="logs/new.parquet")
    assert "new.parquet is part of both the training data and test=" in warning


def test_times_in_seconds_that_are_out_of_order_are_warned_of(device, caplog):
    seconds = 1_700_000_000 + np.arange(ROWS)
    assert warnings_of_training(logs_with(timestamp=seconds), caplog, device) == []
    (warning,) = warnings_of_training(logs_with(timestamp=seconds[::-1]), caplog, device)
    assert "By 'timestamp', some training rows are later" in warning


@pytest.mark.parametrize("name", ["index", "Unnamed: 0"])
def test_an_index_that_has_become_a_column_is_warned_of(device, caplog, name):
    logs = logs_with(**{name: np.arange(ROWS)})
    assert warnings_of_training(logs, caplog, device, continuous=[name]) == []
    (warning,) = warnings_of_training(logs, caplog, device)
    assert f"{name!r} looks like a frame's index" in warning
