"""The benchmarks compare like with like, and their checks catch wrong answers. Nothing here is timed."""

import argparse
import re
from importlib import import_module
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks import comparison, criteo_shaped, epoch, preprocess, publish, tables
from benchmarks.checksum import checksum, stored_rows
from benchmarks.criteo_shaped import FORMS, generate
from benchmarks.engines import with_pyarrow
from benchmarks.measure import Measurement
from benchmarks.outputs import differences, parquet_files, read_output
from benchmarks.report import Report, Result
from benchmarks.results import ROOT, KeptResult

ROWS = 2_500


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(criteo_shaped, "ROWS_PER_FILE", 1_000)
        return dict(zip(FORMS, generate(tmp_path_factory.mktemp("data"), ROWS, FORMS), strict=True))


@pytest.fixture(scope="module")
def preprocessed(logs, tmp_path_factory):
    out = tmp_path_factory.mktemp("preprocessed") / "out"
    with_pyarrow.preprocess(logs["int32"], out)
    return out


def test_the_forms_hold_the_same_rows(logs):
    rows = pq.read_table(logs["int32"].files).to_pylist()
    as_hex = [
        {name: f"{v % 2**32:08x}" if name[0] == "C" and v is not None else v for name, v in row.items()}
        for row in rows
    ]
    lines = ["\t".join("" if value is None else str(value) for value in row.values()) for row in as_hex]
    assert len(rows) == ROWS
    assert pq.read_table(logs["hex"].files).to_pylist() == as_hex
    assert [line for file in logs["tsv"].files for line in Path(file).read_text().splitlines()] == lines


def test_keys_follow_a_bounded_zipf_law():
    ranks = criteo_shaped.zipf_ranks(np.random.default_rng(0), 5, 1_000_000)
    weights = np.arange(1, 6) ** -1.1
    np.testing.assert_allclose(np.bincount(ranks) / len(ranks), [0, *weights / weights.sum()], rtol=0.01)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("engine", ["headrace", "polars", "duckdb"])
def test_each_engine_agrees_with_pyarrow(engine, form, logs, tmp_path):
    pytest.importorskip(engine)
    import_module(f"benchmarks.engines.with_{engine}").preprocess(logs[form], tmp_path / engine)
    with_pyarrow.preprocess(logs[form], tmp_path / "pyarrow")
    actual, expected = read_output(tmp_path / engine), read_output(tmp_path / "pyarrow")
    assert differences(actual, expected, ordered=engine not in preprocess.LOSES_ROW_ORDER) == []


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("C26", lambda values: values + (np.arange(ROWS) == 7).astype(np.int32)),
        ("C1", lambda values: values.astype(np.int64)),
        ("I1", lambda values: values * np.float32(1.0001)),
        ("I2", lambda values: np.where(np.arange(ROWS) == 7, np.float32("nan"), values)),
        ("I3", lambda values: values[::-1]),
    ],
    ids=["one id", "type", "floats", "nan", "values in other rows"],
)
def test_a_damaged_output_differs(preprocessed, name, damage, ordered):
    table = read_output(preprocessed)
    damaged = pa.table(
        {**dict(zip(table.column_names, table, strict=True)), name: damage(table[name].to_numpy())}
    )
    assert any(name in difference for difference in differences(damaged, table, ordered=ordered))


def test_row_order_counts_only_where_it_is_promised(preprocessed):
    table = read_output(preprocessed)
    shuffled = table.take(np.random.default_rng(0).permutation(ROWS))
    assert differences(shuffled, table, ordered=True)
    assert not differences(shuffled, table, ordered=False)
    assert differences(shuffled[1:], table, ordered=False)


@pytest.mark.parametrize("engine", epoch.ENGINES)
def test_each_loader_delivers_every_row_once(engine, preprocessed):
    stored = checksum(stored_rows(parquet_files(preprocessed), "cpu"), "cpu")
    batches = epoch.batches(engine, preprocessed, epoch.Case(64, stack=True), "cpu")
    assert checksum(batches, "cpu").fault(stored) is None


def test_a_wrong_epoch_has_a_fault(preprocessed):
    batches = list(stored_rows(parquet_files(preprocessed), "cpu"))
    stored = checksum(batches, "cpu")
    torn = [(counts.flip(0), ids, label) for counts, ids, label in batches]
    assert stored.fault(stored) == "not shuffled"
    assert "rows of" in checksum([*batches, batches[0]], "cpu").fault(stored)
    assert "differ" in checksum(torn, "cpu").fault(stored)


def test_the_ratio_is_against_the_fastest_correct_peer():
    report = Report("preprocess", argparse.Namespace(rows=ROWS, device="cpu", json=None))
    for engine, seconds in {"headrace": 2.0, "pyarrow": 8.0, "polars": 6.0, "duckdb": 1.0}.items():
        report.add(Result("hex", engine, Measurement(99.0, [seconds], 1), failed=engine == "duckdb"))
    assert report.speedup(report.results[0]) == 3.0
    assert report.finish() == 1


def test_a_run_skips_what_is_missing_and_is_published(tmp_path, monkeypatch):
    monkeypatch.setattr(comparison, "find_spec", lambda engine: engine != "duckdb")
    monkeypatch.setenv("HEADRACE_COMMIT", "abc1234")
    page, file = tmp_path / "README.md", tmp_path / "benchmarks" / "results" / "preprocess-cpu.json"
    page.write_text(
        "<!-- preprocess-cpu: engines -->Replaced<!-- end --><!-- preprocess-cpu: chart --><!-- end -->"
        "<!-- preprocess-gpu: engines -->Kept<!-- end -->"
    )
    assert list(publish.outdated(tmp_path)) == []
    flags = ["--rows=100", "--forms=int32", "--engines=pyarrow,duckdb", "--runs=1"]
    assert preprocess.main([*flags, f"--data={tmp_path}", f"--json={file}"]) == 0
    kept = KeptResult.read(file)
    timed = kept.measurements()["int32"]["pyarrow"]
    assert timed.process_seconds > timed.first_seconds
    assert kept.results[1]["note"] == "skipped: not installed"
    assert str(tmp_path) not in file.read_text()

    for each, text in publish.outdated(tmp_path):
        each.write_text(text)
    assert [word in page.read_text() for word in ("Replaced", "Kept", kept.commit)] == [False, True, True]
    assert "pyarrow" in (tmp_path / "preprocess-cpu.svg").read_text()
    assert list(publish.outdated(tmp_path)) == []

    file.write_text(file.read_text().replace(str(timed.process_seconds), "987.0"))
    assert ["987 s" in text for _, text in publish.outdated(tmp_path)] == [True, True]
    file.write_text(file.read_text().replace('"failed": false', '"failed": true'))
    with pytest.raises(ValueError, match="failed or wrong run"):
        list(publish.outdated(tmp_path))


def test_the_manual_is_in_step_with_the_results():
    assert [file.name for file, _ in publish.outdated(ROOT)] == [], "Run: python -m benchmarks.publish"


def test_each_place_for_a_result_has_a_step_and_a_function():
    for page in publish.pages(ROOT):
        places = publish.PLACE.findall(page.read_text())
        assert len(places) == page.read_text().count("<!-- end -->"), page
        for _, name, function, *_ in places:
            step, _, machine = name.rpartition("-")
            script = (ROOT / "benchmarks" / f"on_{machine}.sh").read_text()
            assert re.search(rf" {step}(\)| \|)", script), name
            assert callable(getattr(tables, function))
