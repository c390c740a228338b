"""`train_ranking` with a user, an item, and tables of them."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

import headrace as hr
from headrace.errors import HeadraceError
from tests.catalogue.test_text import folder  # noqa: F401

QUICK = {"epochs": 3, "search": False, "batch_size": 64}
COLOURS = ["red", "green", "blue"]


def shop(rows=3000, seed=0):
    """A click depends only on the user's taste and the item's colour, and most ids occur once."""
    random = np.random.default_rng(seed)
    colours, tastes = random.integers(3, size=(2, rows))
    user, item = random.integers(rows, size=(2, rows))
    log = pa.table(
        {
            "who": user,
            "what": [f"sku-{each}" for each in item],
            "price": random.random(rows),
            "click": (colours[item] == tastes[user]) ^ (random.random(rows) < 0.03),
        }
    )
    items = pa.table(
        {
            "what": [f"sku-{each}" for each in range(rows)],
            "colour": pa.array(COLOURS).take(colours),
            "price": random.integers(100, size=rows),
            "tags": ["new|sale", "old"] * (rows // 2),
            "picture": pa.array(random.random((rows, 3)).tolist()),
        }
    )
    return log, items, pa.table({"who": range(rows), "taste": pa.array(COLOURS).take(tastes)})


LOG, ITEMS, USERS = shop()
KEYS = {"label": "click", "user": "who", "item": "what"}


@pytest.fixture(scope="module")
def trained():
    tables = {"items": ITEMS, "users": USERS, "multi_valued": "tags", "ignore": ["who", "what"]}
    return hr.train_ranking(LOG, **KEYS, **tables, **QUICK | {"epochs": 8}, device="cpu")


def scores(recommender, rows):
    return recommender.predict(rows)["score"].to_numpy()


def test_the_model_learns_from_both_tables(trained):
    assert trained.metrics["test"]["auc"] > 0.9
    assert set(list(trained.metrics["importance"])[:2]) == {"colour", "taste"}
    assert trained.metrics["linear"]["test"]["auc"] < 0.65
    assert set(trained.model.schema.names) == {"price", "item_price", "colour", "tags", "picture", "taste"}
    assert trained.workflow.output_schema["tags"].cardinality == 3 + 3


def test_prediction_joins_the_saved_tables_as_training_did(trained, device, tmp_path):
    metrics = pytest.importorskip("sklearn.metrics")
    trained.save(tmp_path / "model")
    loaded, rows = hr.Recommender.load(tmp_path / "model", device=device), LOG.slice(2700)
    found = scores(loaded, rows.drop_columns("click"))
    assert metrics.log_loss(rows["click"], found) == pytest.approx(
        trained.metrics["test"]["logloss"], rel=1e-4
    )
    written = loaded.predict_to_parquet(hr.Dataset(rows), tmp_path / "scores").to_arrow()["score"]
    np.testing.assert_allclose(written, found, atol=1e-5)
    np.testing.assert_allclose(scores(loaded, rows.slice(7, 1).to_pylist()), found[7], atol=1e-5)


def test_a_new_or_changed_item_scores_as_an_old_one_with_its_features(trained, tmp_path):
    def of(recommender, item):
        return scores(recommender, {"who": list(range(20)), "what": [item] * 20, "price": [0.5] * 20})

    first, before = ITEMS.slice(0, 1).to_pylist()[0], of(trained, "sku-1")
    trained.with_items([first | {"what": "fresh"}, first | {"what": "sku-1"}]).save(tmp_path / "model")
    grown = hr.Recommender.load(tmp_path / "model", device="cpu")
    for item in ("fresh", "sku-1"):
        np.testing.assert_allclose(of(grown, item), of(trained, "sku-0"), atol=1e-6)
    np.testing.assert_array_equal(of(trained, "sku-1"), before)

    other = next(colour for colour in COLOURS if colour != first["colour"])
    assert (
        np.abs(
            of(grown.with_items({"what": ["fresh"], "colour": [other]}), "fresh") - of(grown, "fresh")
        ).max()
        > 0.3
    )
    with pytest.raises(HeadraceError, match=r"'colour'.*the new item 'bare'"):
        trained.with_items({"what": ["bare"]})


def test_the_command_reads_tables_from_text_files_and_repeats_from_its_config(headrace):
    for name, table in {
        "log": LOG.slice(0, 400),
        "items": ITEMS.drop_columns("picture"),
        "users": USERS,
    }.items():
        pyarrow.csv.write_csv(table, f"{name}.csv")
    flags = "--label click --user WHO --item what --items items.csv --users users.csv --epochs 1 --no-search"
    first = headrace(f"train ranking log.csv {flags} --continuous item_price --out first")
    assert first.status == 0, first.err
    assert "the user" in first.out
    assert headrace("train ranking --config first/run.toml --out second").status == 0
    one, other = (hr.Recommender.load(name, device="cpu") for name in ("first", "second"))
    assert "taste" in other.model.schema
    np.testing.assert_allclose(scores(one, LOG), scores(other, LOG), atol=1e-3)


def test_text_is_encoded_once_and_new_items_get_the_same_vectors(folder, tmp_path):  # noqa: F811
    items = pa.table({"what": ITEMS["what"], "title": ["big toys", None, "small books"] * 1000})
    arguments = {"items": items, "text": "title", "text_model": folder, "ignore": "what", "epochs": 1}
    hr.train_ranking(LOG.slice(0, 200), **KEYS, **arguments, out=tmp_path / "model")
    grown = hr.Recommender.load(tmp_path / "model").with_items({"what": ["new"], "title": ["small books"]})
    found = scores(grown, {"who": [1] * 3, "what": ["new", "sku-2", "sku-0"], "price": [0.5] * 3})
    assert found[0] == pytest.approx(found[1], abs=1e-5) != found[2]


def test_a_table_that_lacks_many_keys_is_warned_of(caplog):
    hr.train_ranking(LOG.slice(0, 300), **KEYS, users=USERS.slice(0, 1500), epochs=1, search=False)
    assert "has the 'who' of only" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"user": None, "users": USERS}, "users= needs the user of each row"),
        ({"item": None, "items": ITEMS}, "items= needs the item of each row"),
        ({"user": "whom"}, r"'whom'.*user= names it"),
        ({"user": "what"}, "'what' is given to both user= and item="),
        ({"item": "click"}, "'click' is given to both label= and item="),
        ({"time": "click"}, "'click' is given to both label= and time="),
        ({"time": "who"}, "'who' is given to both user= and time="),
        ({"time": "price", "weight": "price"}, "'price' is given to both weight= and time="),
        ({"continuous": "who"}, "'who' is given to both continuous= and user="),
        ({"users": USERS, "label": "taste"}, r"'taste'.*label= names it"),
        ({"items": ITEMS, "text": "colour", "multi_valued": "colour"}, "'colour' is given to both"),
        ({"items": ITEMS, "categorical": "colour", "ignore": "colour"}, "'colour' is given to both"),
        ({"users": USERS.drop_columns("who")}, r"'who'.*given as users, but user= names it"),
        ({"users": pa.concat_tables([USERS] * 2)}, "several rows for the user 0"),
        ({"users": pa.table({"who": [-1], "age": [3]})}, "No 'who' of the frame given as users occurs"),
        ({"label": "price"}, "The label 'price' must be 0 or 1.* in row 1 of"),
    ],
)
def test_bad_arguments_are_refused_before_training(arguments, message, monkeypatch):
    monkeypatch.setattr(hr.Trainer, "fit", None)
    with pytest.raises(HeadraceError, match=message):
        hr.train_ranking(LOG.slice(0, 100), **KEYS | arguments)
