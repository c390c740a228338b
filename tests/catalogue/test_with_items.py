import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

import headrace as hr
from headrace import ops
from tests.catalogue.shop import (
    COLD,
    EVENTS,
    FAMILIES,
    ITEMS,
    ROWS,
    WITH_VECTORS,
    assert_best,
    scores_by_item,
    train,
    trained,
    vectors_by_item,
)

CPU = torch.device("cpu")
SAMPLE = Path(__file__).parents[1] / "samples" / "catalogue_v1"
BY_ID = {row["item_id"]: row for row in ITEMS.to_pylist()}
NEW = BY_ID[COLD[0]] | {"item_id": "arrival", "stock": 77}


def row_of(recommender, item):
    (row,) = (row for row in recommender.catalogue.rows.to_pylist() if row["item_id"] == item)
    return row


@pytest.mark.parametrize("family", FAMILIES)
def test_a_new_item_can_be_recommended_and_nothing_else_changes(family, device, tmp_path):
    original = trained(family, device)
    before, cardinality = (
        original.predict(ROWS, top_k=1000),
        original.workflow.output_schema["item_id"].cardinality,
    )
    with ThreadPoolExecutor(3) as pool:
        meanwhile = [pool.submit(original.predict, ROWS, top_k=1000) for _ in range(2)]
        grown = original.with_items([NEW])
    # A GPU rounds otherwise once it replays a graph.
    for found in (*(each.result() for each in meanwhile), original.predict(ROWS, top_k=1000)):
        assert_best(found, scores_by_item(before), 1000)
    assert original.catalogue.rows == ITEMS
    assert grown.catalogue.rows.to_pylist() == [*ITEMS.to_pylist(), NEW]
    ids = np.arange(3, cardinality)
    assert grown.workflow.decode("item_id", ids).tolist() == original.workflow.decode("item_id", ids).tolist()
    assert_best(grown.predict(ROWS, top_k=1000, block=["arrival"]), scores_by_item(before), 1000)

    grown.save(tmp_path / "model")
    grown.save(tmp_path / "model", overwrite=True)
    loaded = hr.Recommender.load((tmp_path / "model").rename(tmp_path / "moved"), device=device)
    for each in (grown, loaded, pickle.loads(pickle.dumps(grown))):
        assert each.predict(ROWS, where=[("stock", "=", 77)])["items"].to_pylist() == [["arrival"]] * 13
        assert_best(each.predict(ROWS), scores_by_item(grown.predict(ROWS, top_k=1000)), 10)
    again = loaded.with_items([NEW | {"item_id": "later"}]).predict(ROWS, allow=["later", "arrival"])
    assert [first == pytest.approx(second, abs=1e-5) for first, second in again["scores"].to_pylist()] == [
        True
    ] * 13


@pytest.mark.parametrize("family", WITH_VECTORS)
def test_an_item_without_events_is_known_by_its_features_alone(family, device):
    original, other = trained(family, device), BY_ID[COLD[-1]]
    rows = [
        NEW,
        other | {"item_id": COLD[1]},
        NEW | {"item_id": "twice", "tags": "|".join([NEW["tags"]] * 2)},
    ]
    before, after = vectors_by_item(original), vectors_by_item(original.with_items(rows))
    for item, like in {"arrival": COLD[0], "twice": COLD[0], COLD[1]: COLD[-1], "toys-1": "toys-1"}.items():
        np.testing.assert_allclose(after[item], before[like], atol=1e-5)
    assert not np.allclose(before[COLD[1]], before[COLD[-1]], atol=1e-3)


@pytest.mark.parametrize("family", WITH_VECTORS)
def test_a_value_that_training_never_met_adds_nothing(family, device):
    departments = {"unseen": "boats", "null": None, "known": "toys"}
    rows = [NEW | {"item_id": item, "department": value} for item, value in departments.items()]
    vectors = vectors_by_item(trained(family, device).with_items(rows))
    np.testing.assert_allclose(vectors["unseen"], vectors["null"], atol=1e-6)
    assert not np.allclose(vectors["unseen"], vectors["known"], atol=1e-3)


def test_a_known_item_keeps_the_columns_that_are_not_given(device, caplog):
    original = trained("two-tower", device)
    changed = original.with_items(
        {"item_id": ["toys-1", "toys-2"], "stock": [2.5, None], "sale": [True, False]}
    )
    assert row_of(changed, "toys-1") == BY_ID["toys-1"] | {"stock": 2.5, "sale": True}
    assert row_of(changed, "toys-3") == BY_ID["toys-3"] | {"sale": None}
    assert "The catalogue gains 'sale'" in caplog.text
    assert changed.item_vectors() == original.item_vectors()
    assert changed.predict(ROWS, where=[("sale", "=", True)])["items"][0].as_py() == ["toys-1"]
    assert original.with_items(ITEMS.slice(0, 0)).predict(ROWS) == original.predict(ROWS)


def test_values_are_brought_to_the_catalogues_types():
    original = trained("two-tower", CPU)
    as_text = NEW | {"price": str(NEW["price"]), "new": str(NEW["new"]), "tags": NEW["tags"].split("|")}
    frame = pa.Table.from_pylist([as_text]).to_pandas().astype({"department": "category"})
    assert row_of(original.with_items(frame), "arrival") == NEW
    numbered = original.with_items(hr.Dataset(pa.Table.from_pylist([NEW | {"item_id": 5}]), device="cpu"))
    assert numbered.predict(ROWS, allow=[5])["items"][0].as_py() == ["5"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([{"item_id": "arrival", "price": 3.0, "tags": "a1"}], "no column 'department'.*new item 'arrival'"),
        ([{"item": "arrival"}], "no column 'item_id'"),
        ([NEW, NEW], "several rows for the item 'arrival'"),
        ([NEW | {"item_id": None}], "no 'item_id' in 1 of its rows"),
        ([NEW | {"item_id": 1.5}], "'item_id' as string"),
        ([NEW | {"price": "cheap"}], "'price' as double"),
        ([NEW | {"price": float("inf")}], "'price' .* has inf for the item 'arrival'"),
        ("items.csv", r"hr.Dataset\(path\)"),
    ],
)
def test_bad_rows_are_refused_by_name(table, message):
    with pytest.raises(hr.HeadraceError, match=message):
        trained("two-tower", CPU).with_items(table)


@pytest.mark.parametrize("dtype", [pa.list_(pa.float32(), 2), pa.list_(pa.float64())])
def test_pretrained_vectors_keep_their_length_and_any_type_is_saved(dtype, tmp_path):
    images = pa.array([None if n == 3 else [n % 5, n % 2] for n in range(len(ITEMS))], dtype)
    items = pa.table({"item_id": ITEMS["item_id"], "image": images, "size": [{"cm": 3}] * len(ITEMS)})
    train("two-tower", CPU, items=items, out=tmp_path / "model")
    original = hr.Recommender.load(tmp_path / "model", device="cpu")
    assert original.catalogue.rows == items
    like = items["image"][items["item_id"].to_pylist().index(COLD[0])].as_py()
    grown = original.with_items([{"item_id": "a", "image": like}]).with_items(
        [{"item_id": "b", "image": None}]
    )
    vectors = vectors_by_item(grown)
    np.testing.assert_allclose(vectors["a"], vectors[COLD[0]], atol=1e-5)
    assert np.isfinite(vectors["b"]).all()
    with pytest.raises(hr.HeadraceError, match="'image'"):
        original.with_items([{"item_id": "c", "image": [1.0, 2.0, 3.0]}])
    with pytest.raises(hr.HeadraceError, match=r"'image'.*only single values"):
        original.predict(ROWS, where=[("image", "=", 1)])


@pytest.mark.parametrize("family", [*WITH_VECTORS, "item-knn"])
def test_without_features_a_new_item_can_be_filtered_on_but_comes_last(family, device, caplog):
    original = train(family, device)
    grown = original.with_items({"item_id": ["a", "b", "toys-1"], "sale": [True, True, False]})
    assert "knows nothing of the 2 new ones" in caplog.text
    assert grown.predict(ROWS, where=[("sale", "=", True)])["items"].to_pylist() == [["a", "b"]] * 13
    for items in grown.predict(ROWS, top_k=1000)["items"].to_pylist():
        assert not {"a", "b"} & set(items[:100])


def test_a_model_whose_features_have_no_catalogue_is_refused():
    original = trained("next-item", CPU)
    with pytest.raises(hr.HeadraceError, match="without the catalogue that encodes them"):
        hr.Recommender(original.workflow, original.model).with_items([NEW])


def test_an_item_that_was_too_rare_gets_an_id_and_keeps_it():
    sessions = pa.table({"item": [["a", "b", "rare"], ["a", "b"]]})
    workflow = hr.Workflow(["item"] >> ops.Categorify(freq_threshold=2)).fit(sessions)
    grown = hr.Recommender(workflow, hr.models.NextItem(workflow.output_schema, width=8)).with_items(
        {"item": ["rare"]}
    )
    grown.workflow.partial_fit(pa.table({"item": [["rare", "rare", "c", "c"]]}))
    assert grown.workflow.decode("item", range(3, 7)).tolist() == ["a", "b", "rare", "c"]
    assert (workflow.output_schema["item"].cardinality, grown.workflow.output_schema["item"].cardinality) == (
        5,
        7,
    )


@pytest.mark.parametrize("file", ["catalogue.json", "items.arrow", "workflow/state-0.parquet"])
@pytest.mark.parametrize("fate", ["changed", "removed"])
def test_a_damaged_catalogue_is_refused_with_the_name_of_its_file(file, fate, tmp_path):
    damaged = shutil.copytree(SAMPLE / "model", tmp_path / "model") / "catalogue" / file
    content = damaged.read_bytes()
    damaged.unlink()
    if fate == "changed":
        damaged.write_bytes(
            content.replace(b"tags", b"tugs") if file.endswith("json") else content[:-9] + bytes(9)
        )
    with pytest.raises(hr.HeadraceError, match=damaged.name):
        hr.Recommender.load(tmp_path / "model", device="cpu")


def test_another_saves_catalogue_is_refused_unless_the_checksums_are_deleted(tmp_path):
    folder = shutil.copytree(SAMPLE / "model", tmp_path / "model", ignore=shutil.ignore_patterns("catalogue"))
    original = hr.Recommender.load(SAMPLE / "model", device="cpu")
    original.with_items({"item_id": ["toys-1"], "stock": [77]}).save(tmp_path / "other")
    (tmp_path / "other" / "catalogue").rename(folder / "catalogue")
    with pytest.raises(hr.HeadraceError, match=r"catalogue\.json.*not the one that was saved with the model"):
        hr.Recommender.load(folder, device="cpu")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps({key: config[key] for key in config if key != "checksums"})
    )
    assert row_of(hr.Recommender.load(folder, device="cpu"), "toys-1")["stock"] == 77


def test_the_saved_sample_filters_and_takes_items_as_it_did(device):
    recommender = hr.Recommender.load(SAMPLE / "model", device=device)
    sample = json.loads((SAMPLE / "recommended.json").read_text())
    found = recommender.with_items(sample["new_items"]).predict(
        sample["events"], top_k=1000, where=sample["where"]
    )
    assert_best(found, sample["scores"], 1000)


@pytest.mark.parametrize(
    "keys", [pa.array([1, 2, 9, None, 2**40]), pa.array([1.0, 2.0, 9.0, float("nan"), 2.5])]
)
def test_an_item_table_takes_the_events_type_of_id(keys, caplog):
    events = EVENTS.set_column(1, "item_id", pa.array(np.arange(len(EVENTS)) % 5, pa.int32()))
    recommender = train(
        "popularity", CPU, events, items=pa.table({"item_id": keys, "stock": [1, 0, 1, 1, 1]})
    )
    assert "2 rows of the frame given as items have no 'item_id'" in caplog.text
    recommender = recommender.with_items({"item_id": ["2", "1"], "stock": [5, 0]})
    assert recommender.predict(events[:1], where=[("stock", ">", 0)])["items"].to_pylist() == [[2, 9]]
    with pytest.raises(hr.HeadraceError, match="'item_id' as int32"):
        recommender.with_items({"item_id": [2**40]})


def test_windows_of_time_have_the_items_without_events_too():
    recommender = train("next-item", CPU, items=ITEMS, window="30d", epochs=1)
    assert sorted(recommender.predict(ROWS, top_k=1000, allow=COLD)["items"][0].as_py()) == COLD
