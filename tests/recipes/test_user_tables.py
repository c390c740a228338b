"""`users=` in the retrieval and next-item recipes."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

import headrace as hr
from headrace.errors import HeadraceError

# Everyone starts at the home page, and goes on to the pages of their own country. Users from 200 on are new.
USERS = pa.table(
    {
        "who": range(210),
        "country": ["fr", "de"] * 105,
        "age": np.linspace(20, 60, 210),
        "tags": [["a"], ["a", "b"], None] * 70,
        "face": [[0.5, 1.0], None, [1.0, 0.0]] * 70,
    }
)
_DRAWS = np.random.default_rng(0).integers(3, size=(200, 4))
EVENTS = pa.Table.from_pylist(
    [
        {
            "who": who,
            "visit": f"v{who}",
            "page": f"{('fr', 'de')[who % 2]}{page}" if step else "home",
            "t": step,
        }
        for who, pages in enumerate(_DRAWS)
        for step, page in enumerate(pages)
    ]
)
NEW = pa.table({"who": [200, 201, 999], "visit": ["x", "y", "z"], "page": ["home"] * 3, "t": [0] * 3})


def countries(recommender):
    found = recommender.predict(NEW, top_k=3, block=["home"])["items"].to_pylist()
    assert len(found[2]) == 3
    return [{page[:2] for page in pages} for pages in found[:2]]


def test_a_two_tower_model_recommends_by_the_features_of_a_new_user(device, tmp_path):
    later = pa.table({"who": [0, 202, 203], "page": ["fr1", "fr2", "de0"]})
    arguments = {"user": "who", "item": "page", "width": 16, "epochs": 6, "temperature": 0.2}
    trained = hr.train_retrieval(
        EVENTS, **arguments, users=USERS, test=later, device=device, out=tmp_path / "m"
    )
    assert trained.metrics["test"]["ndcg@10_without_history"] >= 0.43  # Each target is among the first four.
    loaded = hr.Recommender.load(tmp_path / "m", device=device)
    assert countries(loaded) == [{"fr"}, {"de"}]
    assert countries(loaded.with_items({"page": ["fr0"], "stock": [1]})) == [{"fr"}, {"de"}]


def test_a_next_item_model_reads_the_features_of_a_sessions_user(headrace):
    pyarrow.csv.write_csv(EVENTS, "events.csv")
    hr.Dataset(USERS).to_parquet("users")
    flags = "--session visit --item page --time t --user who --users users --ignore age --width 16 --epochs 8"
    outcome = headrace(f"train next-item events.csv {flags} --out model")
    assert outcome.status == 0, outcome.err
    loaded = hr.Recommender.load("model", device="cpu")
    assert set(loaded.model.schema.names) == {"page", "country", "tags", "face"}
    assert countries(loaded) == [{"fr"}, {"de"}]


@pytest.mark.parametrize(
    ("recipe", "arguments", "message"),
    [
        (hr.train_retrieval, {"user": "who", "model": "ease"}, "users= is for the two-tower model"),
        (hr.train_retrieval, {"user": "who", "users": USERS.select(["who"])}, "no column to learn from"),
        (hr.train_retrieval, {"user": "who", "continuous": "country"}, "continuous= names 'country'"),
        (hr.train_next_item, {"session": "visit"}, r"'visit'.*given as users, but user= names it"),
        (hr.train_next_item, {"session": "visit", "user": "page"}, "'page' is given to both item= and user="),
        (hr.train_next_item, {"session": "visit", "user": "who", "users": None}, "Give it with users="),
    ],
)
def test_bad_arguments_are_refused(recipe, arguments, message):
    with pytest.raises(HeadraceError, match=message):
        recipe(EVENTS, item="page", **{"users": USERS} | arguments)
