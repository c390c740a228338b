"""One Recommender gives one answer, whichever threads call it and whatever happened in earlier calls."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
import torch

import headrace as hr
from headrace import ops
from headrace.inference.request import Request

ROWS = pa.table({"id": np.arange(3000) % 50, "price": np.linspace(1, 9, 3000)})


class Watched(torch.nn.Module):
    """It calls `watch(rows)` before its dropout."""

    def __init__(self, watch=lambda rows: None):
        super().__init__()
        self.watch, self.dropout = watch, torch.nn.Dropout(0.5)
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, batch):
        self.watch(batch.num_rows)
        return self.dropout(batch["price"].float()) * self.scale


def recommender_of(model, device):
    return hr.Recommender(hr.Workflow(["price"] >> ops.Normalize()).fit(ROWS), model.to(device))


def expected(rows):
    prices = ROWS["price"].to_numpy()
    return 1 / (1 + np.exp(-(prices[:rows] - prices.mean()) / prices.std(ddof=1)))


def test_dropout_stays_off_for_a_call_that_outlasts_an_earlier_one(device):
    first_is_in, second_is_in, first_is_out = (threading.Event() for _ in range(3))

    def watch(rows):
        (first_is_in if rows == 1 else second_is_in).set()
        assert (second_is_in if rows == 1 else first_is_out).wait(60)

    recommender = recommender_of(Watched(watch), device)
    with ThreadPoolExecutor(2) as threads:
        first = threads.submit(recommender.predict, ROWS[:1])
        assert first_is_in.wait(60)
        second = threads.submit(recommender.predict, ROWS[:100])
        first.result()
        first_is_out.set()
        np.testing.assert_allclose(second.result()["score"], expected(100), rtol=1e-5)
    assert recommender.model.dropout.training


def test_a_part_that_was_frozen_stays_so(device):
    recommender = recommender_of(Watched(), device)
    recommender.model.dropout.eval()
    recommender.predict(ROWS[:1])
    assert (recommender.model.training, recommender.model.dropout.training) == (True, False)


def test_eight_threads_with_unlike_options_get_one_answer(device):
    workflow = hr.Workflow((["id"] >> ops.Categorify()) + (["price"] >> ops.Normalize())).fit(ROWS)
    recommender = hr.Recommender(workflow, hr.models.DLRM(workflow.output_schema, dropout=0.5).to(device))
    calls = [(ROWS[: 1 + 400 * (number % 4)], ["id"] * (number % 3 == 0)) for number in range(96)]
    with ThreadPoolExecutor(8) as threads:
        found = list(threads.map(lambda call: recommender.predict(call[0], keep=call[1]), calls))
    recommender.model.eval()
    for (rows, keep), table in zip(calls[:12] * 8, found, strict=True):
        assert table.column_names == [*keep, "score"]
        np.testing.assert_allclose(table["score"], recommender.predict(rows)["score"], rtol=1e-5, atol=1e-6)


def test_two_sets_of_options_in_turn_are_planned_once_each_until_a_fit(device):
    recommender = recommender_of(Watched(), device)
    with mock.patch.object(Request, "predictor", autospec=True, side_effect=Request.predictor) as planned:
        for keep in [[], ["id"]] * 3:
            recommender.predict(ROWS[:5], keep=keep)
        assert planned.call_count == 2
        recommender.workflow.fit(ROWS[:5])
        assert recommender.predict(ROWS[:5])["score"][2].as_py() == pytest.approx(0.5, abs=1e-4)


def test_the_batch_size_recovers_after_memory_ran_out(device, tmp_path):
    sizes = []

    def watch(rows):
        sizes.append(rows)
        if len(sizes) <= 7:
            raise torch.OutOfMemoryError

    recommender = recommender_of(Watched(watch), device)
    np.testing.assert_allclose(recommender.predict(ROWS[:2000])["score"], expected(2000), rtol=1e-5)
    assert min(sizes) < 20
    recommender.predict(ROWS[:2000])
    assert sizes[-1] == 2000


def test_the_batch_size_recovers_within_a_long_job(tmp_path):
    sizes, failing = [], threading.Semaphore(40)

    def watch(rows):
        if rows > 100 and failing.acquire(blocking=False):
            raise torch.OutOfMemoryError
        sizes.append(rows)

    raw = hr.Dataset(pa.concat_tables([ROWS] * 200), device="cpu")
    assert recommender_of(Watched(watch), "cpu").predict_to_parquet(raw, tmp_path).num_rows == sum(sizes)
    assert min(sizes) <= 100
    assert sorted(sizes[-20:])[10] == 2048


def test_a_score_that_is_nan_is_refused_with_its_cause(device, tmp_path):
    recommender = recommender_of(Watched(), device)
    with pytest.raises(hr.HeadraceError, match=r"row 2 is not a number.*'price' is missing"):
        recommender.predict(pa.table({"price": [1.0, None]}))
    recommender.model.scale.data.fill_(torch.nan)
    with pytest.raises(hr.HeadraceError, match=r"row 1 is not a number.*diverged"):
        recommender.predict_to_parquet(hr.Dataset(ROWS), tmp_path / "scores")
    assert not (tmp_path / "scores").exists()
