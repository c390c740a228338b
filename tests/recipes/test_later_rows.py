"""`evaluate`, `update` and `predict` take later rows as training would have, or refuse them."""

from functools import cache

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import headrace as hr
from tests.update.logs import day

KEYS = {"user": "user", "item": "item", "time": "time", "label": "click", "epochs": 1, "device": "cpu"}


def with_column(rows, name, values):
    return rows.set_column(rows.column_names.index(name), name, values)


def log(number):
    """Its times are seconds since 1970, and its labels are yes and no."""
    rows = day(number, 120, range(10)).select(["user", "item", "time", "click"])
    rows = with_column(rows, "click", pc.if_else(pc.equal(rows["click"], 1), "yes", "no"))
    return with_column(rows, "time", rows["time"].cast(pa.int64()))


def with_timestamps(rows):
    return with_column(rows, "time", rows["time"].cast(pa.timestamp("s")).cast(pa.timestamp("us")))


@cache
def trained(kind):
    if kind == "two-stage":
        return hr.train_two_stage(log(0), **KEYS)
    return hr.train_ranking(log(0), valid=log(1), search=False, **KEYS)


@pytest.mark.parametrize("kind", ["ranking", "two-stage"])
def test_timestamps_are_not_taken_for_the_numbers_of_training(kind, headrace):
    model, later = trained(kind), with_timestamps(log(2))
    with pytest.raises(hr.HeadraceError, match=r"'time'.*int64"):
        model.update(later)
    with pytest.raises(hr.HeadraceError, match=r"'time'.*int64"):
        model.evaluate(later, history=with_timestamps(log(1)))
    model.save("model")
    pq.write_table(later, "later.parquet")
    status, _, said = headrace("predict model later.parquet --out scores")
    assert status == 2
    assert "'time'" in said


def test_a_time_type_that_the_run_named_is_applied_to_later_numbers():
    model = hr.train_two_stage(log(0), dtypes={"time": "timestamp[s]"}, **KEYS)
    later = with_timestamps(log(1))
    assert model.update(log(1)).predict(later) == model.update(later).predict(later)


def test_test_rows_need_the_kind_of_time_that_the_data_has():
    with pytest.raises(hr.HeadraceError, match=r"'time'.*int64"):
        hr.train_ranking(log(0), test=with_timestamps(log(1)), search=False, **KEYS)


def test_given_validation_rows_are_known_to_an_update():
    with pytest.raises(hr.HeadraceError, match="already learnt from the 120 rows"):
        trained("ranking").update(log(1))
    fresh = trained("ranking").update(pa.concat_tables(map(log, range(3))), skip_old=True)
    assert fresh.metrics["update"]["rows"] == 120


def test_rows_without_a_time_are_left_out_as_in_training(caplog):
    model, timeless = trained("ranking"), with_column(log(3), "time", pa.nulls(120, pa.int64()))
    mixed = pa.concat_tables([timeless[:7], log(2)])
    assert model.evaluate(mixed)["test"] == model.evaluate(log(2))["test"]
    assert "7 rows of the frame given as data lack 'time'" in caplog.text
    assert model.update(mixed).metrics["update"]["rows"] == 120
    with pytest.raises(hr.HeadraceError, match="'time' is empty in every row"):
        model.update(timeless)


@pytest.mark.parametrize("kind", ["ranking", "two-stage"])
def test_a_day_of_numbers_may_come_between_days_of_yes_and_no(kind):
    numbers = with_column(log(2), "click", pc.equal(log(2)["click"], "yes").cast(pa.int64()))
    found, expected = (trained(kind).update(rows).update(log(3)) for rows in (numbers, log(2)))
    assert found.predict(log(4)) == expected.predict(log(4))


def test_a_two_stage_model_needs_its_label_to_tell_targets():
    model, stars = trained("two-stage"), with_column(log(1), "click", day(1, 120)["stars"])
    with pytest.raises(hr.HeadraceError, match="no column 'click'"):
        model.evaluate(log(1).drop_columns("click"), history=log(0))
    with pytest.raises(hr.HeadraceError, match="'click' must be 0 or 1"):
        model.evaluate(stars, history=log(0))
    with pytest.raises(hr.HeadraceError, match="'click' must be 0 or 1"):
        model.update(stars)
