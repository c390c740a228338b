"""The engines of the Rolling benchmark agree, and its check catches wrong answers."""

from importlib import import_module

import pyarrow.compute as pc
import pytest

from benchmarks.outputs import read_output
from benchmarks.rolling.events import generate
from benchmarks.rolling.outputs import differences


@pytest.mark.parametrize("peer", ["polars", "duckdb"])
def test_a_peer_agrees_with_headrace(peer, device, tmp_path):
    pytest.importorskip(peer)
    logs = generate(tmp_path, 3_000, rows_per_file=800)
    import_module("benchmarks.rolling.with_headrace").features(logs, tmp_path / "ours", device=device)
    import_module(f"benchmarks.rolling.with_{peer}").features(logs, tmp_path / "theirs")
    ours, theirs = read_output(tmp_path / "ours"), read_output(tmp_path / "theirs")
    assert differences(theirs, ours) == []
    name = "user_amount_sum_1d"
    damaged = ours.drop_columns(name).append_column(name, pc.multiply(ours[name], 1.001))
    assert differences(damaged, ours) == [f"the values of {name}"]
