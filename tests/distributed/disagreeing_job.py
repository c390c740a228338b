"""Two ranks that are given different things. Each writes what became of every attempt to a JSON file."""

import json
import sys
from pathlib import Path

import pyarrow.parquet as pq
import torch

import headrace as hr
from headrace import ops


class Scaled(torch.nn.Module):
    def forward(self, batch):
        return batch["price"]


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

    attempts = {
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
