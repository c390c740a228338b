"""Thousands of columns get batches and a model that fit the budget, or an early refusal with the way out."""

import pyarrow as pa
import pytest
import torch

import headrace as hr
from headrace.models import DCN, DLRM
from headrace.tasks.ranking import Probabilities, check_fits_budget

GB = 10**9


def wide(categorical=0, continuous=0):
    ids = [hr.ColumnSchema(f"c{index}", pa.int32(), {"categorical"}, 8) for index in range(categorical)]
    values = [hr.ColumnSchema(f"x{index}", pa.float32(), {"continuous"}) for index in range(continuous)]
    return hr.Schema(ids + values)


def check(model_class, schema, budget, batch_size=None):
    check_fits_budget(model_class, schema, budget, batch_size=batch_size, counts_table=True)


def test_dlrm_on_thousands_of_ids_is_refused_and_each_way_out_works():
    with pytest.raises(
        hr.HeadraceError, match=r"2,000 features.*1\.0GB.*--model dcn.*--memory-limit.*--ignore"
    ):
        check(DLRM, wide(2000), GB)
    check(DCN, wide(2000), GB)
    check(DLRM, wide(2000), 10 * GB)
    check(DLRM, wide(500), GB)


def test_continuous_features_are_not_paired():
    check(DLRM, wide(26, 2000), GB)
    model = DLRM(wide(26, 2000))
    assert Probabilities(model, model.schema).batch_rows(torch.device("cuda", 0), GB) >= 256


def test_a_batch_size_that_does_not_fit_is_named():
    with pytest.raises(hr.HeadraceError, match=r"Either leave out batch_size \(--batch-size\)"):
        check(DCN, wide(2000), GB, batch_size=8192)


def test_dcn_is_not_advised_if_it_would_not_fit_either():
    with pytest.raises(hr.HeadraceError, match="Either raise memory_limit"):
        check(DLRM, wide(3000), GB // 4)


@pytest.mark.parametrize("model_class", [DLRM, DCN])
@pytest.mark.parametrize(("categorical", "continuous"), [(26, 13), (200, 0), (0, 200)])
def test_the_estimate_covers_what_the_backward_pass_keeps(model_class, categorical, continuous):
    schema = wide(categorical, continuous)
    model = model_class(schema)

    def kept_bytes(rows):
        storages = {}

        def keep(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        columns = {
            each.name: torch.ones(rows, dtype=torch.int32 if each.cardinality else None) for each in schema
        }
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: None):
            model(hr.Batch(columns))
        return sum(storage.nbytes() for storage in storages.values())

    per_row = (kept_bytes(32) - kept_bytes(16)) / 16
    assert per_row <= model.activation_bytes() <= 8 * per_row


@pytest.mark.slow
def test_the_recipe_refuses_before_it_builds_the_model(tmp_path):
    table = pa.table({f"c{index}": ["a", "b"] * 20 for index in range(600)} | {"y": [0, 1] * 20})
    with pytest.raises(hr.HeadraceError, match=r"DLRM on 600 features.*--model dcn"):
        hr.train_ranking(table, label="y", memory_limit="300MB", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    recommender = hr.train_ranking(table, label="y", memory_limit="300MB", model="dcn", epochs=1)
    assert recommender.metrics["test"]["rows"] == 4
