"""NVTabular's side, for its own Python. For each graph it writes a workflow, rows and their schema."""

import contextlib
import json
import sys
import warnings
from pathlib import Path

import pandas as pd

from benchmarks.nvtabular_comparison.graphs import CRITEO_COLUMNS, GRAPHS, KEYS, fitted_rows


def main(criteo: Path, diginetica: Path, out: Path) -> None:
    # It warns at length about the GPU libraries and frameworks that it does not find.
    warnings.simplefilter("ignore")
    import nvtabular as nvt

    frames = {
        "criteo": pd.read_csv(criteo, sep="\t", names=CRITEO_COLUMNS, dtype=dict.fromkeys(KEYS, str)),
        "diginetica": pd.read_csv(diginetica, sep=";"),
    }
    for data, frame in frames.items():
        for graph in GRAPHS[data]:
            (out / graph.__name__).mkdir()
            with contextlib.chdir(out / graph.__name__):
                workflow = nvt.Workflow(graph(nvt.ops)).fit(
                    nvt.Dataset(frame[: fitted_rows(len(frame))], cpu=True)
                )
                workflow.transform(nvt.Dataset(frame, cpu=True)).to_parquet("rows")
                workflow.save("workflow")
                described = {
                    column.name: {
                        "tags": [getattr(tag, "value", tag) for tag in column.tags],
                        "cardinality": column.properties.get("embedding_sizes", {}).get("cardinality"),
                    }
                    for column in workflow.output_schema
                }
                Path("schema.json").write_text(json.dumps(described))
    print(f"NVTabular {nvt.__version__}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
