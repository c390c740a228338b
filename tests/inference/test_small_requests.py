"""Small requests against the batch path: equal predictions, warnings and errors for every op and family."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import headrace as hr
from headrace import ops
from headrace.inference.recommender import predict_arrays, restocked
from headrace.io import small_frames
from headrace.io.frames import table_of_python
from headrace.models import NextItemHead
from headrace.table.dtypes import storage_dtype
from headrace.tasks.registry import families
from tests.inference.paths import batch_path, graphs_on
from tests.ops.harness import _table, approximately
from tests.ops.test_ops import CASES as OP_CASES
from tests.tables import random_array
from tests.tasks.test_contract import CASES as MODEL_CASES
from tests.tasks.test_contract import Trained


def outcome(predict):
    """The result or the error, and the distinct warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = predict()
        except hr.HeadraceError as error:
            return str(error), None
    return result, {str(each.message) for each in caught}


def assert_as_in_a_batch(predict, tolerance=1e-6):
    found, warned = outcome(predict)
    with batch_path():
        expected, batch_warned = outcome(predict)
    assert warned == batch_warned
    if not isinstance(expected, pa.Table):
        assert found == expected
        return
    found.validate(full=True)
    assert found.schema == expected.schema
    for name, values in expected.to_pydict().items():
        if name.startswith("score"):
            for row, wanted in zip(found[name].to_pylist(), values, strict=True):
                assert row == pytest.approx(wanted, rel=1e-5, abs=tolerance)
        elif name == "items":
            both = zip(found["scores"].to_pylist(), expected["scores"].to_pylist(), strict=True)
            for row, wanted, scores in zip(found[name].to_pylist(), values, both, strict=True):
                # Items whose scores differ only by rounding, on either path, may swap places.
                gaps = np.max([-np.diff([np.inf, *each, -np.inf]) for each in scores], axis=0)
                is_close = (gaps > 0) & (gaps < tolerance) | (np.array([0, *scores[1]]) < -900)
                assert sorted(row) == sorted(wanted)
                assert all(
                    a == b or is_close[at : at + 2].any()
                    for at, (a, b) in enumerate(zip(row, wanted, strict=True))
                )
        else:
            assert found[name].to_pylist() == approximately(values), name


def strange(array, random, share):
    """With about this share of nulls, and as many ids that no fit has seen."""
    if array.type in (pa.int64(), pa.string(), pa.list_(pa.int64())):
        other = {pa.int64(): 4321, pa.string(): "new"}.get(array.type, [4321, 1])
        array = pa.array([other if random.random() < share else v for v in array.to_pylist()], array.type)
    return array.take(pa.array(np.arange(len(array)), mask=random.random(len(array)) < share))


def request_from(table, rows, random, share):
    some = table.take(random.integers(len(table), size=rows))
    return pa.table({name: strange(some[name].combine_chunks(), random, share) for name in some.column_names})


class Recorder(torch.nn.Module):
    """Keeps the features of each batch."""

    def __init__(self, schema, device):
        super().__init__()
        self.schema, self.batches = schema, []
        self.register_buffer("zero", torch.zeros(1, device=device))

    def forward(self, batch):
        self.batches.append({name: (getattr(v, "dtype", None), v.tolist()) for name, v in batch.items()})
        return self.zero.expand(batch.num_rows)


def check_workflow(workflow, tables, device, sizes):
    held = hr.Schema(each for each in workflow.output_schema if storage_dtype(each.value_dtype) is not None)
    model, random = Recorder(held, device), np.random.default_rng(0)
    recommender = hr.Recommender(workflow, model)
    for number, (rows, share) in enumerate(sizes):
        request = request_from(tables[number % len(tables)], rows, random, share)
        shared = [name for name in request.column_names if name in workflow.output_schema]
        keep, model.batches = shared[: number % 2], []
        if held:
            assert_as_in_a_batch(lambda: recommender.predict(request, keep=keep))  # noqa: B023
        if model.batches:
            found, expected = model.batches
            assert found == {name: (dtype, approximately(v)) for name, (dtype, v) in expected.items()}
        if len(held) < len(workflow.output_schema):
            found, warned = outcome(lambda: workflow.transform(request))  # noqa: B023
            whole = outcome(lambda: workflow.transform(hr.Dataset(request, device=device)).to_arrow())  # noqa: B023
            assert (str(found), warned) == (str(whole[0]), whole[1])


def test_every_exported_op_and_family_has_a_case():
    tested = {kind.__name__ for case in OP_CASES.values() for op in case.ops for kind in type(op).__mro__}
    assert {name for name in ops.__all__ if isinstance(getattr(ops, name), type)} <= tested
    assert {family.name for family in families()} == {case[0] for case in MODEL_CASES.values()}


@pytest.mark.parametrize("case", OP_CASES.values(), ids=OP_CASES)
def test_every_op(case, device):
    fit = _table(case.fit)
    workflow = hr.Workflow(case.graph).fit(hr.Dataset(fit, device=device))
    given = fit if case.transform is None else _table(case.transform)
    check_workflow(workflow, [given], device, [(1, 0.0), (12, 0.0), (5, 0.25)])


def test_many_fused_columns_before_and_after_a_grouping(device):
    random = np.random.default_rng(0)
    numbers = {f"n{n}": dtype for n, dtype in enumerate([pa.int8(), pa.float32()] * 3)}
    keys = {f"k{n}": dtype for n, dtype in enumerate([pa.string(), pa.int64()] * 3)}
    table = pa.table({name: random_array(dtype, 300, random) for name, dtype in (numbers | keys).items()})
    flat = (list(numbers) >> ops.LogOp() >> ops.Clip(-9, 9) >> ops.Normalize()) + (
        list(keys) >> ops.Categorify(9)
    )
    grouped = flat >> ops.Filter(hr.col("n1") > 0) >> ops.Groupby("k0", "n0", ["list", "last"])
    for graph in (flat, flat[["k5", "n4", "k0", "n1", "n0"]], grouped >> ops.FillMissing()):
        with warnings.catch_warnings(action="ignore"):
            workflow = hr.Workflow(graph).fit(hr.Dataset(table, device=device))
        check_workflow(workflow, [table], device, [(1, 0), (1, 1), (3, 0.3), (40, 0.1), (40, 0.6), (600, 0)])


@pytest.mark.parametrize(
    "values",
    [
        [1, None],
        [0.5, float("nan")],
        ["a", None],
        [True],
        [None],
        [1, 0.5],
        [2**63],
        ["\ud800"],
        [1, "a"],
        [],
    ],
    ids=repr,
)
def test_python_values_get_the_types_that_arrow_infers(values):
    try:
        expected = pa.table({"x": pa.array(values, from_pandas=True)})
    except (pa.ArrowException, OverflowError, UnicodeError):
        expected = None
    for rows in ({"x": values}, [{"x": each} for each in values]):
        if expected is None:
            with pytest.raises(hr.HeadraceError, match="'x' cannot be read"):
                table_of_python(rows, ["x"])
        else:
            assert table_of_python(rows, ["x"]) == expected
            assert table_of_python({"y": values[::-1], "x": values}).select(["x"]) == expected


def events():
    random = np.random.default_rng(0)
    columns = {"user": 40, "item": 90, "time": 50, "shop": 3}
    return pa.table({name: random.integers(size, size=600) for name, size in columns.items()})


NEXT_ITEM = {
    "plain": {},
    "deep": {"layers": 2, "attention_heads": 4, "max_length": 20},
    "boosted": {"heads": [NextItemHead(repeats=4, popularity_prior=0.3, session_mean=0.2)]},
    "only items": {"columns": 1},
    "only items, boosted": {"columns": 1, "heads": [NextItemHead(repeats=4, cosine=False, session_mean=0.2)]},
    "masked": {"objective": "masked"},
    "permutation": {"objective": "permutation"},
    "gru": {"body": "gru"},
}


def session_recommender(device, *, padded=False, columns=2, **arguments):
    """With random weights throughout, since some start at zero and would hide a path."""
    ids = ["user", "time"] + (["item", "shop"] >> ops.Categorify())
    grouped = ids >> ops.Groupby("user", "time", {"item": "list", "shop": "list"})
    lists = grouped[["item_list", "shop_list"]] >> ops.ListSlice(-30, pad=padded)
    workflow = hr.Workflow(grouped["user"] + lists).fit(hr.Dataset(events(), device=device))
    torch.manual_seed(0)
    schema = workflow.output_schema.select(["item_list", "shop_list"][:columns])
    model = hr.models.NextItem(schema, item="item_list", width=16, **{"max_length": 8} | arguments)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.2)
        model.popularity[3:80] = torch.randperm(77) + 1
    return hr.Recommender(workflow, model.to(device).eval())


@cache
def trained(name, device):
    if name in MODEL_CASES:
        case = Trained(name, device)
        return case.recommender, case.frame
    return session_recommender(device, **NEXT_ITEM.get(name, {"padded": True})), events()


MODELS = [*MODEL_CASES, *NEXT_ITEM, "padded"]


def requests_for(recommender, table):
    random = np.random.default_rng(1)
    choices = [{}]
    if hasattr(recommender.model, "top_k"):
        choices += [{"exclude_seen": True, "top_k": 3}, {"exclude_seen": False, "block": [0, 1, 4321]}]
        choices += [{"allow": [2, 5, 7], "exclude_seen": True}, {"top_k": 500}]
    for number, (rows, share) in enumerate([(1, 0), (1, 0.9), (3, 0), (30, 0.1), (200, 0), (25, 0), (2, 0)]):
        request = request_from(table, rows, random, share)
        if number == 5 and "user" in request.column_names:
            request = request.set_column(
                request.column_names.index("user"), "user", pa.repeat(request["user"][0], rows)
            )
        yield request.to_pylist() if number % 2 else request, choices[number % len(choices)]


@pytest.mark.parametrize("name", MODELS)
def test_every_family(name, device):
    recommender, table = trained(name, device)
    for request, options in requests_for(recommender, table):
        assert_as_in_a_batch(lambda: recommender.predict(request, **options), 1e-4)  # noqa: B023


@pytest.mark.parametrize("name", sorted(set(MODELS) - {"ShopWeights", "Popularity", "ItemKNN", "EASE"}))
def test_every_family_with_graphs(name, device):
    recommender, table = trained(name, device)
    with graphs_on(device) as captures:
        for request, options in requests_for(recommender, table):
            assert_as_in_a_batch(lambda: recommender.predict(request, **options), 1e-4)  # noqa: B023
    assert captures.call_count or name not in ("DLRM", "DCN", "MMoE", "TwoTower", *NEXT_ITEM)


@pytest.mark.parametrize("name", ["MMoE", "plain"])
def test_pandas_frames_come_back_as_large_ones_do(name, device):
    recommender, table = trained(name, device)
    frame = table[:20].to_pandas().set_axis(range(50, 30, -1))
    keep = ["shop"] if name == "MMoE" else []
    found = recommender.predict(frame, keep=keep)
    with mock.patch.object(small_frames, "_MAX_SMALL_ROWS", 0):
        pd.testing.assert_frame_equal(found, recommender.predict(frame, keep=keep), check_index_type=True)


def test_null_labels_are_ordinary_and_misspelt_columns_are_listed():
    rows = pa.table({"user": [1] * 12, "time": range(12), "click": [0, 1] * 6})
    rates = ["click"] >> ops.Rolling("user", "time", windows=[5], aggs=["sum"])
    workflow = hr.Workflow(rates + (["click"] >> ops.AddTags(["target"]))).fit(rows)
    recommender = hr.Recommender(workflow, Recorder(workflow.output_schema.excluding_by_name("click"), "cpu"))
    assert outcome(lambda: recommender.predict([{"user": 1, "time": 20, "click": None}] * 12))[1] == set()
    with pytest.raises(hr.HeadraceError, match="USER"):
        recommender.predict([{"USER": 1, "TIME": 20}])


def ranking_recommender(model_class, **arguments):
    random = np.random.default_rng(0)
    columns = {"item": pa.int64(), "tags": pa.list_(pa.string()), "price": pa.float32(), "age": pa.int8()}
    table = pa.table({name: random_array(dtype, 200, random) for name, dtype in columns.items()})
    table = table.append_column("past", pa.array(random.choice(table["item"].drop_null(), (200, 3)).tolist()))
    table = table.append_column("vector", pa.array(random.normal(size=(200, 3)).tolist()))
    ids = [["item", "past"], "tags"] >> ops.Categorify()
    outputs = ids[["item", "tags"]] + (ids["past"] >> ops.AddProperties({"history_of": "item"}))
    outputs += (["price", "age"] >> ops.Normalize()) + (["vector"] >> ops.AsVector(3))
    workflow = hr.Workflow(outputs).fit(hr.Dataset(table, device="cpu"))
    torch.manual_seed(0)
    return hr.Recommender(workflow, model_class(workflow.output_schema, width=4, **arguments)), table


@pytest.mark.filterwarnings("ignore:Many ids|Some columns")
@pytest.mark.parametrize(
    ("model_class", "arguments"),
    [
        (hr.models.DLRM, {"embed_continuous": True, "dropout": 0.5}),
        (hr.models.DLRM, {"plain": True, "history": "mean"}),
        (hr.models.DCN, {"pooling": "sum"}),
    ],
)
def test_a_recording_follows_the_model_as_it_changes(model_class, arguments):
    recommender, table = ranking_recommender(model_class, **arguments)
    model, requests = recommender.model, [table[start : start + 1 + start % 2] for start in range(24)]

    def scramble():
        for weight in model.parameters():
            weight.data.add_(torch.randn_like(weight), alpha=0.2)

    changes = [
        scramble,
        scramble,
        lambda: setattr(model.top[0].weight, "data", -model.top[0].weight.data),
        lambda: model.top.__setitem__(1, torch.nn.Tanh()),
        lambda: model.top.register_forward_hook(lambda module, given, output: output + 1),
    ]
    for change in changes:
        change()
        with batch_path():
            expected = [recommender.predict(each) for each in requests]
        with mock.patch.object(model, "forward", wraps=model.forward) as forward:
            found = [recommender.predict(each) for each in requests]
        scores = [pa.concat_tables(tables)["score"] for tables in (found, expected)]
        np.testing.assert_allclose(*scores, rtol=1e-5, atol=1e-6)
        assert recommender.predict(requests[0]) == found[0]
        assert (forward.call_count == len(requests)) == (change is changes[-1])


@pytest.mark.parametrize(("has_graphs", "columns"), [(False, 1), (False, 2), (True, 2)])
def test_changed_weights_and_hooks_are_noticed(device, has_graphs, columns):
    recommender, request = session_recommender(device, columns=columns), events()[:30]
    model, layer = recommender.model, recommender.model.body.layers[0]
    changes = [
        lambda: layer.feed_forward.output.weight.data.mul_(-1),
        lambda: model.items.ids.weight.data.add_(0.3),
        lambda: setattr(layer.attention.output.weight, "data", -layer.attention.output.weight.data),
        lambda: model.load_state_dict(
            session_recommender(device, columns=columns).model.state_dict(), assign=True
        ),
        lambda: layer.attention.output.register_forward_hook(lambda module, given, output: output * 3),
    ]
    with graphs_on(device) if has_graphs else warnings.catch_warnings():
        for change in changes:
            before = recommender.predict(request)
            change()
            assert recommender.predict(request) != before
            assert_as_in_a_batch(lambda: recommender.predict(request), 1e-4)


@pytest.mark.filterwarnings("ignore:Many ids|Some columns")
@pytest.mark.parametrize("name", ["DLRM", "boosted"])
def test_threads_share_the_graphs(name, device):
    recommender, table = trained(name, device)
    requests = [table[start : start + 1 + start % 5] for start in range(40)]

    def on_own_stream(request):
        with torch.cuda.stream(torch.cuda.Stream(device) if device.type == "cuda" else None):
            return recommender.predict(request)

    with graphs_on(device), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(on_own_stream, requests)) == list(map(recommender.predict, requests))


def test_a_servers_call_is_silent_and_its_restocking_shares_the_model(device):
    recommender, _ = trained("plain", device)
    unknown = {"user": [1], "item": [4321], "time": [0], "shop": [4321]}
    expected, warned = outcome(lambda: recommender.predict(unknown))
    arrays = {name: pa.array(values) for name, values in unknown.items()}
    assert warned
    assert outcome(lambda: predict_arrays(recommender, arrays, 1)) == (expected, set())

    stocked = restocked(recommender, {"item": [5, 7], "stock": [0, 2]})
    assert stocked.model is recommender.model
    for lowest, items in [(0, {7}), (-1, {5, 7}), (0, {7})]:
        assert set(stocked.predict(events()[:1], where=[("stock", ">", lowest)])["items"][0].as_py()) == items
    assert restocked(stocked, {"item": [4321], "stock": [1]}).model is not recommender.model


def test_wide_arrow_tables_give_the_features_of_dicts_as_their_schema_changes(device):
    random = np.random.default_rng(0)
    numbers, ids, texts = ([f"{kind}{number}" for number in range(3)] for kind in "nit")
    columns = {name: random.normal(size=50) for name in numbers}
    columns |= {name: random.integers(9, size=50) for name in ids}
    columns |= {name: random.integers(9, size=50).astype(str).tolist() for name in texts}
    workflow = hr.Workflow((numbers >> ops.Normalize()) + ([*ids, *texts] >> ops.Categorify()))
    model = Recorder(workflow.fit(hr.Dataset(pa.table(columns), device=device)).output_schema, device)
    recommender = hr.Recommender(workflow, model)
    table = request_from(pa.table(columns), 20, random, 0.2).append_column("note", [list(range(20))])

    def with_column(name, values):
        return table.set_column(table.column_names.index(name), name, values)

    requests = [
        table,
        table.slice(11, 1),
        table.select(table.column_names[::-1]),
        pa.concat_tables([table, table]),
        with_column("i1", table["i1"].cast(pa.int32())),
        with_column("t1", table["t1"].dictionary_encode()),
        with_column("t2", pa.nulls(20)),
    ]
    for request in requests:
        for keep in ([], ["t0"], ["note"]):
            model.batches = []
            found, expected = (
                outcome(partial(recommender.predict, each, keep=keep))
                for each in (request, request.to_pydict())
            )
            assert (found[0].to_pydict(), found[1]) == (expected[0].to_pydict(), expected[1])
            assert str(model.batches[0]) == str(model.batches[1])  # As text, NaN equals NaN.
