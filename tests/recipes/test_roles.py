import datetime
from functools import reduce
from operator import add

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace.recipes.ranking.features import default_nodes
from headrace.recipes.roles import Role, assign_roles, given_roles
from headrace.workflow import Workflow

COUNTING = list(range(100))


def roles_of(table, given):
    return assign_roles(hr.Schema.from_arrow(table.schema), given, table)


@pytest.mark.parametrize(
    ("name", "values", "role"),
    [
        ("city", ["a", "b"], "categorical"),
        ("is_new", [True, None], "categorical"),
        ("genres", [[1], []], "categorical"),
        ("weekday", [0, 6], "categorical"),
        ("user_id", COUNTING, "categorical"),
        ("movieId", [1.0, None, float("nan")], "categorical"),
        ("cookie", [2**62 + number for number in COUNTING], "categorical"),
        ("user_age", COUNTING, "continuous"),
        ("paid", COUNTING, "continuous"),
        ("price_per_item", [0.5, 1.0], "continuous"),
        ("nothing", [None], "ignore"),
        ("vector", [[0.5]], "ignore"),
        ("day", [datetime.date(2024, 1, 1)], "ignore"),
    ],
)
def test_inferred_role(name, values, role):
    table = pa.table({name: values, "other": ["x"] * len(values)})
    assert roles_of(table, {})[0].role == role


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ({Role.IGNORE: ["cty"]}, "no column 'cty' in logs.csv.*ignore=.*Did you mean 'city'"),
        ({Role.LABEL: ["n"], Role.CONTINUOUS: ["n"]}, "both label= and continuous="),
        ({Role.CONTINUOUS: ["city"]}, "'city', but its type is string"),
    ],
)
def test_impossible_roles_are_refused(named, message):
    schema = hr.Schema.from_arrow(pa.schema({"city": pa.string(), "n": pa.int64()}))
    with pytest.raises(hr.HeadraceError, match=message):
        given_roles(schema, named, "logs.csv")


def test_some_feature_is_needed():
    with pytest.raises(hr.HeadraceError, match="No column is left"):
        hr.train_ranking(pa.table({"y": [0, 1] * 10}), label="y")


def test_only_long_tailed_amounts_are_logged_so_negative_values_survive(device):
    random = np.random.default_rng(0)
    amount, change = random.lognormal(2, 1.5, 500), random.lognormal(2, 1.5, 500) - 100
    table = pa.table({"amount": amount, "change": change, "y": np.arange(500) % 2})
    raw = hr.Dataset(table, device=device)
    workflow = Workflow(
        reduce(add, default_nodes(roles_of(table, {"y": Role.LABEL}), table, rows=500, budget=10**9))
    )
    found = workflow.fit(raw).transform(raw).to_arrow()
    for name, values in {"amount": np.log1p(amount), "change": change}.items():
        np.testing.assert_allclose(found[name], (values - values.mean()) / values.std(ddof=1), atol=1e-5)


def test_train_ctr_reads_a_vector_only_if_it_is_named(headrace):
    rows = pa.table({"shop": ["a", "b"] * 20, "vector": [[0.5, 1.0], [2.0, 0.0]] * 20, "click": [0, 1] * 20})
    pq.write_table(rows, "logs.parquet")

    def inputs(line):
        assert (
            headrace(f"train {line} --label click --epochs 1 --no-search --out run --overwrite").status == 0
        )
        return hr.Recommender.load("run").workflow.input_schema.names

    assert "vector" not in inputs("ctr logs.parquet")
    assert "vector" not in inputs("ranking --config run/run.toml")
    assert "vector" in inputs("ctr logs.parquet --continuous vector")
