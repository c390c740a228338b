import json
import random
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest
import torch

import headrace as hr
from headrace.recipes.splits import Split
from headrace.recipes.time_split import split_at_time

HOURS = [datetime(2024, 5, 8, 21) + timedelta(hours=each) for each in range(6)]  # Midnight is the fourth.
IN_UTC = [each.replace(tzinfo=UTC) for each in HOURS]


def divided(times, moment, device="cpu"):
    rows = pa.table({"t": times, "row": range(len(times))})
    parts = split_at_time(Split(hr.Dataset(rows, device=device), "the log"), "t", moment)
    return [part.dataset.to_arrow()["row"].to_pylist() for part in parts[:2]]


@pytest.mark.parametrize(
    ("times", "moment", "before"),
    [
        (pa.array(HOURS, pa.timestamp("s")), "2024-05-09", 3),
        (pa.array(HOURS, pa.timestamp("ms")), "2024/5/9 1:00", 4),
        (pa.array(HOURS, pa.timestamp("ns")), "2024-05-09T00:00:00.000000001", 4),
        (pa.array(HOURS), "2024-05-09T00:00+02:00", 1),
        (pa.array(HOURS), date(2024, 5, 9), 3),
        (pa.array(IN_UTC, pa.timestamp("us", "Europe/Berlin")), "2024-05-09", 1),
        (pa.array(IN_UTC, pa.timestamp("us", "Europe/Berlin")), "2024-05-09 00:00 UTC", 3),
        (pa.array(IN_UTC), IN_UTC[2], 2),
        (pa.array([each.date() for each in HOURS]), "2024-05-08 12:00", 3),
        (pa.array([each.date() for each in HOURS], pa.date64()), "2024-05-09", 3),
        (pa.array([str(each) for each in HOURS]), "2024-05-09", 3),
        (pa.array([f"{each}+02:00" for each in HOURS]).dictionary_encode(), "2024-05-08T21:00Z", 2),
        (pa.array([2**60 + each for each in range(6)]), str(2**60 + 1), 1),
        (pa.array(range(6), pa.int8()), 2.5, 3),
        (pa.array([each / 10 for each in range(6)]), "0.3", 3),
        (pa.array([Decimal(each) / 10 for each in range(6)]), "3e-1", 3),
    ],
)
def test_the_cut_is_the_first_moment_that_is_tested(times, moment, before, device):
    with_null = pa.concat_arrays([times, pa.nulls(1, times.type)])
    assert divided(with_null, moment, device) == [list(range(before)), list(range(before, 6))]


@pytest.mark.parametrize(
    ("times", "moment", "message"),
    [
        (
            HOURS,
            "2024-05-01",
            "no rows to train on: 't' runs from 2024-05-08 21:00:00 to 2024-05-09 02:00:00",
        ),
        ([3.0, float("nan"), 9.0], 10**30, "no rows to test on: 't' runs from 3.0 to 9.0 in the log"),
        ([3, 9], "1970-01-02", "in seconds since 1970, that moment is 86400"),
        ([3, 9], "nan", "Give a number"),
        (HOURS, "1715000000", "Give a date or time such as"),
        (HOURS, "2024-13-01", "Give a date or time such as"),
        (pa.array([], pa.int64()), 3, "'t' is empty"),
        ([[1], [2]], 2, "cannot divide the rows by 't'"),
    ],
)
def test_a_cut_that_does_not_suit_the_data_is_refused(times, moment, message):
    with pytest.raises(hr.HeadraceError, match=message):
        divided(times, moment)


def events(seed):
    """The same up to the time 8, whatever the seed."""
    same, own = random.Random(0), random.Random(seed)
    rows = [(user, same.randrange(12), time) for user in range(30) for time in range(8)]
    rows += [(own.randrange(40), own.randrange(20), 8 + step) for step in range(60)]
    return pa.table(dict(zip(("who", "what", "when"), zip(*rows, strict=True), strict=True)))


@pytest.mark.parametrize(("train", "key"), [("train_retrieval", "user"), ("train_next_item", "session")])
def test_nothing_that_is_saved_depends_on_the_rows_after_the_cut(train, key, tmp_path):
    arguments = {key: "who", "item": "what", "time": "when", "split_at": 8, "epochs": 1, "device": "cpu"}
    first, second = (getattr(hr, train)(events(seed), width=8, **arguments) for seed in (1, 2))
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict())
    for name, each in (("first", first), ("second", second)):
        each.save(tmp_path / name)
    sums = [json.loads((tmp_path / name / "config.json").read_text()) for name in ("first", "second")]
    first_files, second_files = (each["checksums"]["files"] | {"weights.safetensors": ""} for each in sums)
    assert first_files == second_files
    assert first.metrics["test"] != second.metrics["test"]
    later = events(1).slice(240)["who"].to_pylist()
    can_be_tested = {user for user in later if user < 30 or (key == "session" and later.count(user) > 1)}
    assert first.metrics["test"]["rows"] == len(can_be_tested)


def test_split_at_needs_a_time_and_no_other_held_out_rows():
    with pytest.raises(hr.HeadraceError, match="Name its column with time="):
        hr.train_retrieval(events(1), user="who", item="what", split_at=8)
    with pytest.raises(hr.HeadraceError, match="split_at= and test= both"):
        hr.train_retrieval(events(1), user="who", item="what", time="when", split_at=8, test=events(2))
