"""NVTabular's spellings that the example scripts do not use, and the mistakes that scripts make."""

import json
import pickle
import re
import shutil
from functools import reduce
from importlib import import_module
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
import headrace.compat.nvtabular as nvt
from headrace.compat import names
from headrace.compat.merlin.core.utils import download_file
from headrace.compat.merlin.dag import ColumnSelector, Subgraph
from headrace.compat.merlin.models.utils.dataset import unique_rows_by_features
from headrace.compat.merlin.models.utils.example_utils import workflow_fit_transform
from headrace.compat.merlin.schema import ColumnSchema, Schema, Tags
from headrace.compat.nvtabular import ops
from headrace.compat.nvtabular.loader.torch import TorchAsyncItr
from headrace.compat.transformers4rec.utils.data_utils import save_time_based_splits
from tests.ops.harness import chunks_of

TESTS = Path(__file__).parents[1]
ROWS = pd.DataFrame(
    {
        "user": [1, 2, 1, 3, 1, 2],
        "item": ["a", "b", "b", None, "b", "a"],
        "tags": [["x"], [], ["x", "y"], ["y"], ["x"], ["x"]],
        "price": [1.0, 2.0, 3.0, np.nan, 5.0, 6.0],
        "click": [0, 1, 0, 1, 1, 0],
    }
)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def dataset(device):
    return nvt.Dataset(ROWS, npartitions=2, device=device)


def columns_of(data):
    return data.to_arrow().to_pydict()


def test_the_table_of_names_is_in_step_with_the_code():
    page = (TESTS.parent / "docs/migration.md").read_text()
    rows = [line.strip("| ").split(" | ") for line in page.partition("## Merlin's names")[2].splitlines()]
    rows = rows[next(number for number, row in enumerate(rows) if row[0].startswith("---")) + 1 :]
    rows = rows[: rows.index([""])]
    refused = {" ".join(re.findall("`(.*?)`", row[0])): row[2] for row in rows if row[1] == "Not offered"}
    assert refused == {these: f"Use {advice}." for these, advice in names.INSTEAD.items()}

    modules = [import_module(names.PREFIX + each) for each in {"nvtabular", *names.ALIASES.values()}]
    offered = {name: getattr(module, name) for module in modules for name in module.__all__}
    listed = {name for row in rows if row[1] != "Not offered" for name in re.findall("`(.*?)`", row[0])}
    for name in listed:
        first, *members = name.split(".")
        reduce(getattr, members, offered[first])
    assert set(offered) - {name.split(".")[0] for name in listed} == {"io", "ops", "workflow"}


def test_a_name_that_is_not_offered_gives_the_alternative():
    owners = {
        "Workflow": nvt.Workflow(["user"]),
        "Dataset": nvt.Dataset(ROWS),
        "Node": ["user"] >> ops.Categorify(),
        "ColumnSchema": ColumnSchema("user"),
        "Categorify": ops.Categorify(),
        "DataStats": ops.DataStats(),
    }
    for these, advice in names.INSTEAD.items():
        for name in these.split():
            owner, _, member = name.rpartition(".")
            if owner in owners or not owner:
                assert not hasattr(owners.get(owner, nvt), member)
                with pytest.raises(AttributeError, match=re.escape(advice)):
                    getattr(owners.get(owner, nvt), member)
            else:
                with pytest.raises(ModuleNotFoundError, match=re.escape(advice)):
                    import_module(f"{names.PREFIX}{name}.inner")
    with pytest.raises(ImportError, match=r"hr\.local_cluster"):
        from headrace.compat.merlin.core.utils import Distributed  # noqa: F401
    with pytest.raises(ImportError, match="Did you mean Categorify"):
        from headrace.compat.nvtabular.ops import Categorfy  # noqa: F401


def test_merlins_modules_hold_the_same_objects():
    for alias, home in names.ALIASES.items():
        starred = {}
        exec(f"from {names.PREFIX}{alias} import *", starred)
        module = import_module(names.PREFIX + home)
        assert all(starred[name] is getattr(module, name) for name in module.__all__), alias
    assert nvt.ops.categorify.Categorify is ops.Categorify


def test_frames_from_a_dataset(dataset):
    for frame in (dataset.to_ddf().compute(), pd.concat(dataset.to_iter()), dataset.persist().compute()):
        assert pa.Table.from_pandas(frame).to_pydict() == pa.Table.from_pandas(ROWS).to_pydict()
    assert dataset.to_ddf(["user", "price"]).groupby("user")["price"].sum().compute()[1] == 9
    assert (dataset.npartitions, dataset.to_ddf().npartitions, len(dataset.to_iter(epochs=2))) == (2, 2, 12)
    assert [len(frame) for frame in dataset.repartition(3).to_iter(columns="user", indices=[2])] == [2]
    assert (dataset.head(2)["user"].tolist(), dataset.tail(1)["price"].tolist()) == ([1, 2], [6])
    assert columns_of(nvt.Dataset(dd.from_pandas(ROWS[["user"]], npartitions=3))) == {"user": list(ROWS.user)}
    beside = dd.concat([dataset.to_ddf("user"), dataset.to_ddf("click")], axis=1)
    assert beside.known_divisions
    assert beside.compute().equals(ROWS[["user", "click"]])
    dataset.to_cpu()
    assert dataset.cpu
    merged = nvt.Dataset.merge(dataset, nvt.Dataset(pd.DataFrame({"user": [3], "age": [40]})), on="user")
    assert columns_of(merged)["age"] == [40]


def test_a_dask_frame_keeps_its_lists_and_partitions():
    dataset = nvt.Dataset(dd.from_pandas(ROWS, npartitions=3))
    assert (columns_of(dataset)["tags"], dataset.npartitions) == (ROWS["tags"].tolist(), 3)


def test_after_shuffle_by_keys_no_key_is_in_two_frames(dataset):
    frames = nvt.Workflow(["user"]).fit_transform(dataset.shuffle_by_keys("user")).to_ddf()
    assert sorted(frames.map_partitions(pd.DataFrame.drop_duplicates).compute()["user"]) == [1, 2, 3]


def test_a_download_is_unpacked():
    Path("site").mkdir()
    ROWS.to_parquet("site/rows.parquet")
    download_file(Path(shutil.make_archive("rows", "zip", "site")).as_uri(), "data/rows.zip")
    assert sorted(file.name for file in Path("data").iterdir()) == ["rows.parquet", "rows.zip"]


def test_pandas_arguments_for_text():
    Path("rows.csv").write_text("a;b;c\nff000001;2;3\n;4;5\n")
    options = {"delimiter": ";", "header": 0, "names": ["x", "y", "z"], "usecols": ["x", "z"]}
    assert columns_of(nvt.Dataset("rows.csv", dtypes={"x": "hex"}, **options)) == {
        "x": [0xFF000001 - 2**32, None],
        "z": [3, 5],
    }
    mixed = nvt.Dataset(pd.DataFrame({"n": [10], "s": ["10"]}), dtypes={"n": "hex", "s": "hex"})
    assert columns_of(mixed) == {"n": [10], "s": [16]}


def test_dates_in_text_stay_text_unless_they_are_named():
    Path("rows.csv").write_text("a,b,c\n2020-01-02,2020-01-03 04:05:06,7\n2020-01-02,2020-01-04,8\n")
    frame = nvt.Dataset("rows.csv", parse_dates=["b"], dtype={"c": "int8"}, low_memory=False).compute()
    expected = pd.read_csv("rows.csv", dtype={"c": "int8"}).astype({"b": "datetime64[ns]"})
    assert frame.equals(expected)


def test_a_schema_tags_and_chooses_columns_but_hides_no_rows(dataset):
    whole = dataset.schema
    dataset.schema = Schema([ColumnSchema("user", tags=[Tags.USER_ID]), "click"])
    dataset.schema["click"] = dataset.schema["click"].with_tags(Tags.TARGET)
    features, labels = next(iter(TorchAsyncItr(dataset, cats=["user"], batch_size=6)))
    assert (list(features), labels.tolist()) == (["user"], list(ROWS.click))
    assert list(dataset.head().columns) == list(ROWS)
    tagged = nvt.Workflow(ColumnSelector(tags=[Tags.USER]) >> ops.Categorify).fit(dataset)
    assert tagged.output_dtypes == {"user": np.int64}
    dataset.schema = whole
    assert dataset.schema == whole == hr.Dataset(ROWS).schema == pickle.loads(pickle.dumps(dataset.schema))
    with pytest.raises(hr.HeadraceError, match="no column 'usr'"):
        nvt.Dataset(ROWS, schema=Schema(["usr"]))


def test_schemas():
    item = ColumnSchema("item", ["item_id", "categorical"], {"domain": {"min": 0, "max": 9}}, np.int32)
    schema = Schema([item, ColumnSchema("shop", [Tags.ITEM]), ColumnSchema("seen", is_list=True), "y"])
    assert (item.cardinality, item.properties["embedding_sizes"]) == (
        10,
        {"cardinality": 10, "dimension": 16},
    )
    assert item.with_tags([Tags.CONTINUOUS]).with_name("x").tags == {"item_id", "item", "id", "continuous"}
    assert schema.select_by_tag(Tags.ITEM_ID).column_names == ["item"]
    assert schema.select_by_tag([Tags.ITEM_ID, Tags.USER_ID]).column_names == ["item", "shop"]
    assert schema.remove_by_tag(Tags.ITEM).remove_col("y").first.is_ragged
    assert schema.select_by_name(["y", "absent"]) == schema[["y"]] == schema - schema.without("y")
    assert schema.apply(ColumnSelector(["y"], tags=[Tags.ID])).column_names == ["y", "item"]
    assert (schema + Schema([ColumnSchema("item", ["new"])]))["item"] == item.with_tags("new")
    assert schema.to_pandas()["properties.domain.max"][0] == 9


def test_a_folder_keeps_its_other_files_and_loses_its_old_parts(dataset):
    dataset.repartition(3).to_parquet("out")
    nvt.Workflow(["user"]).save("out/workflow")
    dataset.to_parquet("out", dtypes={"price": np.int8, "user": "str"}, labels=["click"])
    expected = {
        "part_0.parquet",
        "part_1.parquet",
        "workflow",
        "schema.pbtxt",
        "_metadata.json",
        "_file_list.txt",
    }
    assert {file.name for file in Path("out").iterdir()} == expected
    last = pq.read_table("out/part_1.parquet").to_pydict()
    assert (last["price"], last["user"]) == ([None, 5, 6], ["3", "1", "2"])
    assert json.loads(Path("out/_metadata.json").read_text())["labels"] == [{"col_name": "click", "index": 4}]
    with pytest.raises(hr.HeadraceError, match="own input"):
        nvt.Dataset("out/*.parquet").to_parquet("out")
    nvt.Dataset("out/*.parquet").to_parquet("out", output_files=["all.parquet"])
    assert (len(pq.read_table("out/all.parquet")), len(pq.read_table("out/part_0.parquet"))) == (6, 3)

    dataset.to_parquet("by_user", partition_on="user")
    with pytest.raises(hr.HeadraceError, match="overwrite=True"):
        dataset.slice(0, 1).to_parquet("by_user", partition_on="user")
    dataset.slice(0, 1).to_parquet("by_user", partition_on="user", overwrite=True)
    assert nvt.Dataset("by_user").num_rows == 1


def test_a_folder_is_read_without_the_workflow_inside_it(dataset):
    workflow = nvt.Workflow(["user"] >> ops.Categorify(out_path="out/stats"))
    workflow.fit_transform(dataset).to_parquet("out")
    workflow.save("out/workflow")
    written = nvt.Dataset("out")
    assert (columns_of(written), written.schema) == ({"user": [3, 4, 3, 5, 3, 4]}, workflow.output_schema)
    with pytest.warns(UserWarning, match="changes a copy"):
        workflow.output_schema["user"] = written.schema["user"].with_tags("mine")
    Path("out/_metadata.json").write_text("{}")
    with pytest.raises(hr.HeadraceError, match="lists no files"):
        nvt.Dataset("out")


def test_outputs_go_to_a_url(dataset, memory):
    url = memory.url
    workflow = nvt.Workflow(["user"] >> ops.Categorify(out_path=url))
    for _ in range(2):
        workflow.fit_transform(dataset).to_parquet(f"{url}/out")
        workflow.save(f"{url}/workflow")
        save_time_based_splits(dataset, f"{url}/days", "user", "price")
    expected = columns_of(nvt.Workflow.load(f"{url}/workflow").transform(dataset))
    assert columns_of(nvt.Dataset(f"{url}/out")) == expected
    assert pd.read_parquet(f"{url}/categories/unique.user.parquet")["user"].tolist() == [1, 2, 3]
    assert nvt.Dataset(f"{url}/days/1").num_rows == 3


def test_the_schema_file_reads_back(dataset):
    graph = (["tags"] >> ops.Categorify() >> ops.ListSlice(2)) + (["price"] >> ops.AddTags(['é "q"']))
    workflow = nvt.Workflow(graph)
    workflow.fit_transform(dataset).to_parquet("out", output_files=1)
    table = pq.read_table("out/part_0.parquet")
    pq.write_table(table.replace_schema_metadata(), "out/part_0.parquet")
    assert nvt.Dataset("out").schema == workflow.output_schema


def test_of_unlike_columns_with_one_name_the_last_is_kept(dataset):
    first = ["user"] >> ops.Categorify() >> ops.TagAsUserID()
    second = ["user", "item"] >> ops.Categorify(freq_threshold={"user": 3, "shop": 1})
    with pytest.warns(UserWarning, match="column 'user', computed in different|names 'shop'") as warned:
        result = nvt.Workflow(first + second).fit_transform(dataset)
    assert len(warned) == 2
    assert columns_of(result)["user"] == [3, 2, 3, 2, 3, 2]
    assert (result.schema["user"].cardinality, Tags.USER_ID in result.schema["user"].tags) == (4, True)


def test_nodes_and_operators_show_what_was_fitted(dataset):
    median, scale = ops.FillMedian(), ops.NormalizeMinMax()
    users, tags = ["user"] >> ops.Categorify(out_path="stats"), ["tags"] >> ops.Categorify()
    both = users + tags
    with pytest.raises(hr.HeadraceError, match="not fitted"):
        ops.get_embedding_sizes(users)
    graph = both + (["price"] >> median >> scale) + (["item"] >> ops.FillMissing)
    assert nvt.Workflow(graph).fit_schema(dataset.schema).output_schema.names == [
        "user",
        "tags",
        "price",
        "item",
    ]
    assert columns_of(nvt.Workflow(graph).fit_transform(dataset))["item"][3] == "0"
    assert (median.medians, scale.mins, scale.maxs) == ({"price": 3}, {"price": 1}, {"price": 6})
    assert ops.get_embedding_sizes(both) == ({"user": (6, 16)}, {"tags": (5, 16)})
    assert (both.output_columns.names, users.op.freq_threshold) == (["user", "tags"], 0)
    assert (users.input_columns.names, users.input_schema.first.cardinality) == (["user"], None)
    assert [tag.value for tag in users.output_schema.first.tags] == ["categorical"]
    assert pd.read_parquet("stats/categories/unique.user.parquet")["user"].to_dict() == {3: 1, 4: 2, 5: 3}
    assert '"#0" -> "#1"' in users.graph.source
    assert "#0 >> Categorify(dtype=int64)" in repr(users.graph)


def test_folds_apply_to_the_dataset_of_the_fit_however_it_is_opened():
    ROWS.to_parquet("train.parquet")
    ROWS.to_parquet("valid.parquet")
    workflow = nvt.Workflow(["user"] >> ops.TargetEncoding("click", fold_seed=None)).fit(
        nvt.Dataset("train.parquet")
    )
    ours = hr.Workflow(["user"] >> hr.ops.TargetEncoding("click", fold_seed=None))
    folded, whole = ours.fit_transform(ROWS).to_dict("list"), ours.transform(ROWS).to_dict("list")
    assert columns_of(workflow.transform(nvt.Dataset("train.parquet"))) == folded != whole
    assert columns_of(workflow.transform(nvt.Dataset("valid.parquet"))) == whole


def test_inputs_are_removed_and_subgraphs_taken_with_their_statistics(dataset):
    items = Subgraph("items", ["item"] >> ops.Categorify() >> ops.TagAsItemID())
    encoded = ["user"] >> ops.TargetEncoding("click", kfold=1)
    liked = ["click"] >> ops.Rename(name="liked") >> ops.Normalize()
    kept = items + encoded + liked + ["price"] >> ops.Dropna()
    workflow_fit_transform(
        kept["item", "TE_user_click", "liked"] + (kept["price"] >> ops.Normalize()), dataset, ROWS, "out"
    )
    workflow = nvt.Workflow.load("out/workflow")
    expected = workflow.transform(ROWS).drop(columns="liked")
    assert workflow.remove_inputs(["click"]) is workflow
    workflow.save("out/workflow")
    for each in (workflow, nvt.Workflow.load("out/workflow")):
        assert each.input_dtypes == {"user": np.int64, "item": object, "price": np.float64}
        assert each.transform(ROWS.drop(columns="click")).equals(expected)
        part = each.get_subworkflow("items")
        assert part.input_schema.names == ["item"]
        assert part.transform(ROWS[["item"]])["item"].tolist() == [4, 3, 3, 1, 3, 4]
    assert columns_of(unique_rows_by_features(nvt.Dataset("out/train"), Tags.ITEM)) == {"item": [4, 3]}


def test_a_renamed_target_is_removed_by_its_new_name(dataset):
    graph = (["click"] >> ops.Rename(name="liked")) + (["user"] >> ops.Categorify()) + ["price"]
    workflow = nvt.Workflow(graph).fit(dataset).remove_inputs(["price"]).remove_inputs(["liked"])
    workflow.save("saved")
    for each in (nvt.Workflow.load("saved"), workflow, workflow.fit(dataset)):
        assert each.transform(ROWS[["user"]]).to_dict("list") == {"user": [3, 4, 3, 5, 3, 4]}


def test_a_function_whose_frame_is_optional_gets_it(dataset):
    total = ops.LambdaOp(lambda col, df=None: col if df is None else col + df["click"], dependency=["click"])
    nvt.Workflow((["user"] >> total) + (["click"] >> ops.LambdaOp(lambda col, k=2: col * k))).fit(
        dataset
    ).save("out")
    result = nvt.Workflow.load("out", allow_imports=True).transform(dataset)
    assert columns_of(result) == {"user": list(ROWS.user + ROWS.click), "click": list(2 * ROWS.click)}


def scripted():
    """A graph of code that cannot be imported. The sample workflow_merlin is its fit on ROWS."""

    class Scaled(ops.StatOperator):
        step = 10

        def fit(self, col_selector, ddf):
            return ddf[col_selector.names].max()

        def fit_finalize(self, dask_stats):
            self.peaks = dask_stats.to_dict()

        def output_column_names(self, columns):
            return [self.named(name) for name in columns]

        def dependencies(self):
            return ["click"]

        @staticmethod
        def named(name):
            return f"{name}_scaled"

        def transform(self, columns, df):
            for name in columns:
                df[self.named(name)] = df[name] * self.step // self.peaks[name] + df["click"]
            return df

    nth = ["click"] >> ops.LambdaOp(lambda _, df: df.groupby("user").cumcount(), dependency=["user"])
    return Subgraph("scaled", ["user"] >> Scaled()) + (nth >> ops.Rename(name="nth"))


def test_a_scripts_code_sees_all_the_rows_that_it_needs_and_is_saved(dataset):
    expected = {"user_scaled": [3, 7, 3, 11, 4, 6], "nth": [0, 0, 1, 0, 2, 1]}
    with chunks_of(2), pytest.warns(UserWarning, match="gets all the rows at once"):
        workflow = nvt.Workflow(scripted()).fit(dataset)
    workflow.save("saved")
    with pytest.raises(hr.HeadraceError, match="allow_imports=True"):
        nvt.Workflow.load("saved")
    for folder in ("saved", TESTS / "samples/workflow_merlin"):
        loaded = nvt.Workflow.load(folder, allow_imports=True)
        with chunks_of(2):
            assert columns_of(loaded.transform(dataset)) == expected
        assert loaded.subworkflows == ["scaled"]
    with pytest.raises(hr.HeadraceError, match="cannot be fitted again"):
        loaded.fit(dataset)
    assert loaded.transform(ROWS).to_dict("list") == expected
    with pytest.raises(hr.HeadraceError, match="not fitted: Scaled"):
        nvt.Workflow(scripted()).transform(dataset)


def test_splits_replace_only_splits(dataset):
    for _ in range(2):
        save_time_based_splits(dataset, "days", "user", "price", val_size=0.5, test_size=0)
    assert sorted(pd.read_parquet("days/1")["price"]) == [1, 3, 5]
    Path("days/notes.txt").write_text("mine")
    with pytest.raises(hr.HeadraceError, match=r"notes\.txt"):
        save_time_based_splits(dataset, "days", "user", "price")


def test_a_model_trains_on_its_datasets_and_holds_its_workflow(dataset):
    graph = (["user"] >> ops.Categorify()) + (["price"] >> ops.FillMissing() >> ops.Normalize())
    workflow = nvt.Workflow(graph + (["click"] >> ops.AddTags([Tags.TARGET])))
    train = workflow.fit_transform(dataset)
    model = hr.models.DLRM(train.schema, width=4)
    hr.Trainer(model, batch_size=6, epochs=1, checkpoint_dir="checkpoints").fit(train)
    recommender = hr.Recommender(workflow, model)
    recommender.save("model")
    scores = [each.predict(ROWS)["score"].tolist() for each in (recommender, hr.Recommender.load("model"))]
    assert scores[0] == pytest.approx(scores[1])


class Overriding(ops.LogOp):
    def transform(self, col_selector, df):
        return df


class FirstRows(ops.Operator):
    def __init__(self, like):
        self.like = like

    def transform(self, col_selector, df):
        return df[: len(self.like)]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda rows: nvt.Dataset("x.avro", engine="avro"), "no engine 'avro'"),
        (lambda rows: nvt.Dataset("x.csv", header=3), "no header=3"),
        (lambda rows: nvt.Dataset("x.csv", dtype=str), "dtype as a dict"),
        (
            lambda rows: nvt.Workflow(["user"] >> FirstRows("ab")).fit(rows),
            "FirstRows's transform gave 2 rows",
        ),
        (lambda rows: nvt.Workflow(["user"] >> FirstRows(ROWS)).fit(rows).save("out"), "attribute 'like'"),
        (lambda rows: rows.to_parquet("out", dtypes={"prise": int}), "Did you mean 'price'"),
        (lambda rows: rows.to_parquet("out", cats=["usr"]), "Did you mean 'user'"),
        (lambda rows: rows.to_parquet("out", dtypes={"item": "hex"}, shuffle="full"), "shuffle is 'full'"),
        (lambda rows: rows.to_parquet("out", preserve_files=True), "preserve_files needs"),
        (lambda rows: rows.to_parquet("out", output_files=["../a"]), "cannot name an output file"),
        (lambda rows: rows.to_parquet("out", write_hugectr_keyset=True), "no keyset"),
        (lambda rows: ops.TargetEncoding("click", drop_folds=False), "no column of folds"),
        (lambda rows: ["price"] >> Overriding(), "cannot be called or overridden"),
        (lambda rows: hr.Workflow(scripted()).fit(rows), "headrace.compat.nvtabular"),
        (lambda rows: nvt.Workflow(["user"]).fit(rows).remove_inputs(["user"]), "no output columns"),
        (lambda rows: nvt.Workflow(["user"]).get_subworkflow("x"), "no Subgraph 'x'"),
        (lambda rows: nvt.Workflow(["user"]).save("out", "auto"), "no modules by value"),
        (lambda rows: save_time_based_splits(rows, "out", "user", "price", 0.6, 0.6), "at most 1"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(hr.HeadraceError, match=message):
        mistake(nvt.Dataset(ROWS))
    assert not Path("out").exists()
