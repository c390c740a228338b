"""What `train_next_item` chooses for the next-item head."""

import numpy as np
import pyarrow as pa
import pytest
import torch

import headrace as hr
from headrace.tasks.next_item import Amount, default_arguments


def events_of(items):
    session, time = np.indices(items.shape)
    return pa.table({"session": session.flatten(), "item": items.flatten(), "time": time.flatten()})


@pytest.mark.parametrize("order_matters", [False, True])
def test_the_session_mean_is_chosen_on_validation_and_saved(tmp_path, order_matters):
    """A session either walks through the items, or stays in one group of them in no order."""
    random = np.random.default_rng(0)
    if order_matters:
        items = (random.integers(60, size=(300, 1)) + np.arange(6)) % 60
    else:
        items = 10 * random.integers(40, size=(300, 1)) + random.random((300, 10)).argsort(1)[:, :6]
    columns = {"session": "session", "item": "item", "time": "time"}
    trained = hr.train_next_item(
        events_of(items), **columns, exclude_seen=True, width=32, epochs=6, out=tmp_path / "run", device="cpu"
    )
    loaded = hr.Recommender.load(tmp_path / "run", device="cpu")
    assert (loaded.model.config.item_head.session_mean == 0) == order_matters
    found = loaded.predict(events_of(items[:, :4]), top_k=10)["items"].to_pylist()
    hits = [target in row for target, row in zip(items[:, 4], found, strict=True)]
    assert np.mean(hits) == pytest.approx(trained.metrics["valid"]["hr@10"])


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_a_large_catalogue_gets_a_prior_and_sparse_gradients(device_type):
    def head(items, **options):
        return default_arguments(Amount(10**6, 10**7, items), torch.device(device_type), 2**36, **options)[
            "heads"
        ][0]

    assert (head(10**6).popularity_prior, head(10**6).sparse) == (1, True)
    assert not head(10**4).sparse
    assert head(10**4).repeats > head(10**4, exclude_seen=True).repeats == 0
