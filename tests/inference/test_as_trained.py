"""A prediction reads a row as training did, in whatever form it comes, and warns of unlike rows."""

import json
import shutil
import warnings
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace as hr
from headrace import ops

START = datetime(2024, 3, 1)


def transformed(workflow, rows, device):
    """It must be the same for a few rows, for more, and for a Dataset."""
    table = pa.table(rows)
    few = pa.table(workflow.transform(rows, device=device)).to_pydict()
    many = workflow.transform(pa.concat_tables([table] * 1100), device=device)
    lazy = workflow.transform(hr.Dataset(rows, device=device)).to_arrow()
    assert few == many[: len(table)].to_pydict() == lazy.to_pydict()
    return few


def one(values, dtype=None):
    return pa.table({"x": pa.array(values, dtype)})


HASHING = {
    "bucket": lambda: ["x"] >> ops.HashBucket(1000),
    "cross": lambda: (["x"] + (["x"] >> ops.Rename(name="y"))) >> ops.HashedCross(1000),
    "filled": lambda: ["x"] >> ops.FillMissing(9) >> ops.HashBucket(1000),
    "derived": lambda: ["x"] >> ops.Derive(x=hr.col("x") + 1) >> ops.HashBucket(1000),
    "unseen": lambda: ["x"] >> ops.Categorify(num_buckets=1000),
}


@pytest.mark.parametrize("graph", HASHING)
@pytest.mark.parametrize(
    ("fitted", "given"),
    [
        (one([5, 6, None]), pd.DataFrame({"x": [5, 6, None]})),
        (one([5, 6, None]), one([" 5", "6.0", ""])),
        (one([5.0, 6.0, None]), one([5, 6, None], pa.int8())),
        (one([0.1, 0.2, None], pa.float32()), one([0.1, 0.2, None])),
    ],
)
def test_a_value_keeps_its_bucket_in_another_type(device, graph, fitted, given):
    workflow = hr.Workflow(HASHING[graph]()).fit(fitted[:1])
    assert transformed(workflow, given, device) == workflow.transform(fitted).to_pydict()


@pytest.mark.parametrize(
    ("fitted", "given"),
    [
        (one([50, 7, None]), one(["50", "7", None])),
        (one([50, 7, None]), pd.DataFrame({"x": pd.Categorical(["50", "7", None])})),
        (one(["50", "7", None]), pd.DataFrame({"x": [50, 7, None]})),
        (one([[50, 7], [], None]), one([["50", "7"], [], None])),
        (one([["50"], ["7"], None]), one([[1.0], [50.0], [7.0], None])[1:]),
        (one([Decimal(50), None]), one([50, None])),
        (one([50, None]), one([Decimal(50), None])),
        (one([UUID(int=7).bytes], pa.binary(16)).cast(pa.schema({"x": pa.uuid()})), one([str(UUID(int=7))])),
        (one([True, False, None]), one(["yes", "No", None])),
        (one([START, None], pa.timestamp("s")), one([START, None], pa.timestamp("ns"))),
        (one([START, None], pa.timestamp("s")), one(["2024-03-01T00:00:00.25", None])),
        (one([START.date(), None]), one([START, None])),
        (one([START], pa.timestamp("us", "UTC")), one(["2024-03-01T02:00:00+02:00"])),
    ],
)
def test_an_id_is_found_in_another_type(device, fitted, given):
    workflow = hr.Workflow(["x"] >> ops.Categorify()).fit(fitted)
    assert transformed(workflow, given, device) == workflow.transform(fitted).to_pydict()


@pytest.mark.parametrize(
    ("op", "fitted", "given", "cause"),
    [
        (ops.Categorify(), one([50]), one(["fifty"]), "fifty"),
        (ops.HashBucket(9), one([50]), one([2.5]), "2.5"),
        (
            ops.Categorify(),
            one([2**60 + 1]),
            pd.DataFrame({"x": [2**60 + 1, None]}),
            "loses its last digits.*Int64",
        ),
        (ops.HashBucket(9), one(["True"]), one([True]), "spelled"),
        (ops.Categorify(), one([START]), one([START.replace(tzinfo=UTC)]), "time zone"),
        (ops.HashBucket(9), one([START]), one([1709251200]), "unit"),
    ],
)
def test_a_value_that_has_no_fitted_form_is_refused(op, fitted, given, cause):
    workflow = hr.Workflow(["x"] >> op).fit(fitted)
    for work in (lambda: workflow.transform(given), lambda: workflow.transform(hr.Dataset(given)).to_arrow()):
        with pytest.raises(
            hr.HeadraceError, match=f"Column 'x' was .* when the workflow was fitted.*{cause}"
        ):
            work()


def test_quantities_and_copied_columns_keep_their_values(device):
    graph = (["x"] >> ops.Clip(max_value=9)) + (["id"] >> ops.Categorify()) + ["note"]
    workflow = hr.Workflow(graph).fit(pa.table({"x": [1], "id": [2], "note": [3]}))
    for x in (2.5, "2.5"):
        rows = pa.table({"x": [x], "id": [2.5], "note": ["n/a"]})
        assert transformed(workflow, rows, device) == {"x": [2.5], "id": [2], "note": ["n/a"]}


def test_times_that_only_order_keep_their_fractions_and_others_take_the_fitted_unit(device):
    fitted = pa.table({"user": [1], "item": [1], "time": pa.array([START], pa.timestamp("s"))})
    times = [START + timedelta(milliseconds=late) for late in (2600, 2400, 0)]
    rows = pa.table({"user": [1, 1, 1], "item": [3, 2, 1], "time": times})
    grouping = hr.Workflow(rows.column_names >> ops.Groupby("user", sort_cols="time", aggs={"item": "list"}))
    assert grouping.fit(fitted).transform(rows, device=device)["item_list"].to_pylist() == [[1, 2, 3]]
    counting = hr.Workflow(["time"] >> ops.LambdaOp(lambda times: times.astype("int64"))).fit(fitted)
    in_seconds = counting.transform(fitted)["time"][0].as_py()
    assert transformed(counting, rows, device)["time"] == [in_seconds + 2, in_seconds + 2, in_seconds]


def test_int96_times_take_the_nanoseconds_that_the_first_release_read_them_in(tmp_path):
    pq.write_table(
        one([START]), tmp_path / "a.parquet", use_deprecated_int96_timestamps=True, store_schema=False
    )
    workflow = hr.Workflow(["x"] >> ops.Derive(n=hr.col("x").cast("int64")))
    workflow.fit(hr.Dataset(tmp_path, dtypes={"x": "timestamp[ns]"}))
    assert workflow.transform(hr.Dataset(tmp_path)).head()["n"].to_pylist() == [1709251200 * 10**9]


class Sum(torch.nn.Module):
    def forward(self, batch):
        return sum(batch[name].float().nan_to_num(-3) for name in batch.schema.names) / 1000


def test_kept_columns_come_back_as_they_were_given(device, tmp_path):
    fitted = pa.table({"id": [5], "time": pa.array([START], pa.timestamp("s"))})
    recommender = hr.Recommender(hr.Workflow(["id", "time"] >> ops.HashBucket(999)).fit(fitted), Sum())
    rows = pa.table({"id": ["05"], "time": [START + timedelta(milliseconds=5)]})
    written = recommender.predict_to_parquet(hr.Dataset(rows, device=device), tmp_path, keep=["id", "time"])
    expected = rows.to_pydict() | recommender.predict(fitted).to_pydict()
    assert recommender.predict(rows, keep=["id", "time"]).to_pydict() == expected
    assert written.to_arrow().to_pydict() == {**expected, "score": pytest.approx(expected["score"])}


@pytest.mark.parametrize(
    ("trained_on", "options", "given", "expected"),
    [
        ("n;x\n1;1.234,5\n2;2.500\n", {}, "n;x\n1;2.500\n", [2500]),
        ("n;x\n1;1.234,5\n2;2.500\n", {}, "n,x\n1,2.5\n", [2.5]),
        ("n,x\n1,14/03/2024\n", {}, "n,x\n1,2024-02-01\n", [datetime(2024, 2, 1).date()]),
        ("n,x\n1,a\n2,1.10\n", {}, "n,x\n1,1.10\n2,1.1\n", ["1.10", "1.1"]),
        ("n,x\n1,-\n2,3.5\n", {"null_words": ["-"]}, "n,x\n1,-\n2,4.5\n", [None, 4.5]),
    ],
)
def test_a_saved_workflow_reads_text_as_its_training_data_was_read(
    tmp_path, trained_on, options, given, expected
):
    (tmp_path / "train.csv").write_text(trained_on)
    (tmp_path / "new.csv").write_text(given)
    hr.Workflow(["x"]).fit(hr.Dataset(tmp_path / "train.csv", **options)).save(tmp_path / "workflow")
    workflow, new = hr.Workflow.load(tmp_path / "workflow"), hr.Dataset(tmp_path / "new.csv")
    assert workflow.transform(new).to_arrow()["x"].to_pylist() == expected
    assert workflow.transform(new.select(["x"]).slice(-1)).to_arrow()["x"].to_pylist() == expected[-1:]


def test_the_users_own_option_wins_and_text_ids_from_a_frame_stay_text(tmp_path):
    (tmp_path / "train.csv").write_text("n;x\n1;1.234,5\n")
    (tmp_path / "new.csv").write_text("n;x\n1;2.500\n")
    workflow = hr.Workflow(["x"]).fit(hr.Dataset(tmp_path / "train.csv"))
    assert workflow.transform(hr.Dataset(tmp_path / "new.csv", decimal=".")).head()["x"].to_pylist() == [2.5]
    of_ids = hr.Workflow(["x"] >> ops.Categorify()).fit(one(["2.500"]))
    assert of_ids.transform(hr.Dataset(tmp_path / "new.csv")).head()["x"].to_pylist() == [3]


def test_a_workflow_of_the_first_release_keeps_the_spaces_that_it_was_fitted_with(tmp_path):
    """That release read `1, Blue mug` with the space, so its vocabularies have it."""
    hr.Workflow(["x"] >> ops.Categorify()).fit(one([" Blue mug"])).save(tmp_path / "new")
    record = json.loads(
        (old := shutil.copytree(tmp_path / "new", tmp_path / "old") / "workflow.json").read_text()
    )
    old.write_text(json.dumps({key: record[key] for key in ("format", "nodes", "inputs", "states")}))
    hr.Workflow.load(old.parent).save(tmp_path / "saved again")
    (tmp_path / "rows.csv").write_text("n, x\n1, Blue mug\n2, Blue mug\n")
    for name, expected in {"old": 3, "saved again": 3, "new": 2}.items():
        ids = hr.Workflow.load(tmp_path / name).transform(hr.Dataset(tmp_path / "rows.csv")).head()["x"]
        assert ids.to_pylist() == [expected] * 2, name


def random_rows(random, count, null_rate):
    def column(values):
        return pa.array(values, mask=random.random(count) < null_rate)

    times = np.datetime64(START, "s") + random.integers(10**6, size=count).astype("timedelta64[s]")
    return pa.table(
        {
            "user": column(random.integers(10**9, 10**9 + 30, count)),
            "ad": column(random.integers(1000, size=count)),
            "code": column(
                random.choice(["007", "7", "12", "1.50", "x9"], count, p=[0.2, 0.3, 0.3, 0.15, 0.05])
            ),
            "mobile": column(random.random(count) < 0.5),
            "price": column(random.integers(10**5, size=count) / 100),
            "visits": column(random.integers(50, size=count)),
            "time": column(times),
        }
    )


@pytest.fixture(scope="module")
def recommender(device):
    graph = (
        (["user", "code", "mobile"] >> ops.Categorify(num_buckets=5))
        + (["ad", "time"] >> ops.HashBucket(97))
        + (["user", "ad"] >> ops.HashedCross(101))
        + (["price", "visits"] >> ops.FillMissing(0) >> ops.LogOp() >> ops.Normalize())
    )
    workflow = hr.Workflow(graph).fit(random_rows(np.random.default_rng(0), 500, 0.1))
    torch.manual_seed(0)
    return hr.Recommender(workflow, hr.models.DCN(workflow.output_schema).to(device).eval())


@pytest.mark.filterwarnings("ignore:Many ids|Some columns")
@settings(max_examples=12)
@given(seed=st.integers(0, 999), count=st.sampled_from([1, 2, 40]), null_rate=st.sampled_from([0, 0.3, 0.9]))
def test_every_form_of_the_same_rows_gives_the_same_features_and_scores(
    recommender, device, tmp_path_factory, seed, count, null_rate
):
    polars = pytest.importorskip("polars")
    rows, folder = (
        random_rows(np.random.default_rng(seed), count, null_rate),
        tmp_path_factory.mktemp("forms"),
    )
    pq.write_table(rows, folder / "rows.parquet")
    pyarrow.csv.write_csv(rows, folder / "arrow.csv")
    rows.to_pandas().to_csv(folder / "pandas.csv", index=False)
    lines = (json.dumps(row, default=datetime.isoformat) + "\n" for row in rows.to_pylist())
    (folder / "rows.jsonl").write_text("".join(lines))
    frames = [rows.to_pandas(), polars.from_arrow(rows), pd.DataFrame(rows.to_pylist())]
    features, scores = recommender.workflow.transform(rows), recommender.predict(rows)["score"]

    def check(form, found_features, found_scores):
        for name in features.column_names:
            np.testing.assert_allclose(
                found_features[name], features[name], 1e-5, 1e-6, err_msg=f"{form} {name}"
            )
        np.testing.assert_allclose(found_scores["score"], scores, 1e-5, 1e-6, err_msg=str(form))

    for frame in frames:
        check(type(frame), recommender.workflow.transform(frame), recommender.predict(frame))
    for number, source in enumerate([*sorted(folder.iterdir()), rows, *frames]):
        raw = hr.Dataset(source, device=device)
        written = recommender.predict_to_parquet(raw, folder / str(number))
        check(
            source if isinstance(source, Path) else type(source),
            recommender.workflow.transform(raw).to_arrow(),
            written.to_arrow(),
        )


def warnings_of(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    return [str(each.message) for each in caught]


@pytest.mark.parametrize("count", [200, 40_000])
def test_unseen_ids_and_empty_columns_are_named_with_their_rates(recommender, device, tmp_path, count):
    rows = random_rows(np.random.default_rng(1), count, 0)
    assert warnings_of(lambda: recommender.predict(rows)) == []
    strange = {
        "user": np.arange(count),
        "code": ["new", "new", "7", "new", "12"] * (count // 5),
        "price": pa.nulls(count, pa.float64()),
    }
    rows = pa.table(dict(zip(rows.column_names, rows.columns, strict=True)) | strange)
    raw = hr.Dataset(rows, device=device)
    for work in (lambda: recommender.predict(rows), lambda: recommender.predict_to_parquet(raw, tmp_path)):
        (message,) = warnings_of(work)
        assert "not seen in training: 'user' (100%), 'code' (60%). " in message
        assert "null in every row: 'price' (100%). " in message


def test_a_few_rows_get_a_warning_only_if_no_id_is_known(recommender):
    row = random_rows(np.random.default_rng(1), 1, 0).to_pydict() | {"user": [1], "price": [None]}
    assert warnings_of(lambda: recommender.predict(pa.table(row))) == []
    (message,) = warnings_of(lambda: recommender.predict(pa.table(row | {"code": ["new"], "mobile": [None]})))
    assert (
        "'user' (100%), 'code' (100%). Some columns are null in every row: 'mobile' (100%), 'price'"
        in message
    )


def test_ids_that_were_mostly_rare_in_training_get_no_warning_for_being_so_again():
    random = np.random.default_rng(0)
    trained_on, new = (one(random.zipf(1.05, 5000)) for _ in range(2))
    recommender = hr.Recommender(hr.Workflow(["x"] >> ops.Categorify(2)).fit(trained_on), Sum())
    assert np.mean(recommender.workflow.transform(new)["x"].to_numpy() == 2) > 0.6
    assert warnings_of(lambda: recommender.predict(new)) == []


def test_sessions_of_unseen_items_get_a_warning(device, tmp_path):
    def events(items):
        return pa.table({"session": np.arange(40) // 4, "item": items})

    ids = ["session"] + (["item"] >> ops.Categorify())
    workflow = hr.Workflow(ids >> ops.Groupby("session", aggs={"item": "list"})).fit(
        events(np.arange(40) % 5)
    )
    model = hr.models.NextItem(workflow.output_schema.select(["item_list"]), width=8).to(device)
    recommender, raw = hr.Recommender(workflow, model), hr.Dataset(events(np.arange(40) + 5), device=device)
    (message,) = warnings_of(lambda: recommender.predict_to_parquet(raw, tmp_path))
    assert message.startswith("Many ids were not seen in training: 'item_list' (100%). The predictions")


@pytest.mark.parametrize("extra", [pd.DataFrame({"x": [7, None]}), pd.DataFrame({"x": [None]}), one(["7"])])
@pytest.mark.parametrize("op", [ops.HashBucket(1000), ops.Categorify()])
def test_partial_fit_keeps_the_type_of_ids(op, extra):
    workflow = hr.Workflow(["x"] >> op).fit(one([5, 6]))
    before = workflow.transform(one([5, 6, None])).to_pydict()
    workflow.partial_fit(extra).partial_fit(pd.DataFrame({"x": [8, None]}))
    assert workflow.input_schema["x"].dtype == pa.int64()
    assert transformed(workflow, pd.DataFrame({"x": [5, 6, None]}), "cpu") == before


@pytest.mark.parametrize(
    ("trained_on", "options", "given", "expected"),
    [
        ("1;1.234,5\n", {}, ["2.500", "1.234,5", "", None], [2500, 1234.5, None, None]),
        ("1;1.234,5\n", {}, ["2.500"], [2500]),
        ("1;1.234,5\n", {}, ["2.5"], [2.5]),
        ("1;1,234.5\n", {}, ["2,500", "2.500"], [2500, 2.5]),
        ("1;-\n2;3.5\n", {"null_words": ["-"]}, ["-", "4.5"], [None, 4.5]),
        ("1;14/03/2024\n", {}, ["01/02/2024"], [datetime(2024, 2, 1).date()]),
        ("1;03/14/2024\n", {}, ["01/02/2024"], [datetime(2024, 1, 2).date()]),
    ],
)
def test_text_in_a_frame_is_read_as_the_training_file_was(
    device, tmp_path, trained_on, options, given, expected
):
    (tmp_path / "train.csv").write_text("n;x\n" + trained_on)
    workflow = hr.Workflow(["x"] >> ops.Derive(x=hr.col("x"))).fit(
        hr.Dataset(tmp_path / "train.csv", **options)
    )
    assert transformed(workflow, one(given), device) == {"x": expected}


def test_a_null_in_place_of_a_list_is_an_empty_list_and_a_single_value_is_refused(device, tmp_path):
    workflow = hr.Workflow(["x"] >> ops.Categorify()).fit(one([[1, 2], [3]]))
    recommender = hr.Recommender(workflow, hr.models.DCN(workflow.output_schema).to(device))
    (tmp_path / "rows.jsonl").write_text('{"x": null}\n')
    written = recommender.predict_to_parquet(
        hr.Dataset(tmp_path / "rows.jsonl", device=device), tmp_path / "out"
    )
    assert written.to_arrow()["score"].to_pylist() == pytest.approx(
        recommender.predict(one([[]]))["score"].to_pylist()
    )
    with pytest.raises(
        hr.HeadraceError, match=r"'x' is int64, but the model was trained on list.*Give a list"
    ):
        recommender.predict(one([1]))


def test_uuids_in_text_and_the_wide_integers_of_polars_are_ids(tmp_path):
    polars = pytest.importorskip("polars")
    (tmp_path / "rows.csv").write_text(f"n,x\n1,{UUID(int=7)}\n2,\n")
    assert hr.Dataset(tmp_path / "rows.csv", dtypes={"x": "uuid"}).head()["x"].to_pylist() == [
        UUID(int=7),
        None,
    ]
    workflow = hr.Workflow(["x"] >> ops.Categorify()).fit(one([2**63 + 5], pa.uint64()))
    assert workflow.transform(polars.DataFrame([{"x": 2**63 + 5}, {"x": None}]))["x"].to_list() == [3, 1]
    with pytest.raises(hr.HeadraceError, match=r"no type for some of \['x'\]"):
        workflow.transform(polars.DataFrame([{"x": 2**70}]))


@pytest.mark.parametrize(
    ("times", "is_in_order"),
    [
        (["2024-03-01", "2024-03-01 10:00:00"], True),
        (["2024-03-01T09:00:00Z", "2024-03-01T10:00:00Z"], True),
        (["0999", "1000"], True),
        (["first", "second"], True),
        (["2024-03-01T09:00:00", "2024-03-01 10:00:00"], False),
        (["2024-03-01 11:00:00+05:00", "2024-03-01 10:00:00+00:00"], False),
        (["2024-03-01 9:00:00", "2024-03-01 10:00:00"], False),
        (pa.array(["02/03/2024", "01/04/2024"]).dictionary_encode(), False),
        ([999, 1000], False),
    ],
)
def test_times_as_text_order_a_session_or_get_a_warning(device, times, is_in_order):
    fitted = pa.table({"user": [1], "item": [1], "time": ["2024-01-01 00:00:00"]})
    workflow = hr.Workflow(["user", "item"] >> ops.Groupby("user", sort_cols="time")).fit(fitted)
    rows, found = pa.table({"user": [1, 1], "item": [1, 2], "time": times}), []
    messages = warnings_of(
        lambda: found.extend(workflow.transform(rows, device=device)["item_list"].to_pylist())
    )
    assert (found == [[1, 2]]) == is_in_order
    assert ["sorts by 'time', which is text" in each for each in messages] == [True] * (not is_in_order)


@pytest.mark.parametrize(
    ("function", "fitted", "given", "expected"),
    [
        (lambda ids: ids.astype("string"), one([5]), pd.DataFrame({"x": [5, None]}), ["5", None]),
        (lambda ids: "n" + ids.astype(str), one([5.0]), one([5]), ["n5.0"]),
        (
            lambda sizes: sizes.map(lambda size: "large" if size > 2 else "small"),
            one([5]),
            one([2.5]),
            ["large"],
        ),
        (lambda times: times.dt.hour, one([START]), one([None]), [None]),
    ],
)
def test_a_function_gets_the_fitted_type_where_that_matters(device, function, fitted, given, expected):
    workflow = hr.Workflow(["x"] >> ops.LambdaOp(function)).fit(fitted)
    assert transformed(workflow, given, device) == {"x": expected}


def test_a_file_that_is_opened_again_gives_its_warning_once(tmp_path, caplog):
    lines = (f"{row % 3};{'about 1' if row == 5 else row};{['no', 'yes'][row % 2]}\n" for row in range(100))
    (tmp_path / "rows.csv").write_text("x;price;click\n" + "".join(lines))
    workflow = hr.Workflow(["x"] >> ops.Categorify()).fit(one(["007"]))
    for work in (
        lambda: workflow.transform(hr.Dataset(tmp_path / "rows.csv")),
        lambda: hr.train_ranking(tmp_path / "rows.csv", label="click", categorical="price", epochs=1),
    ):
        caplog.clear()
        work()
        assert sum("'about 1' cannot be read" in message for message in caplog.messages) == 1


def test_a_column_in_which_no_value_got_an_id_gives_no_warning():
    rows = pa.table({"request": np.arange(40), "shop": np.arange(40) % 2})
    recommender = hr.Recommender(hr.Workflow(rows.column_names >> ops.Categorify(2)).fit(rows), Sum())
    assert warnings_of(lambda: recommender.predict(rows)) == []
