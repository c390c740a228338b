"""The command: NVTabular's side in a process of its own, then Headrace's, and a line for each graph."""

import argparse
import json
import os
import subprocess
import warnings
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import headrace as hr
from benchmarks import nvtabular_comparison
from benchmarks.nvtabular_comparison.equality import same_ids_up_to_ties, same_values
from benchmarks.nvtabular_comparison.graphs import CRITEO_COLUMNS, GRAPHS, criteo_single_table, fitted_rows
from headrace import ops


def main() -> int:
    parser = argparse.ArgumentParser(description=nvtabular_comparison.__doc__)
    parser.add_argument("--python", type=Path, required=True, help="the Python that has NVTabular")
    parser.add_argument(
        "--criteo", type=Path, required=True, help="headerless Criteo logs, such as sample.train"
    )
    parser.add_argument("--diginetica", type=Path, required=True, help="Diginetica's train-item-views.csv")
    parser.add_argument("--device", default="cpu", help="for Headrace: cpu (the default), cuda or cuda:N")
    arguments = parser.parse_args()
    datasets = {
        "criteo": hr.Dataset(arguments.criteo, names=CRITEO_COLUMNS, device=arguments.device),
        "diginetica": hr.Dataset(arguments.diginetica, device=arguments.device),
    }
    # The notices about tuning arguments and unfitted statistics are expected.
    warnings.simplefilter("ignore", UserWarning)
    failed = False
    with TemporaryDirectory() as scratch:
        command = [
            arguments.python,
            "-m",
            f"{__package__}.in_nvtabular",
            arguments.criteo,
            arguments.diginetica,
        ]
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
        subprocess.run([*command, scratch], env=environment, check=True)
        for data, raw in datasets.items():
            for graph in GRAPHS[data]:
                failed |= _report(graph, raw, Path(scratch, graph.__name__))
    return int(failed)


def _report(graph: Callable, raw: hr.Dataset, folder: Path) -> bool:
    theirs, train = pq.read_table(folder / "rows" / "part_0.parquet"), raw.slice(0, fitted_rows(raw.num_rows))
    wrong = {"output folder": _misread(folder)}
    # NVTabular's single table gives nulls and unseen values the ids of real ones, and ours does not.
    if graph is not criteo_single_table:
        wrong["own fit"] = _unequal(
            hr.Workflow(graph(ops)).fit(train), raw, theirs, _counts_by_column(folder)
        )
    if _counts_by_column(folder):
        imported = hr.Workflow.from_merlin(graph(ops), folder / "workflow").fit(train)
        wrong["imported ids"] = _unequal(imported, raw, theirs, {})
    notes = [
        f"{check} {'DIFFERS in ' + ', '.join(names) if names else 'equal'}" for check, names in wrong.items()
    ]
    print(f"{graph.__name__}: {theirs.num_rows:,} rows, {theirs.num_columns} columns; {'; '.join(notes)}")
    return any(wrong.values())


def _unequal(
    workflow: hr.Workflow, raw: hr.Dataset, theirs: pa.Table, counts: dict[str, np.ndarray]
) -> list[str]:
    """The columns that have `counts` may differ in the order of their ties."""
    ours = workflow.transform(raw).to_arrow()

    def equal(name: str) -> bool:
        if name in counts and workflow.output_schema[name].cardinality:
            return same_ids_up_to_ties(ours[name], theirs[name], counts[name])
        return same_values(ours[name], theirs[name])

    unshared = sorted(set(ours.column_names) ^ set(theirs.column_names))
    return unshared or [name for name in ours.column_names if not equal(name)]


def _counts_by_column(folder: Path) -> dict[str, np.ndarray]:
    """How often NVTabular's fit saw each id of a column's vocabulary."""
    counts = {}
    for feature in json.loads((folder / "rows" / ".merlin" / "schema.json").read_text())["feature"]:
        if name := feature.get("intDomain", {}).get("name"):
            saved = pq.read_table(folder / "workflow" / "categories" / f"unique.{name}.parquet")
            counts[feature["name"]] = saved[f"{name}_size"].to_numpy()
    return counts


def _misread(folder: Path) -> list[str]:
    """The columns of NVTabular's output folder whose tags or cardinality are not those of its workflow."""
    schema, described = hr.Dataset(folder / "rows").schema, json.loads((folder / "schema.json").read_text())
    return [
        name
        for name, facts in described.items()
        if schema[name].tags - {"item_id"} != set(facts["tags"])
        or schema[name].cardinality != facts["cardinality"]
    ]
