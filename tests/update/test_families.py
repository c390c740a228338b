"""What an update does to each family of models."""

import copy
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from sklearn.metrics import roc_auc_score

import headrace as hr
from headrace import ops
from headrace.recipes.retrieval.events import UserEventColumns
from headrace.recipes.retrieval.splits import Histories
from headrace.recipes.update import ranking
from headrace.recipes.update.step import Update
from tests.released import cases
from tests.update.logs import RECIPES, day, days, train, trained

pytestmark = pytest.mark.slow


def ids_of(recommender, column="item"):
    size = recommender.workflow.output_schema[column].cardinality
    return recommender.workflow.decode(column, range(size)).tolist()


def scores_of(recommender):
    found = recommender.predict(day(0))
    return found["score"] if "score" in found.column_names else pc.list_flatten(found["scores"])


def by_item(recommender, values):
    return {item: int(each) for item, each in zip(ids_of(recommender), values, strict=True) if item and each}


@pytest.mark.parametrize("kind", RECIPES)
def test_ids_stay_new_items_are_learnt_and_the_old_model_is_untouched(kind, device):
    old = trained(kind, device)
    weights, before = copy.deepcopy(old.model.state_dict()), scores_of(old)
    # Forty sessions make only a few steps an epoch, in which dropout's draws decide what is learnt.
    epochs = 8 if kind == "next-item" else None
    old.update(day(1), epochs=epochs).save("model")
    new = hr.Recommender.load("model", device=device).update(day(2), epochs=epochs)

    np.testing.assert_allclose(scores_of(old), before, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(old.model.state_dict(), weights, rtol=0, atol=0)
    assert ids_of(new)[: len(ids_of(old))] == ids_of(old)
    assert set(ids_of(new)) - set(ids_of(old)) == {f"{taste}{place}" for taste in "abcd" for place in (6, 7)}
    assert new.metrics["update"]["new_ids"]["item"] == 4
    assert "test" not in new.metrics
    assert new.provenance == old.provenance
    if kind in ("ranking", "multi-task"):
        fresh = day(2).filter(pc.match_substring_regex(day(2)["item"], "[67]"))
        assert roc_auc_score(fresh["click"], new.predict(fresh)["score"]) > 0.8
    else:
        found = new.predict(days(0, 1, 2), top_k=32 if kind == "popularity" else 12).to_pylist()
        assert np.mean([f"{'abcd'[int(row['user'][1:]) % 4]}6" in row["items"] for row in found]) > 0.6


@pytest.mark.parametrize("kind", ["popularity", "item-knn", "ease"])
def test_an_updated_baseline_equals_one_fit_on_everything(kind, device):
    new = trained(kind, device).update(day(1)).update(day(2))
    rows = new.workflow.transform(hr.Dataset(days(0, 1, 2), device=device))
    whole = type(new.model)(new.model.schema, **new.model.saved_arguments())
    hr.Trainer(whole, device=device).fit(rows)
    torch.testing.assert_close(new.model.state_dict(), whole.state_dict())


def test_each_event_and_each_user_of_an_item_is_counted_once(device):
    later = day(1, users=range(30, 60))
    both = pa.concat_tables([day(0), later]).to_pandas()
    new = trained("two-tower", device).update(later)
    assert by_item(new, new.model.items.popularity) == both.groupby("item").user.nunique().to_dict()
    assert int(new.model.items.users) == both.user.nunique()

    old = trained("next-item", device)
    new = old.update(later)
    gained = Counter(by_item(new, new.model.popularity)) - Counter(by_item(old, old.model.popularity))
    assert gained == Counter(later["item"].to_pylist())


def test_a_two_tower_models_trend_is_that_of_all_the_events(device):
    new = trained("two-tower", device).update(day(1))
    rows = new.workflow.transform(hr.Dataset(days(0, 1), device=device))
    expected = Histories.of(rows, UserEventColumns("user", "item", "time")).trend(len(new.model.items.trend))
    torch.testing.assert_close(new.model.items.trend.cpu(), expected)
    assert expected[ids_of(new).index("a6")] > 0.2


def test_normalisation_and_bins_stay_and_no_row_is_trained_with_its_own_label(device, monkeypatch):
    graph = (
        (["item"] >> ops.Categorify())
        + (["price"] >> ops.Normalize())
        + (["price"] >> ops.QuantileBins(4) >> ops.Rename(name="bin"))
        + (["user"] >> ops.TargetEncoding("click", kfold=1, p_smooth=0, out_col="rate"))
        + (["click"] >> ops.AddTags(["target"]))
    )
    workflow = hr.Workflow(graph).fit(day(0))
    old, seen = hr.Recommender(workflow, hr.models.DCN(workflow.output_schema).to(device)), []
    monkeypatch.setattr(
        Update, "fine_tune", lambda self, model, rows, **_: seen.append(rows.to_arrow()) or {}
    )
    new = old.update(day(1))

    before, after = (each.workflow.transform(day(1)) for each in (old, new))
    assert after.select(["price", "bin"]).equals(before.select(["price", "bin"]))
    for rows, past in ((seen[0], day(0)), (after, days(0, 1))):
        rates = past.to_pandas().groupby("user").click.mean()
        np.testing.assert_allclose(rows["rate"], rates[day(1)["user"].to_pylist()], rtol=1e-6)
    assert seen[0]["item"].equals(after["item"])


def test_growing_alone_changes_no_score(device, monkeypatch):
    monkeypatch.setattr(ranking, "train_ranker_on", lambda *arguments: {})
    old = trained("ranking", device)
    scores = (each.predict(day(1))["score"] for each in (old, old.update(day(1))))
    np.testing.assert_allclose(*scores, atol=1e-6)


def test_replay_keeps_what_the_new_rows_no_longer_show(device):
    old = trained("ranking", device)
    without = copy.copy(old)
    without.parts = {}
    all_clicks = day(1).set_column(4, "click", pa.array(np.ones(480, np.int8)))
    unclicked = day(0).filter(pc.field("click") == 0)
    kept, forgotten = (
        pc.mean(each.update(all_clicks, epochs=3).predict(unclicked)["score"]).as_py()
        for each in (old, without)
    )
    assert kept < 0.6 < 0.8 < forgotten


@pytest.mark.parametrize("kind", ["ranking", "next-item", "two-tower"])
def test_the_rows_trained_on_follow_the_new_ones_and_not_the_past(kind, monkeypatch):
    def count(self, model, rows, **_):
        items = rows.to_arrow()["item"]
        counts.append(len(items if kind == "ranking" else pc.list_flatten(items)))
        return {}

    counts = []
    monkeypatch.setattr(Update, "fine_tune", count)
    large = trained(kind, torch.device("cpu")).update(day(1, 50_000, range(1000)))
    large.update(day(2, 500, range(20)))
    # Their 20 users have about 1,200 earlier events.
    assert 1.5 * 500 < counts[1] < 6 * 500


def test_vocabularies_larger_than_the_budget_grow_on_disk(device):
    def visits(first):
        names = [f"visitor {number:040}" for number in range(first, first + 20_000)]
        return pa.table({"visitor": names, "click": np.arange(20_000) % 2})

    workflow = hr.Workflow((["visitor"] >> ops.Categorify()) + (["click"] >> ops.AddTags(["target"])))
    model = hr.models.DLRM(workflow.fit(visits(0)).output_schema, width=2, top_layers=[2])
    hr.Recommender(workflow, model).save("model")
    old = hr.Recommender.load("model", device=device, memory_limit="3MB")
    assert not any(state.is_in_memory for state in old.workflow._fitted.states.values())
    old.update(visits(15_000), memory_limit="3MB").save("model", overwrite=True)
    assert ids_of(hr.Recommender.load("model"), "visitor")[3:] == [
        f"visitor {number:040}" for number in range(35_000)
    ]


@pytest.mark.parametrize("kind", ["two-tower", "next-item", "ease"])
def test_new_rows_of_items_join_the_catalogue(kind, device):
    def items(places):
        names = [f"{taste}{place}" for taste in "abcd" for place in places]
        return pa.table(
            {"item": names, "shelf": [name[0] for name in names], "row": [f"row {name[1]}" for name in names]}
        )

    short = {} if kind == "ease" else {"epochs": 1}
    new = train(kind, day(0), device, items=items(range(6)), **short).update(day(1), items=items([6, 9]))
    offered = new.predict(day(1)[:1], top_k=99, where=[("shelf", "==", "b")])["items"][0].as_py()
    assert sorted(offered) == [f"b{place}" for place in (*range(7), 9)]
    if kind != "ease":
        encoder = new.catalogue.encoder.workflow
        rows = new.model.items.columns()["row"][ids_of(new).index("b9")]
        assert encoder.decode("row", [int(rows)]).tolist() == ["row 9"]


@pytest.mark.parametrize("name", ["ctr", "next-item", "dcn_plain", "transformer_with_all", "gru"])
def test_a_model_of_the_first_release_is_updated_and_recorded_from_then_on(name, device):
    folder = cases.RECOMMENDERS / name if name in cases.MODELS else cases.COMMANDS / name / "model"
    old, rows = hr.Recommender.load(folder, device=device), cases.events()
    rows = rows.set_column(1, "time", pc.add(rows["time"], 1000))
    rows = rows.set_column(2, "item", pc.replace_substring(rows["item"], "item3", "fresh"))
    old.update(rows).save("model")
    new = hr.Recommender.load("model", device=device)
    item = getattr(old.model, "item", "item")
    assert ids_of(new, item) == [*ids_of(old, item), "fresh"]
    assert not new.predict(rows).equals(old.predict(rows))
    with pytest.raises(hr.HeadraceError, match="already learnt"):
        new.update(rows)


def test_what_cannot_be_updated_is_refused_with_a_fix(device):
    ease = trained("ease", device)
    with pytest.raises(hr.HeadraceError, match="Leave out epochs="):
        ease.update(day(1), epochs=2)
    with pytest.raises(hr.HeadraceError, match=r"saved without them.*train retrieval"):
        hr.Recommender(ease.workflow, ease.model).update(day(1))
    with pytest.raises(hr.HeadraceError, match="not one of Headrace's models"):
        hr.Recommender(ease.workflow, torch.nn.Linear(1, 1)).update(day(1))
    ranker = trained("ranking", device)
    with pytest.raises(hr.HeadraceError, match="has no rows"):
        ranker.update(day(1)[:0])
    with pytest.raises(hr.HeadraceError, match=r"'click'.*the frame given as data"):
        ranker.update(day(1).drop_columns("click"))
    with pytest.raises(hr.HeadraceError, match="row 1 of the frame given as data"):
        ranker.update(day(1).set_column(4, "click", pa.array([2] * 480)))
    with pytest.raises(hr.HeadraceError, match="Leave out items=, or train again"):
        ranker.update(day(1), items=pa.table({"item": ["a1"]}))
