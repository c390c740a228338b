"""The scripts in examples/merlin, against what they gave with NVTabular 23.08.

`benchmarks.nvtabular_comparison.record_examples` wrote the files in nvtabular_outputs.
"""

import json
import runpy
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from tests.ops.harness import approximately

SCRIPTS = sorted((Path(__file__).parents[2] / "examples/merlin").glob("*.py"))
RECORDED = Path(__file__).parent / "nvtabular_outputs"
SHUFFLED = "train"
# How Headrace's description of a column differs from NVTabular's, as docs/migration.md lists.
DIFFERENCES = {
    "age": {"cardinality": 4},
    "film_count": {"tags": {"continuous"}},
    "film_stars_mean": {"tags": {"continuous"}},
    "item-count": {"tags": {"continuous"}, "cardinality": None},
    "price-list": {"dtype": pa.list_(pa.float32())},
}


def vocabularies(folder):
    files = sorted(folder.glob("workflow/categories/unique.*"))
    return {file.name.split(".")[1]: pd.read_parquet(file) for file in files}


def rows_of(file, vocabularies):
    """Ids become their values, since equally frequent ones may have them in another order."""

    def decoded(name, cell):
        if isinstance(cell, list):
            return [decoded(name, each) for each in cell]
        source = name.removesuffix("-list")
        return vocabularies[source][source].get(cell, cell) if source in vocabularies else cell

    table = pq.read_table(file)
    names = sorted(set(table.column_names) - {"__index_level_0__"})
    return names, [[decoded(name, row[name]) for name in names] for row in table.to_pylist()]


def described(folder, changes=()):
    """Each column's type, tags and cardinality. Only Headrace tags the lists of a Groupby as such."""
    columns = {
        each.name: replace(each, tags=each.tags - {"list"}, properties={})
        for each in hr.Dataset(folder).schema
    }
    return columns | {
        name: replace(columns[name], **DIFFERENCES[name]) for name in changes if name in columns
    }


@pytest.mark.filterwarnings("ignore:The result of LambdaOp")
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_a_script_gives_what_it_gave_with_nvtabular(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [str(script), str(tmp_path)])
    runpy.run_path(str(script), run_name="__main__")
    theirs = RECORDED / script.stem
    assert capsys.readouterr().out == (theirs / "printed.txt").read_text()

    our_ids, their_ids = vocabularies(tmp_path), vocabularies(theirs)
    assert our_ids.keys() == their_ids.keys()
    for name, vocabulary in their_ids.items():
        assert our_ids[name][f"{name}_size"].to_dict() == vocabulary[f"{name}_size"].to_dict()

    files = [file.relative_to(theirs) for file in theirs.rglob("*.parquet") if "categories" not in file.parts]
    assert files
    for folder in {file.parent for file in files}:
        names = sorted(file.name for file in files if file.parent == folder)
        assert sorted(file.name for file in (tmp_path / folder).glob("*.parquet")) == names
        ours = [rows_of(tmp_path / folder / name, our_ids) for name in names]
        expected = [rows_of(theirs / folder / name, their_ids) for name in names]
        assert [columns for columns, _ in ours] == [columns for columns, _ in expected]
        ours, expected = ([rows for _, rows in each] for each in (ours, expected))
        if folder.name == SHUFFLED:
            assert ours != approximately(expected)
            ours, expected = (sorted(row for rows in each for row in rows) for each in (ours, expected))
        assert ours == approximately(expected), folder
        if (theirs / folder / "schema.pbtxt").exists():
            assert described(tmp_path / folder) == described(theirs / folder, DIFFERENCES)
            roles = (
                json.loads((each / folder / "_metadata.json").read_text()) for each in (tmp_path, theirs)
            )
            assert next(roles) == next(roles)
