"""Rows that were given before, or are too old, are refused, and new rows never are."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pytest
import torch

import headrace as hr
from headrace import ops
from headrace.recipes import ledger as ledgers
from headrace.recipes.ledger import Ledger
from headrace.recipes.past import first_ledger
from headrace.recipes.splits import Split
from headrace.recipes.update.repeats import only_new
from tests.update.logs import day, days, train, trained

pytestmark = pytest.mark.slow


def accepted(first, then, device, time=None, *, skip_old=False, force=False):
    """Those of the rows `then` that a model of the rows `first` would learn from."""
    workflow = hr.Workflow(first.column_names >> ops.AddTags(["any"])).fit(first)
    ledger = Ledger.from_arrow(first_ledger(workflow, [hr.Dataset(first, device=device)], time))
    rows = Split(hr.Dataset(then, device=device, memory_limit="1MB"), "today")
    return only_new(ledger, rows, skip_old=skip_old, force=force)[0].dataset.to_arrow()


def shuffled(rows):
    return rows.take(np.random.default_rng(0).permutation(len(rows)))


def in_days(rows):
    return rows.set_column(2, "time", rows["time"].cast(pa.date32()))


@pytest.mark.parametrize("time", ["time", None])
def test_the_same_rows_are_known_in_any_order_format_and_width(time, device):
    first = day(0).set_column(3, "price", day(0)["price"].cast(pa.float32()))
    first = first.set_column(2, "time", first["time"].cast(pa.timestamp("ns")))
    pyarrow.csv.write_csv(shuffled(day(0)), "copy.csv")
    with pytest.raises(hr.HeadraceError, match=r"already learnt from the 480 rows of today.*force=True"):
        accepted(first, "copy.csv", device, time)
    assert len(accepted(first, "copy.csv", device, time, force=True)) == 480


@pytest.mark.parametrize("columns", [["user", "item"], ["click", "stars"], day(0).column_names], ids=len)
def test_without_a_time_an_overlap_is_known_and_chance_is_not_taken_for_one(columns, device):
    first = day(0, 6000).select(columns)
    for number in range(1, 6):
        fresh = day(number, 3000).select(columns)
        assert accepted(first, fresh, device).equals(fresh)
    for old in (first[-150:], first[2000:2150], first):
        with pytest.raises(hr.HeadraceError, match="already learnt from some rows of today"):
            accepted(first, pa.concat_tables([fresh[:999], old, fresh[999:]]), device)


def test_a_shuffled_overlap_is_known_if_rows_never_recur_by_chance(device):
    with pytest.raises(hr.HeadraceError, match="already learnt from some rows"):
        accepted(day(0), shuffled(pa.concat_tables([day(0)[:60], day(1)])), device)


def test_older_rows_are_refused_with_their_number_and_can_be_left_out(device):
    both, latest = shuffled(pa.concat_tables([day(0)[-100:], day(1)])), day(0)["time"][-1].as_py()
    message = rf"99 of the 580 rows of today are older than {latest}.*{day(0)['time'][-100]}.*skip_old=True"
    with pytest.raises(hr.HeadraceError, match=message):
        accepted(day(0), both, device, "time")
    assert accepted(day(0), both, device, "time", skip_old=True).equals(
        both.filter(pc.field("time") > latest)
    )
    with pytest.raises(hr.HeadraceError, match="No row of today is newer"):
        accepted(day(1), day(0), device, "time", skip_old=True)
    with pytest.raises(hr.HeadraceError, match="trained without a time="):
        accepted(day(0), both, device, skip_old=True)


@pytest.mark.parametrize("max_ties", [10_000, 64])
def test_a_day_may_come_in_two_parts_but_not_twice(max_ties, device, monkeypatch):
    monkeypatch.setattr(ledgers, "MAX_TIES", max_ties)
    rows = in_days(days(0, 1, 2))
    morning, rest = rows[:720], pa.concat_tables([rows[719:720], rows[720:]])
    assert accepted(morning, rest, device, "time").equals(rest)
    with pytest.raises(hr.HeadraceError, match=r"that are from 2023-11-16.*were already given"):
        accepted(rows[:960], rows[480:], device, "time")
    assert accepted(rows[:960], rows[480:], device, "time", skip_old=True).equals(rows[960:])


def test_every_earlier_update_is_remembered_through_saving():
    trained("popularity", torch.device("cpu")).update(day(1)).update(day(2)).save("model")
    for number, occasion in enumerate(
        ["before its last 2 updates", "before its last update", "the last time"]
    ):
        with pytest.raises(hr.HeadraceError, match=occasion):
            hr.Recommender.load("model", device="cpu").update(day(number))


def test_times_that_restart_with_each_session_are_compared_within_it():
    def steps(number, users):
        rows = day(number, users=users).to_pandas()
        return rows.assign(time=rows.groupby("user").cumcount())

    old = train("next-item", steps(0, range(40)), epochs=1)
    assert old.update(steps(1, range(40, 80)), epochs=1).metrics["update"]["rows"] == 480
    with pytest.raises(hr.HeadraceError, match=r"5 values of 'user' have events older.*'u35'.*new ids"):
        old.update(steps(1, range(35, 80)))


def test_a_model_of_dates_is_updated_with_timestamps_and_dates():
    new = train("popularity", in_days(day(0))).update(day(1)).update(in_days(day(2)))
    assert len(new.parts["events"]) == 3 * 480
    with pytest.raises(hr.HeadraceError, match="480 of the 960 rows"):
        new.update(days(1, 3))
