"""`train_ranking` on a log of positives only."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace.errors import HeadraceError
from headrace.models.ranking.mmoe import Targets
from headrace.recipes.distinct_keys import first_rows
from headrace.recipes.ranking.later_rows import labelled_rows
from headrace.recipes.ranking.negatives import EVENT, NegativeSampler
from headrace.recipes.splits import Split

KEYS = {"user": "who", "item": "what", "negatives": 3}


def purchases(rows=1500, *, loyalty=0.9, seed=0):
    """With the probability `loyalty`, a user buys from their own one of four brands, for most the last."""
    random = np.random.default_rng(seed)
    user = random.integers(40, size=rows)
    brand = np.where(random.random(rows) < loyalty, (user % 8).clip(max=3), random.integers(4, size=rows))
    item = brand + 4 * random.integers(15, size=rows)
    return pa.table(
        {
            "who": user,
            "what": [f"sku-{each}" for each in item],
            "brand": [f"brand-{each}" for each in brand],
            "price": item + random.random(rows),
            "age": user * 0.5,
            "rating": random.integers(1, 6, size=rows),
            "device": random.choice(["web", "app"], rows),
        }
    )


def sampled(rows, targets=Targets((EVENT,)), count=3, seed=0):  # noqa: B008
    sampler = NegativeSampler(first_rows(rows.select(["what"]), "what"), targets, count, seed)
    return sampler.sampled(Split(rows, "the log")).dataset


def test_each_positive_is_followed_by_copies_with_other_items(device):
    log = purchases(600).select(["who", "what", "rating"]).append_column("buy", pa.array([1, 0, None] * 200))
    gapped = pa.concat_tables([log, pa.table({"who": [1], "what": [None]})], promote_options="default")
    rows = sampled(hr.Dataset(gapped, device=device), Targets((EVENT, "buy"), ("rating",)), 20).to_arrow()
    found = {name: rows[name].to_numpy().reshape(600, 21) for name in rows.column_names}
    assert (found[EVENT] == (np.arange(21) == 0)).all()
    for name in log.column_names:
        np.testing.assert_array_equal(found[name][:, 0], log[name].to_numpy())
    assert (found["who"] == found["who"][:, :1]).all()
    assert (found["what"][:, 1:] != found["what"][:, :1]).all()
    assert (found["buy"][:, 1:] == 0).all()
    assert np.isnan(found["rating"][:, 1:]).all()
    counts = np.unique(found["what"][:, 1:], return_counts=True)[1]
    assert len(counts) == 60
    assert np.abs(counts - 200).max() < 4 * 200**0.5


def test_the_draws_follow_from_the_seed_whatever_the_chunks(device, tmp_path):
    log = purchases(5000).select(["who", "what"])
    pq.write_table(log, tmp_path / "log.parquet", row_group_size=333)
    whole = sampled(hr.Dataset(log, device="cpu")).to_arrow()
    chunked = sampled(hr.Dataset(tmp_path / "log.parquet", device=device, memory_limit="2MB"))
    assert chunked.to_arrow().equals(whole)
    assert (
        chunked.slice(4097, 9001).select(["what"]).to_arrow().equals(whole.slice(4097, 4904).select(["what"]))
    )
    assert not sampled(hr.Dataset(log), seed=1).to_arrow().equals(whole)


@pytest.fixture(scope="module")
def trained():
    return hr.train_ranking(purchases(), **KEYS, epochs=2, batch_size=128, search=False, device="cpu")


def test_plain_rows_are_ranked_by_what_is_bought(trained):
    assert set(trained.workflow.input_schema.names) == {"who", "what", "age", EVENT}
    assert trained.catalogue.rows.column_names == ["what", "brand", "price"]
    rows = [{"who": 5, "age": 2.5, "what": f"sku-{item}"} for item in range(60)]
    best = np.argsort(-trained.predict(rows)["score"].to_numpy())[:10]
    assert (best % 4 == 3).all()


def test_no_column_gives_the_negatives_away(caplog):
    """Users buy at random here, so any skill would be a leak."""
    found = hr.train_ranking(
        purchases(loyalty=0), **KEYS, categorical=["device", "brand"], epochs=4, batch_size=64, search=False
    )
    assert found.metrics["test"]["auc"] < 0.58
    assert set(found.model.schema.names) == {"who", "what", "brand", "price", "age", "device"}
    assert "no value of its own for them: 'rating'. Name" in caplog.text


def test_a_saved_model_samples_later_rows_as_training_did(trained, tmp_path):
    trained.save(tmp_path / "model")
    later = pa.table({"who": [1, 2], "what": ["sku-1", "fresh"], "age": [0.5, 1.0]})
    loaded = hr.Recommender.load(tmp_path / "model")
    rows = labelled_rows(loaded, Split(hr.Dataset(later), "the log")).dataset.to_arrow()
    assert rows[EVENT].to_pylist() == [True, False, False, False] * 2
    assert rows["what"].to_pylist()[::4] == ["sku-1", "fresh"]


def test_a_log_that_is_sorted_by_user_is_held_out_at_random():
    log = purchases().select(["who", "what"]).sort_by("who")
    trained = hr.train_ranking(log, **KEYS, epochs=1, batch_size=512, search=False)
    assert trained.workflow.output_schema["who"].cardinality == 40 + 3


@pytest.mark.parametrize(
    ("column", "arguments", "message"),
    [
        ([1] * 100, {"negatives": None, "label": "x"}, r"'x' is 1 in all 80 training rows.*use negatives="),
        ([1] * 99 + [0], {"label": "x"}, "the label 'x' is 0 in 1 rows"),
        ([1] * 99 + [2], {"label": "x"}, "The label 'x' must be 0 or 1.* row 100 "),
        ([1] * 50 + [-1] * 50, {"weight": "x"}, "'x'.* row 51 "),
        ([7] * 100, {"item": "x"}, "'x' has fewer than two values"),
        ([1] * 100, {"item": None}, "negatives= needs the item of each row"),
        ([1] * 100, {"negatives": 0}, "negatives must be"),
        ([1] * 100, {"negatives": 10**6}, "Give at most 1,000"),
    ],
)
def test_bad_input_is_refused_before_training(column, arguments, message, monkeypatch):
    monkeypatch.setattr(hr.Trainer, "fit", None)
    with pytest.raises(HeadraceError, match=message):
        hr.train_ranking(purchases(100).append_column("x", pa.array(column)), **KEYS | arguments)
