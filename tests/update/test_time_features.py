"""Day by day, `headrace update` gives a ranking model the features of one pass over all the days."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pytest

import headrace as hr
from headrace.dataset import dataset_of, lazy_table_of
from headrace.ops.temporal.past import Past
from headrace.recipes.update import ranking
from headrace.workflow.fitting import fit_states
from headrace.workflow.stages import Stages
from tests.update.logs import day, days

pytestmark = pytest.mark.slow

UNSEEN = 2
KEYS = "--user user --item item --time time --epochs 1 --no-search"


@pytest.fixture
def trained_on(monkeypatch):
    """The encoded new rows of each update."""
    found, train = [], ranking.train_ranker_on

    def noting(model, rows, kept, new):
        found.append(rows.to_arrow())
        return train(model, rows, kept, new)

    monkeypatch.setattr(ranking, "train_ranker_on", noting)
    return found


def in_hours(rows):
    return rows.set_column(2, "time", pc.floor_temporal(rows["time"], unit="hour"))


def assert_alike(found, expected):
    for name in found.column_names:
        if pa.types.is_floating(found[name].type):
            np.testing.assert_allclose(found[name], expected[name], rtol=1e-5, atol=1e-5, err_msg=name)
            continue
        ours, theirs = (each[name].combine_chunks() for each in (found, expected))
        if name == "item_history":
            assert ours.value_lengths().equals(theirs.value_lengths())
            ours, theirs = ours.flatten(), theirs.flatten()
        # An item that had come only once so far had no id yet.
        different = ours.filter(pc.not_equal(ours, theirs)).to_pylist()
        assert set(different) <= {UNSEEN}, name
        assert len(different) <= 0.03 * len(ours), name


@pytest.mark.parametrize("seed", [0, 1])
def test_updates_give_the_features_of_one_pass(seed, headrace, trained_on, monkeypatch):
    if seed:  # The saved state then holds only what the windows need.
        monkeypatch.setattr(ranking, "MAX_EVENTS_KEPT_WHOLE", 0)
    log, random = in_hours(days(0, 1, 2, 3)).drop_columns("stars"), np.random.default_rng(seed)
    # The cuts fall among equal times, and each file's rows are out of order.
    cuts = [960, *sorted(random.integers(1100, 1700, 2)), 1900]
    parts = [log[start:stop] for start, stop in zip([0, *cuts], cuts, strict=False)]
    parts[1:] = [part.sort_by([("time", "descending")]) for part in parts[1:]]
    for number, part in enumerate(parts):
        pyarrow.csv.write_csv(part, f"{number}.csv")
    assert headrace(f"train ranking 0.csv --label click {KEYS} --out model").status == 0
    first = hr.Recommender.load("model", device="cpu").workflow
    for number in (1, 2, 3):
        assert headrace(f"update model {number}.csv --out model").status == 0

    last, probe = hr.Recommender.load("model", device="cpu").workflow, log[1900:].drop_columns("click")
    everything = pa.concat_tables([*parts, probe], promote_options="default")
    # The graph's own fit on everything, with the ids and the normalisation that the model knows.
    fitted = first._fitted
    frozen = {key: state for key, state in last._fitted.states.items() if not isinstance(state, Past)}
    stages = Stages(fitted.as_fitted(lazy_table_of(hr.Dataset(everything, device="cpu"))))
    plan = fit_states(fitted.graph, fitted.inputs, stages, frozen, {})[1]
    one_pass = dataset_of(stages.outputs(plan, plan.output_schema)).to_arrow()

    assert_alike(pa.concat_tables(trained_on), one_pass[960:1900])
    assert_alike(last.transform(probe), one_pass[1900:])
    assert_alike(first.transform(parts[0]), one_pass[:960])

    events = everything.to_pandas()
    name = next(each for each in one_pass.column_names if each.startswith("user_click_count_"))
    window = name.rpartition("_")[2]
    span = np.timedelta64(int(window[:-1]), {"d": "D", "h": "h", "m": "m"}[window[-1]])
    counts = [
        ((events.user == row.user) & events.time.between(row.time - span, row.time, "left")).sum()
        for row in events[960:1900].itertuples()
    ]
    learnt = pa.concat_tables(trained_on)[name]
    assert np.corrcoef(np.log1p(counts), learnt)[0, 1] == pytest.approx(1, abs=1e-6)


def test_negatives_are_drawn_again_and_new_items_join_the_table(headrace, trained_on):
    def write(number):
        pyarrow.csv.write_csv(day(number).select(["user", "item", "time"]), f"{number}.csv")
        items = sorted(set(day(number)["item"].to_pylist()))
        pyarrow.csv.write_csv(
            pa.table({"item": items, "place": [f"p{each[1]}" for each in items]}), "items.csv"
        )

    write(0)
    assert headrace(f"train ranking 0.csv --negatives 3 --items items.csv {KEYS} --out model").status == 0
    write(1)
    assert headrace("update model 1.csv --items items.csv --out model").status == 0
    assert "already learnt" in headrace("update model 1.csv --out model").err

    (rows,), workflow = trained_on, hr.Recommender.load("model", device="cpu").workflow
    assert rows["headrace_event"].to_pylist() == [True, False, False, False] * 480
    items, places = (workflow.decode(name, rows[name].to_numpy()) for name in ("item", "place"))
    assert [f"p{each[1]}" for each in items] == places.tolist()
    assert {"a6", "d6"} <= set(items[1::4])
