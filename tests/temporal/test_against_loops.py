"""Rolling, History and SinceLast against plain loops, in one pass, day by day and row by row."""

import pickle

import numpy as np
import pyarrow as pa
import pytest

import headrace as hr
from headrace import HeadraceError, Workflow
from tests.temporal.loops import assert_same, between, expected, graph, log


@pytest.mark.parametrize("seed", range(4))
def test_one_pass_equals_a_loop(seed, device):
    table, where = log(seed, text_keys=seed % 2, span=[120, 10][seed // 2]), [None, "real"][seed % 3 == 1]
    wanted, workflow = expected(table, where), Workflow(graph(where))
    dataset = hr.Dataset(table, device=device)
    assert_same(workflow.fit_transform(dataset).to_arrow(), wanted)
    assert_same(workflow.transform(dataset).to_arrow(), wanted)
    assert_same(workflow.transform(table, device=device), wanted)


def test_a_key_of_several_columns(device):
    table, by = log(0, rows=300, keys=2), ["user", "real"]
    found = Workflow(graph(by=by)).fit_transform(hr.Dataset(table, device=device)).to_arrow()
    assert_same(found, expected(table, by=by))


@pytest.mark.parametrize("seed", range(2))
def test_changing_later_rows_changes_no_earlier_features(seed, device):
    table, other = log(seed), log(seed + 100)
    _, is_early = between(table, 0, 60)
    is_cut = is_early | (table["time"].fill_null(0).to_numpy() == 60)
    changed = table
    for name in ("price", "item"):
        column = pa.compute.if_else(is_early, table[name], other[name])
        changed = changed.set_column(table.schema.get_field_index(name), name, column)
    before, after = (
        Workflow(graph()).fit_transform(hr.Dataset(each, device=device)).to_arrow()
        for each in (table, changed)
    )
    assert after.filter(is_cut).equals(before.filter(is_cut))
    assert not after.filter(~is_cut).equals(before.filter(~is_cut))


@pytest.mark.parametrize("seed", range(3))
def test_day_by_day_equals_one_pass(seed, device, tmp_path):
    table, where = (
        log(seed, rows=300, span=[200, 200, 8][seed], text_keys=seed == 1),
        [None, "real", None][seed],
    )
    wanted, day = expected(table, where), [50, 50, 2][seed]
    workflow = Workflow(graph(where)).fit(hr.Dataset(between(table, 0, day)[0], device=device))
    for start in (day, 2 * day, 3 * day):
        rows, chosen = between(table, start, start + day)
        dataset = hr.Dataset(rows, device=device)
        assert_same(workflow.transform(dataset).to_arrow(), wanted.filter(chosen))
        workflow.partial_fit(dataset).save(tmp_path / "workflow", overwrite=True)
        workflow = Workflow.load(tmp_path / "workflow")
        assert_same(workflow.transform(rows, device=device), wanted.filter(chosen))
    assert_same(pickle.loads(pickle.dumps(workflow)).transform(table), wanted)


def test_a_row_scored_later_gets_its_training_value(device):
    table = log(1, rows=300, span=200)
    past, _ = between(table, 0, 180)
    workflow = Workflow(graph()).fit(hr.Dataset(past, device=device))
    later = between(table, 180, 200)[0].select(["user", "time"])
    found = pa.concat_tables(
        workflow.transform(later.slice(row, 1), device=device) for row in range(len(later))
    )
    assert_same(found, expected(past, queries=later))


@pytest.mark.parametrize(
    "name", ["price_sum_40", "price_decayed_3", "item_count_7", "item_history", "since_last"]
)
def test_an_older_row_is_right_or_refused(name):
    table = log(2, rows=200, keys=2, span=200)
    name = name if name.endswith("history") else f"user_{name}"
    workflow, wanted = Workflow(graph()[name]).fit(table), expected(table).select([name])
    refusals = []
    for row in np.argsort(table["time"].fill_null(0).to_numpy())[np.r_[0:30, 100:110, 170:200]]:
        try:
            found = workflow.transform(table.slice(row, 1))
        except HeadraceError as error:
            refusals.append(str(error))
        else:
            assert_same(found, wanted.slice(row, 1))
    assert 10 <= len(refusals) < 68
    assert all("older than the saved state" in refusal for refusal in refusals)


def test_keep_all_scores_a_row_of_any_moment():
    table = log(2, rows=200, keys=2, span=200)
    workflow = Workflow(graph(keep_all=True)).fit(table)
    assert_same(workflow.transform(table.select(["user", "time"])), expected(table))
