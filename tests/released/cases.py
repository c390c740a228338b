"""The programs that made the samples, in public names only. Changing one parts it from its sample."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pyarrow as pa
import pytest
import torch

import headrace as hr
from headrace import ops
from headrace.models import DCN, DLRM, BinaryHead, NextItem, NextItemHead, RegressionHead
from tests.released.own_code import Clicks, Remainder, ShareOfPeak

SAMPLES = Path(__file__).parents[1] / "samples"
DATA = SAMPLES / "released_data"
CHECKPOINTS = SAMPLES / "released_checkpoints"
JOBS = SAMPLES / "released_jobs"
RECOMMENDERS = SAMPLES / "released_recommenders"
COMMANDS = SAMPLES / "released_commands"
OWN_OPS = SAMPLES / "released_own_ops"

TEXT_OPTIONS = {
    "names": ["session", "time", "item", "shop", "price", "click", "day"],
    "sep": ";",
    "encoding": "latin-1",
    "skip_lines": 1,
    "decimal": ",",
    "day_first": True,
    "null_words": ["none"],
    "dtypes": {"price": "float32"},
}


def read_json(file):
    return json.loads(file.read_text())


def events():
    return pa.Table.from_pylist(list(map(json.loads, (DATA / "events.jsonl").read_text().splitlines())))


def frame(**options):
    return hr.Dataset(events(), device="cpu", **options)


def file(name, folder=DATA, **options):
    return hr.Dataset(folder / name, device="cpu", **options)


parquet = partial(file, "events.parquet")
european_csv = partial(file, "european.csv", **TEXT_OPTIONS)
json_lines = partial(file, "events.jsonl")


def filtered_hive():
    return file("hive", filters=[[("click", "in", [0, 1]), ("time", ">", 3)], [("shop", "==", "north")]])


def plain_graph():
    return (
        (["item", "shop"] >> ops.Categorify())
        + (["price"] >> ops.FillMissing(1.5) >> ops.Normalize())
        + (["click"] >> ops.AddTags(["target"]))
    )


def listed_graph():
    return plain_graph() + (["labels"] >> ops.Categorify())


def rich_graph():
    stock = pa.table({"shop": ["north", "south"], "stock": [3.0, 8.0]})
    rows = ["session", "time", "item", "shop", "price", "click", "labels"] >> ops.Filter(
        (hr.col("time") > 2) & (hr.col("session") != 5)
    )
    rows = rows >> ops.JoinExternal(stock, on="shop")
    numbers = (
        (rows["price"] >> ops.FillMedian() >> ops.Clip(min_value=0) >> ops.LogOp())
        + (rows["stock"] >> ops.FillMissing(1))
        + (rows["time"] >> ops.Derive(late=hr.col("time") * 2 + 1))["late"]
        + (rows["shop"] >> ops.JoinGroupby(cont_cols=rows["time"], stats=["count", "mean"]))
    )
    return (
        (rows["item"] >> ops.Categorify(freq_threshold=2, num_buckets=3))
        + (rows["labels"] >> ops.ListSlice(-2) >> ops.Categorify())
        + (rows["session"] >> ops.HashBucket(5))
        + (rows[["item", "shop"]] >> ops.HashedCross(7))
        + (rows["time"] >> ops.Bucketize([20, 60]) >> ops.Rename(postfix="_bucket"))
        + (rows["time"] >> ops.NormalizeMinMax())
        + (rows["item"] >> ops.TargetEncoding(rows["click"], kfold=2, p_smooth=5))
        + (numbers >> ops.Normalize())
        + (rows["click"] >> ops.AddTags(["target"]))
    )


def staged_graph():
    """These ops change the rows or look across them, so a checkpoint names them with their arguments."""
    stock = pa.table({"shop": ["north", "south"], "stock": [3.0, 8.0]})
    rows = ["session", "item", "shop", "price", "click"] >> ops.Dropna()
    rows = rows >> ops.JoinExternal(stock, on="shop", how="inner")
    lags = rows["price"] >> ops.DifferenceLag("session", shift=[1, -1])
    return (
        (rows["item"] >> ops.Categorify())
        + (lags >> ops.FillMissing() >> ops.Normalize())
        + (rows["click"] >> ops.AddTags(["target"]))
    )


def own_graph():
    return (
        (["item"] >> ops.Categorify())
        + (["price"] >> ops.FillMissing(0) >> ShareOfPeak(scale=3))
        + (["time"] >> Remainder(7))
        + (["click"] >> ops.AddTags(["target"]))
    )


def session_graph():
    columns = (
        (["item"] >> ops.Categorify() >> ops.TagAsItemID())
        + (["shop"] >> ops.Categorify())
        + (["price"] >> ops.Normalize())
        + ["session", "time", "click"]
    )
    aggs = {"item": "list", "price": "list", "shop": "first", "click": ["max", "mean"]}
    return columns >> ops.Groupby("session", sort_cols="time", aggs=aggs)


def item_table():
    ids = range(3, 11)
    items = {
        "item_list": list(ids),
        "uses": [["in", "out"][: 1 + each % 2] for each in ids],
        "picture": [[each / 8, each % 3 / 2] for each in ids],
    }
    graph = (["uses"] >> ops.Categorify()) + (["picture"] >> ops.AddTags(["embedding"])) + "item_list"
    return hr.Workflow(graph).fit_transform(hr.Dataset(pa.table(items), device="cpu"))


def dlrm(schema, **arguments):
    return DLRM(schema, **{"width": 3, "bottom_layers": [4], "top_layers": [5, 2]} | arguments)


def dcn(schema, **arguments):
    sizes = {"width": 2, "cross_layers": 3, "cross_rank": 2, "bottom_layers": (3, 2), "top_layers": (4,)}
    return DCN(schema, **sizes | arguments)


def next_item(schema, **arguments):
    return NextItem(schema, **{"width": 8, "max_length": 6} | arguments)


def next_item_with_all(schema):
    heads = [
        BinaryHead("click_max", weight=0.5),
        NextItemHead(weight=2.0, cosine=False, temperature=0.7, label_smoothing=0.1, softmax="full"),
        RegressionHead("click_mean", weight=0.25),
    ]
    return next_item(
        schema, item="item_list", dropout=0.1, heads=heads, item_table=item_table(), exclude_seen=True
    )


def hugging_face(schema, **arguments):
    pytest.importorskip("transformers")
    return next_item(schema, **arguments)


def configured_body(schema):
    transformers = pytest.importorskip("transformers")
    return next_item(schema, body=transformers.GPT2Config(n_embd=8, n_layer=1, n_head=4, n_inner=6))


@dataclass(frozen=True)
class Fit:
    """`split` makes the training and validation data of the workflow's output."""

    source: Callable
    graph: Callable
    model: Callable
    settings: dict = field(default_factory=dict)
    split: Callable = lambda rows: (rows, None)

    def run(self, folder, *, weights_seed, resume=False):
        train, valid = self.split(hr.Workflow(self.graph()).fit_transform(self.source()))
        torch.manual_seed(weights_seed)
        settings = {"epochs": 2, "batch_size": 16, "checkpoint_steps": 1} | self.settings
        trainer = hr.Trainer(self.model(train.schema), device="cpu", checkpoint_dir=folder, **settings)
        trainer.fit(train, valid=valid, resume=resume)
        return trainer


def head_and_tail(rows):
    return rows.slice(0, 80), rows.slice(80)


FITS = {
    "dlrm_workflow": Fit(parquet, rich_graph, dlrm, split=head_and_tail),
    "dlrm_stages": Fit(lambda: parquet().shuffle_by_keys("session"), staged_graph, dlrm),
    "dlrm_hive": Fit(filtered_hive, plain_graph, partial(dlrm, plain=True)),
    "dcn_csv": Fit(
        european_csv,
        plain_graph,
        partial(dcn, dropout=0.1),
        {
            "learning_rate": 0.02,
            "table_learning_rate": 0.1,
            "patience": 9,
            "seed": 7,
            "optimization": hr.Optimization(
                schedule="cosine",
                warmup_steps=2,
                weight_decay=0.05,
                clip_norm=0.5,
                accumulation=2,
                average_decay=0.8,
            ),
        },
        head_and_tail,
    ),
    "own_module_frame": Fit(frame, own_graph, Clicks, {"learning_rate": 0.05}),
    "next_item_left_out": Fit(
        parquet,
        session_graph,
        next_item_with_all,
        {"batch_size": 5, "evaluation": hr.Evaluation(ks=(3, 5), exclude_seen=False)},
        lambda sessions: hr.leave_one_out(sessions)[:2],
    ),
    "next_item_json_lines": Fit(
        json_lines,
        session_graph,
        partial(next_item, body="gru", max_length=3),
        {"batch_size": 5, "seed": 3, "optimization": hr.Optimization(schedule="linear")},
    ),
}

# A workflow's graph, and the call that builds the model from its output schema.
MODELS = {
    "dlrm": (rich_graph, partial(dlrm, dropout=0.2, pooling="sum", table_device="cpu")),
    "dlrm_plain": (listed_graph, partial(dlrm, plain=True)),
    "dcn": (listed_graph, partial(dcn, dropout=0.1, pooling="sum", table_device="cpu")),
    "dcn_plain": (plain_graph, partial(dcn, plain=True)),
    "transformer_with_all": (session_graph, next_item_with_all),
    "transformer_masked": (
        session_graph,
        partial(next_item, objective="masked", mask_probability=0.4, layers=2, attention_heads=4),
    ),
    "transformer_permutation": (session_graph, partial(next_item, objective="permutation", merge="sum")),
    "transformer_replaced": (session_graph, partial(next_item, objective="replaced")),
    "gru": (
        session_graph,
        partial(next_item, body="gru", layers=2, heads=[NextItemHead(softmax="sampled", samples=4)]),
    ),
    "gpt2": (session_graph, partial(hugging_face, body="gpt2")),
    "bert": (session_graph, partial(hugging_face, body="bert", objective="masked")),
    "xlnet": (session_graph, partial(hugging_face, body="xlnet", objective="permutation")),
    "configured_body": (session_graph, configured_body),
}


def saved(name):
    return hr.Recommender.load(RECOMMENDERS / name, device="cpu")


def own_recommender():
    workflow = hr.Workflow.load(OWN_OPS / "workflow", allow_imports=True)
    model = Clicks(workflow.output_schema)
    for weight in model.parameters():
        weight.data = (torch.arange(weight.numel()) % 7 / 8 - 0.25).view_as(weight)
    return hr.Recommender(workflow, model)


@dataclass(frozen=True)
class Job:
    """With a `file`, `source` takes the folder that holds it."""

    recommender: Callable
    source: Callable
    options: dict
    file: str | None = None

    def run(self, data, out):
        rows = self.source(data) if self.file else self.source()
        # Parts that are larger than file_size are published as they are, and not joined.
        return self.recommender().predict_to_parquet(rows, out, resume=True, file_size=500, **self.options)


JOB_CASES = {
    "dlrm_parquet": Job(partial(saved, "dlrm"), parquet, {"keep": ["time"]}, "events.parquet"),
    "dcn_csv": Job(partial(saved, "dcn_plain"), european_csv, {"keep": ["time", "day"]}, "european.csv"),
    "dcn_frame": Job(partial(saved, "dcn"), lambda: frame(filters=[("time", ">=", 4)]).slice(2, 110), {}),
    "own_module_frame": Job(own_recommender, frame, {"keep": ["time"]}),
    "next_item_frame": Job(
        partial(saved, "transformer_with_all"),
        frame,
        {"keep": ["session"], "top_k": 3, "exclude_seen": False},
    ),
}

TRAINING_FLAGS = {
    "ctr": "--label click --categorical item,shop --continuous price --ignore session,time --batch-size 16",
    "next-item": "--session session --item item --time time --features price --context shop --width 8",
}


def training_command(kind, out):
    flags = f"{TRAINING_FLAGS[kind]} --epochs 3 --device cpu".split()
    return ["train", kind, str(DATA / "events.csv"), "--out", str(out), *flags]


def predictions(recommender):
    """For the first rows of the events."""
    options = {"top_k": 3} if isinstance(recommender.model, NextItem) else {}
    return recommender.predict(events().slice(0, 18), **options).to_pydict()


def as_json(table):
    return json.loads(json.dumps(table.to_pydict(), default=str))
