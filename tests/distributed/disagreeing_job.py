"""Two ranks that are given different things. Each writes what became of every attempt to a JSON file."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch

import headrace as hr
from headrace import ops


class Scaled(torch.nn.Module):
    def forward(self, batch):
        return batch["price"]


@dataclass(frozen=True)
class Times(ops.TensorOp):
    factor: int
    helper: object = None

    def transform(self, values):
        return values * self.factor


def outcome(work):
    try:
        work()
    except hr.HeadraceError as error:
        return str(error)
    return "done"


def main(folder):
    rank = hr.init().rank
    raw, out = hr.Dataset(folder / "rows.parquet"), folder / "never"
    saved = hr.Workflow.load(folder / f"workflow-{rank}")
    prices = hr.Workflow(["price"] >> ops.Normalize()).fit(raw)
    recommender = hr.Recommender(prices, Scaled())
    unlike = hr.Dataset(folder / "rows.parquet", memory_limit=["3MB", "1GB"][rank])
    graph = (["item"] >> ops.Categorify()) + (
        ["user"] >> ops.JoinGroupby(cont_cols=["price"], stats=["mean"])
    )

    def with_unlike_budgets():
        features = hr.Workflow(graph + ["row"]).fit_transform(unlike)  # noqa: RUF005
        features.to_parquet(folder / "unlike", shuffle=True, file_size="100KB")

    def write(graph, path=out):
        hr.Workflow(graph).fit_transform(raw).to_parquet(path)

    def joined(**columns):
        return ["user"] >> ops.JoinExternal(pa.table({"user": [1, 2], **columns}), on="user")

    def with_own_device_and_cache():
        device, seen, kinds = f"cuda:{rank}", {}, {"a", "b", "c", "d"}

        def unchanged(values):
            seen[device] = device, kinds
            return values

        sizes = pa.table(
            {"user": [1, 2, 3], "size": [0.1, 0.2 + rank * 1e-12, None], "tags": [["a"], [], None]}
        )
        same_rows = pa.concat_tables([sizes[:1], sizes[1:]]) if rank else sizes
        numbers = ["price"] >> ops.LambdaOp(unchanged) >> Times(2, object()) >> ops.Normalize()
        write(numbers + (["user"] >> ops.JoinExternal(same_rows, on="user")), folder / "own")

    words = [str(number) for number in range(20_000)]
    words[1 + rank], words[2 - rank] = "1", "2"
    codes = {"a": rank, "b": 1 - rank}
    attempts = {
        "constant": lambda: write(["price"] >> ops.LambdaOp([lambda c: c + 1, lambda c: c + 2][rank])),
        "closure": lambda: write(["price"] >> ops.Filter(lambda rows: rows["price"] > rank / 2)),
        "mapping": lambda: write(["item"] >> ops.LambdaOp(lambda c: c.map(codes), dtype="float32")),
        "own op": lambda: write(["price"] >> Times(rank)),
        "given vocabulary": lambda: write(["item"] >> ops.Categorify(vocabs={"item": words})),
        "joined text": lambda: write(joined(name=["a", "bc"[rank]])),
        "joined numbers": lambda: write(joined(size=[1.0 + rank, 2.0 - rank])),
        "joined sign": lambda: write(joined(size=[1.0, [2.0, -2.0][rank]])),
        "partial_fit": lambda: hr.Workflow.load(folder / f"workflow-{rank}").partial_fit(raw),
        "own": with_own_device_and_cache,
        "seed": lambda: raw.to_parquet(out, shuffle=True, seed=rank),
        "shuffle": lambda: raw.to_parquet(out, shuffle=rank == 1),
        "files": lambda: raw.to_parquet(out, output_files=2 + rank),
        "path": lambda: raw.to_parquet(folder / f"never-{rank}"),
        "columns": lambda: raw.select(["row", ["item", "user"][rank]]).to_parquet(out),
        "dtypes": lambda: hr.Dataset(
            folder / "rows.parquet", dtypes={"user": ["int64", "int32"][rank]}
        ).to_parquet(out),
        "filters": lambda: hr.Dataset(folder / "rows.parquet", filters=[("user", "<", 5 + rank)]).to_parquet(
            out
        ),
        "text": lambda: hr.Dataset(folder / "prices.csv", decimal=".,"[rank]).to_parquet(out),
        "op": lambda: hr.Workflow(["price"] >> ops.Clip(min_value=rank)).fit_transform(raw).to_parquet(out),
        "fit": lambda: hr.Workflow(["item"] >> ops.Categorify(freq_threshold=2 + rank)).fit(raw),
        "vocabulary": lambda: saved.transform(raw).select(["item"]).to_parquet(out),
        "statistics": lambda: hr.Workflow.load(folder / f"prices-{rank}").transform(raw).to_parquet(out),
        "keep": lambda: recommender.predict_to_parquet(raw, out, keep=["row"][:rank]),
        "predicting": lambda: hr.Recommender(saved, Scaled()).predict_to_parquet(raw, out),
        "budgets": with_unlike_budgets,
    }
    found = {name: outcome(work) for name, work in attempts.items()}
    found["rows"] = sorted(pq.read_table(folder / "unlike")["row"].to_pylist())
    (folder / f"rank-{rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
