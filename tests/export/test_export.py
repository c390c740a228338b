import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import torch

import headrace as hr
from headrace import ops
from headrace.cli.app import app
from headrace.inference.export import folder, standalone
from headrace.inference.export.standalone import Export

pytestmark = pytest.mark.slow

SAMPLES = Path(__file__).parents[1] / "samples"
NAMES = ("own_workflow", "ranking", "retrieval", "next_item", "released_ctr", "released_next_item")


def log(rows, seed, ids=30):
    """With more `ids` than the training had, some are unseen."""
    random = np.random.default_rng(seed)

    def some_null(values):
        return pa.array(values, mask=random.random(rows) < 0.08)

    def lists(longest):
        return [
            [f"i{each}" for each in random.integers(0, ids, random.integers(longest))] for _ in range(rows)
        ]

    return pa.table(
        {
            "user": some_null(random.integers(0, ids, rows)),
            "item": some_null([f"i{each}" for each in random.integers(0, ids, rows)]),
            "time": some_null(random.integers(0, 50, rows)).cast(pa.timestamp("s")),
            "price": some_null(random.lognormal(0, 1.5, rows).round(1)),
            "age": some_null(random.integers(18, 70, rows)),
            "shop": some_null(random.choice(["north", "south", "wést"], rows)),
            "tags": pa.array(lists(4), mask=random.random(rows) < 0.1),
            "earlier": lists(25),
            "click": random.integers(0, 2, rows),
            "spent": random.lognormal(3, 1, rows),
        }
    )


def tables():
    random = np.random.default_rng(1)
    pictures = [None, *random.normal(size=(27, 3)).tolist()]
    items = {"item": [f"i{n}" for n in range(28)], "brand": [*"abcd"] * 7, "picture": pictures}
    users = {"user": range(25), "town": [*"vwxyz"] * 5, "height": random.normal(170, 9, 25)}
    return pa.table(items), pa.table(users)


def shaken(model):
    """Many weights start at zero, and would hide a fault in what they multiply."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn(weight.shape, generator=generator).to(weight.device), alpha=0.1)
    return model


def with_own_workflow(rows):
    ids = [["item", "earlier"], "user"] >> ops.Categorify(freq_threshold=2)
    graph = (
        ids[["item", "user"]]
        + (ids["earlier"] >> ops.ListSlice(-20) >> ops.AddProperties({"history_of": "item"}))
        + (["shop"] >> ops.FillMissing("north") >> ops.Categorify())
        + ([["shop", "age"]] >> ops.Categorify(encode_type="combo"))
        + (["price"] >> ops.QuantileBins(8) >> ops.Rename(name="price bin"))
        + (["price"] >> ops.Clip(0.5, 20) >> ops.LogOp() >> ops.FillMedian(True) >> ops.Normalize())
        + (["age"] >> ops.NormalizeMinMax())
        + (["age"] >> ops.FillMissing(40) >> ops.Bucketize([30, 40]) >> ops.Rename(name="score"))
        + (
            [["user", "item"], "shop"]
            >> ops.TargetEncoding(["click", "spent"], p_smooth=2)
            >> ops.Normalize()
        )
    )
    workflow = hr.Workflow(graph).fit(hr.Dataset(rows, device="cpu"))
    return hr.Recommender(workflow, hr.models.DCN(workflow.output_schema, width=4, embed_continuous=True))


def frames_like(rows):
    """Other numbers of rows and lengths of lists than those that were traced or checked."""
    empty_lists = {
        field.name: pa.array([[]] * 3, field.type) if pa.types.is_list(field.type) else rows[field.name][:3]
        for field in rows.schema
    }
    floats = {
        name: column.cast(pa.float64()).fill_null(np.nan) if column.type == pa.int64() else column
        for name, column in zip(rows.column_names, rows.columns, strict=True)
    }
    parts = {"all": rows, "one": rows.slice(2, 1), "none": rows.slice(0, 0)}
    return parts | {"empty_lists": pa.table(empty_lists), "floats": pa.table(floats)}


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """The folder, and by name each Recommender and its frames, which another process has predicted for."""
    pytest.importorskip("onnxscript")
    root, rows, (items, users) = tmp_path_factory.mktemp("exports"), log(500, seed=0), tables()
    quick = {"epochs": 1, "device": "cpu", "items": items, "users": users}
    events = rows.select(["user", "item", "time", "price", "shop"])
    models = {
        "own_workflow": (with_own_workflow(rows), "pt2"),
        "ranking": (
            hr.train_ranking(
                rows.drop_columns(["time", "earlier"]),
                label="click",
                regression="spent",
                user="user",
                item="item",
                search=False,
                **quick,
            ),
            "onnx",
        ),
        "retrieval": (
            hr.train_retrieval(
                events,
                user="user",
                item="item",
                time="time",
                weight="price",
                exclude_seen=True,
                width=8,
                **quick,
            ),
            "onnx",
        ),
        "next_item": (
            hr.train_next_item(
                events,
                session="user",
                user="user",
                item="item",
                time="time",
                features="price",
                context="shop",
                width=8,
                max_length=6,
                **quick,
            ),
            "onnx",
        ),
    }
    cases = {}
    for name, (recommender, format) in models.items():
        shaken(recommender.model)
        hr.export(recommender, format=format, out=root / name)
        cases[name] = recommender, frames_like(log(333, seed=2, ids=34))
    for name in ("ctr", "next-item"):
        run, own = SAMPLES / "released_commands" / name / "model", f"released_{name.replace('-', '_')}"
        assert not app(
            ["export", str(run), "--format", "pt2", "--out", str(root / own)], standalone_mode=False
        )
        raw = pq.read_table(SAMPLES / "released_data" / "events.parquet")
        raw = raw.set_column(
            raw.column_names.index("item"), "item", pa.array([None, *raw["item"].to_pylist()[1:]])
        )
        cases[own] = hr.Recommender.load(run, device="cpu"), {"all": raw, "one": raw.slice(2, 1)}
    for name, (_, frames) in cases.items():
        for kind, frame in frames.items():
            pa.feather.write_feather(frame, root / f"{name}.{kind}.rows")
    script = Path(__file__).with_name("without_headrace.py")
    subprocess.run([sys.executable, script, root], check=True, timeout=280)
    return root, cases


def assert_alike(found, wanted):
    assert found.column_names == wanted.column_names
    for name in wanted.column_names:
        if name.startswith("score"):
            ours, theirs = (
                pc.list_flatten(each[name]) if name == "scores" else each[name] for each in (found, wanted)
            )
            np.testing.assert_allclose(ours.to_numpy(), theirs.to_numpy(), rtol=1e-4, atol=1e-5)
        else:
            assert found[name].to_pylist() == wanted[name].to_pylist()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES)
def test_a_process_without_headrace_predicts_alike_from_raw_rows(exports, name):
    root, cases = exports
    recommender, frames = cases[name]
    options = {"top_k": 4} if (root / name / "items.parquet").exists() else {}
    for kind, frame in frames.items():
        found = pa.feather.read_table(root / f"{name}.{kind}.predictions")
        assert_alike(found, recommender.predict(frame, **options))
    assert len(pa.feather.read_table(root / f"{name}.all.predictions")) > 2


def test_the_cases_have_what_is_hard_to_export(exports):
    root, cases = exports
    assert cases["own_workflow"][0].model.histories.attention
    assert cases["ranking"][0].model.vectors is not None
    assert cases["retrieval"][0].model.users is not None
    assert "boosts" in [each["name"] for each in Export(root / "next_item").description["outputs"]]
    assert Export(root / "released_next_item").description["drop_rows_without"]


@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        ("item", None, "no column 'item'"),
        ("user", [1.5], "'user' is double"),
        ("price", [-1.0], "negative weight"),
        ("item", [["i1"]], "only one of them holds lists"),
    ],
)
def test_the_script_names_a_bad_column(exports, column, values, message):
    row = {
        "user": [1],
        "item": ["i1"],
        "time": pa.array([0], pa.timestamp("s")),
        "price": [1.0],
        column: values,
    }
    with pytest.raises(ValueError, match=message):
        Export(exports[0] / "retrieval").prepare(pa.table({name: each for name, each in row.items() if each}))


@pytest.mark.filterwarnings("ignore:The model boosts")
@pytest.mark.parametrize("name", ["retrieval", "next_item"])
def test_dot_products_with_the_vectors_are_the_scores(exports, name, device, tmp_path):
    trained, frames = exports[1][name]
    trained.save(tmp_path / "model")
    recommender = hr.Recommender.load(tmp_path / "model", device=device)
    hr.export(recommender, format="vectors", out=tmp_path / "out")
    assert sorted(each.name for each in (tmp_path / "out").iterdir()) == ["export.json", "items.parquet"]
    vectors = dict(zip(*pq.read_table(tmp_path / "out" / "items.parquet").to_pydict().values(), strict=True))
    queries = recommender.query_vectors(frames["all"])["vector"].to_pylist()
    best = recommender.predict(frames["all"], exclude_seen=True).to_pylist()
    for query, row in zip(queries, best, strict=True):
        assert [np.dot(query, vectors[item]) for item in row["items"]] == pytest.approx(
            row["scores"], abs=1e-3
        )


def small(graph=None, device="cpu"):
    graph = ["item"] >> ops.Categorify() if graph is None else graph
    workflow = hr.Workflow(graph).fit(hr.Dataset(log(60, seed=0), device=device))
    return hr.Recommender(workflow, shaken(hr.models.DLRM(workflow.output_schema, width=2)).to(device))


def test_sessions_are_prepared_as_the_workflow_does(tmp_path, monkeypatch):
    aggs = {"item": "list", "price": ["mean", "count", "last"], "age": "first"}
    events = (["item"] >> ops.Categorify()) + "user" + "price" + "age" >> ops.Filter(hr.col("age") >= 30)
    sessions = events >> ops.Groupby("user", sort_cols="price", aggs=aggs)
    numbers = ["price_mean", "price_count", "price_last", "age_first"]
    workflow = hr.Workflow(sessions["item_list"] + (sessions[numbers] >> ops.Normalize())).fit(
        log(90, seed=0)
    )
    model = hr.models.NextItem(workflow.output_schema, width=4)
    # Only the steps are tested, and tracing is slow.
    monkeypatch.setitem(folder._WRITERS, "pt2", lambda model, path: None)
    monkeypatch.setattr(folder, "verify", lambda *arguments: None)
    hr.export(hr.Recommender(workflow, model), format="pt2", out=tmp_path / "out")
    for rows in (log(70, seed=1, ids=34), log(70, seed=1)[:0]):
        inputs, wanted = Export(tmp_path / "out").prepare(rows).inputs, workflow.transform(rows)
        assert [row[row != 0].tolist() for row in inputs["in_item_list"]] == wanted["item_list"].to_pylist()
        for name in numbers:
            np.testing.assert_allclose(inputs[f"in_{name}"], wanted[name].to_numpy(), atol=1e-6)


def test_a_model_stays_on_its_device_and_in_its_mode(device, tmp_path):
    pytest.importorskip("onnxscript")
    recommender = small(["tags"] >> ops.Categorify(), device)  # With one feature, DLRM has no pair.
    hr.export(recommender, format="onnx", out=tmp_path / "out")
    assert_alike(Export(tmp_path / "out").predict(log(9, seed=3)), recommender.predict(log(9, seed=3)))
    assert recommender.model.training
    assert {each.device for each in recommender.model.parameters()} == {torch.device(device)}


def test_an_export_that_would_predict_otherwise_leaves_the_earlier_one(tmp_path, monkeypatch):
    out = shutil.copytree(SAMPLES / "export_v1", tmp_path / "out")
    monkeypatch.setitem(standalone._STEPS, "log1p", lambda step, columns: columns)
    with pytest.raises(hr.HeadraceError, match="its 'score' differs"):
        hr.export(small(["price"] >> ops.LogOp()), format="pt2", out=out, overwrite=True)
    assert [each.name for each in tmp_path.iterdir()] == ["out"]
    assert (out / "export.json").read_text() == (SAMPLES / "export_v1" / "export.json").read_text()


@pytest.mark.parametrize(
    ("make", "format", "message"),
    [
        (lambda: small(["item"] >> ops.HashBucket(9)), "pt2", "HashBucket, which makes 'item'"),
        (lambda: small(["item"] >> ops.Categorify(num_buckets=3)), "pt2", "Categorify with num_buckets"),
        (lambda: small(["age"] >> ops.LambdaOp(lambda x: x) >> ops.Normalize()), "pt2", "LambdaOp.*serve"),
        (
            lambda: small(["age"] >> ops.Derive(x=hr.col("age") % 2) >> ops.LogOp()),
            "pt2",
            r"col\('age'\) % 2",
        ),
        (lambda: small(ops.SinceLast("user", "time") >> ops.LogOp()), "pt2", "SinceLast.*--no-time-features"),
        (small, "vectors", "DLRM.*'onnx' or 'pt2'"),
        (small, "torchscript", "cannot be 'torchscript'"),
        (lambda: hr.Recommender(small().workflow, torch.nn.Linear(1, 1)), "pt2", "Linear is not one of"),
        (lambda: SAMPLES / "two_stage_v1", "pt2", "TwoStage.*serve"),
        (lambda: SAMPLES / "updatable_v1" / "ease", "vectors", "EASE.*two-tower"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(make, format, message, tmp_path):
    with pytest.raises(hr.HeadraceError, match=message):
        hr.export(make(), format=format, out=tmp_path / "deep" / "out")
    assert list(tmp_path.iterdir()) == []


def test_a_body_of_ones_own_is_refused(tmp_path):
    class Body(torch.nn.Module):
        def forward(self, inputs, present):
            return inputs

    workflow = hr.Workflow(["earlier"] >> ops.Categorify()).fit(log(20, seed=0))
    recommender = hr.Recommender(workflow, hr.models.NextItem(workflow.output_schema, width=4, body=Body()))
    with pytest.raises(hr.HeadraceError, match=r"module of your own.*'vectors'"):
        hr.export(recommender, format="pt2", out=tmp_path / "out")


def test_a_models_own_folder_is_never_replaced(tmp_path):
    run = shutil.copytree(SAMPLES / "two_tower_v1", tmp_path / "model")
    with pytest.raises(hr.HeadraceError, match=r"catalogue|config\.json"):
        hr.export(run, format="vectors", out=run, overwrite=True)
    assert hr.Recommender.load(run, device="cpu").item_vectors()


def test_the_saved_sample_still_predicts_what_it_did():
    pytest.importorskip("onnxruntime")
    saved = json.loads((SAMPLES / "export_v1.json").read_text())
    found = Export(SAMPLES / "export_v1").predict(pa.table(saved["rows"]))
    assert found["score"].to_pylist() == pytest.approx(saved["score"], abs=1e-6)
