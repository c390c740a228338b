from datetime import date, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace.recipes.next_item.columns import EventColumns
from headrace.recipes.next_item.splits import split_by_events, split_by_time
from headrace.recipes.splits import Split

TIMED = EventColumns("s", "i", ["t"])


def part(columns, device, name="events"):
    return Split(hr.Dataset(pa.table(columns), device=device), name)


def spelled(dataset, workflow):
    """The items of each session as one word, with ? for an unknown one."""
    rows = dataset.select(["s", "i"]).to_arrow().to_pylist()
    return {row["s"]: "".join(item or "?" for item in workflow.decode("i", row["i"])) for row in rows}


def events_of(**sessions):
    pairs = [(session, item) for session, items in sessions.items() for item in items]
    return {"s": [session for session, _ in pairs], "i": [item for _, item in pairs]}


def test_leave_one_out_equals_pandas_on_sessions_spread_over_files(device, tmp_path):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"s": random.integers(150, size=600), "t": random.integers(4, size=600)})
    frame["i"] = random.choice([*"abcdefghij"], 600)
    for index in range(3):
        pq.write_table(pa.Table.from_pandas(frame[index * 200 :][:200]), tmp_path / f"{index}.parquet")
    splits = split_by_events(Split(hr.Dataset(tmp_path, device=device), "events"), TIMED)

    words = frame.sort_values("t", kind="stable").groupby("s")["i"].agg("".join).to_dict()
    long = {session: word for session, word in words.items() if len(word) >= 3}
    assert 0 < len(long) < len(words)
    workflow = splits.features.workflow
    assert spelled(splits.train, workflow) == words | {session: word[:-2] for session, word in long.items()}
    assert spelled(splits.valid, workflow) == {session: word[:-1] for session, word in long.items()}
    assert spelled(splits.test, workflow) == long


def test_held_out_events_add_their_items_and_change_nothing_else(device):
    columns = EventColumns("s", "i", features=["price", "shop"], context=["tags"])
    events = events_of(p="bbazy", q="bzz", r="c") | {
        "price": [1.0, 2.0, 3.0, 90.0, 90.0, 4.0, 90.0, 90.0, 5.0],
        "shop": [*"uuuvvuvvu"],
        "tags": [["k", "l"]] * 5 + [["l"]] * 3 + [None],
    }
    splits = split_by_events(part(events, device), columns)
    workflow = splits.features.workflow
    assert workflow.decode("i", [3, 4, 5, 6, 7]).tolist() == [*"bacyz"], "by training count, then by value"
    train, test = splits.train.to_arrow().to_pydict(), splits.test.to_arrow().to_pydict()
    assert np.concatenate(train["price"]) == pytest.approx((np.arange(1, 6) - 3) / np.sqrt(2.5))
    assert test["shop"] == [[3, 3, 3, 2, 2], [3, 2, 2]]
    assert train["tags"] == [[4, 3], [3], None]


@pytest.mark.parametrize(
    ("given", "train", "valid", "test"),
    [
        (["valid"], {"p": "abc", "q": "ab"}, {"x": "b?"}, {"p": "abcd"}),
        (["test"], {"p": "abc", "q": "ab"}, {"p": "abcd"}, {"x": "b?"}),
        (["valid", "test"], {"p": "abcd", "q": "ab"}, {"x": "b?"}, {"x": "b?"}),
    ],
)
def test_a_given_file_takes_the_place_of_a_held_out_event(device, given, train, valid, test):
    other = part(events_of(x="bz", y="a"), device)
    data = part(events_of(p="abcd", q="ab"), device)
    splits = split_by_events(data, EventColumns("s", "i"), **dict.fromkeys(given, other))
    found = [spelled(each, splits.features.workflow) for each in (splits.train, splits.valid, splits.test)]
    assert found == [train, valid, test]


def test_incomplete_events_are_left_out_with_a_warning(device, caplog):
    events = {"s": [1, 1, 1, 1, 1, None], "i": [*"abcd", None, "e"], "t": [3.0, 2.0, 1.0, np.nan, 5.0, 6.0]}
    splits = split_by_events(part(events, device), TIMED)
    assert spelled(splits.test, splits.features.workflow) == {1: "cba"}
    assert "3 events of events lack 's' or 'i' or 't'" in caplog.text


@pytest.mark.parametrize(
    ("time", "length", "starts"),
    [
        (lambda day: date(2024, 5, day), "1d", ["2024-05-01", "2024-05-02", "2024-05-05"]),
        (lambda day: datetime(2024, 5, day, 9), "24h", ["2024-05-01", "2024-05-02", "2024-05-05"]),
        (lambda day: 100 * day + 7, "100", ["100", "200", "500"]),
        (lambda day: day / 2 + 0.1, "0.5", ["0.5", "1", "2.5"]),
    ],
)
def test_a_session_is_cut_at_the_end_of_a_window(device, time, length, starts):
    events = events_of(p="abxy", q="cd", r="ab", lone="g", u="hi")
    events["t"] = [time(day) for day in (2, 1, 1, 3, 2, 2, 5, 5, 3, 1, 1)]
    windows = split_by_time(part(events, device), TIMED, length)
    found = {start: spelled(each, windows.features.workflow) for start, each in windows.windows.items()}
    assert found == dict(zip(starts, [{"p": "bx", "u": "hi"}, {"q": "cd"}, {"r": "ab"}], strict=True))
