"""The benchmark of the step on several ranks really takes that step. Nothing here is timed."""

import json
import sys
from unittest.mock import patch

from benchmarks import distributed_step as benchmark
from headrace.training import distributed_step
from headrace.training.table_gather import Gathered


def test_one_rank_makes_the_collectives_and_learns_what_a_single_process_does(device, tmp_path, monkeypatch):
    flags = ["--steps", "22", "--runs", "1", "--device", str(device), "--json", str(tmp_path / "result.json")]
    monkeypatch.setattr(sys, "argv", ["distributed_step", *flags])
    monkeypatch.setattr(benchmark, "BATCH_SIZES", {device.type: (16, 2)})
    monkeypatch.setattr(benchmark, "MAX_IDS", 20)
    monkeypatch.setattr(benchmark, "ITEMS", 20)
    monkeypatch.setattr(benchmark, "MAX_RATIO_ON_GPU", float("inf"))
    with (
        patch.dict("os.environ"),
        patch.object(distributed_step, "start_all_reduce", wraps=distributed_step.start_all_reduce) as reduce,
        patch.object(Gathered, "gradients", autospec=True, side_effect=Gathered.gradients) as unpack,
    ):
        assert benchmark.main() == 0
    results = json.loads((tmp_path / "result.json").read_text())["results"]
    assert [each["backend"] for each in results] == ["nccl" if device.type == "cuda" else "gloo"] * 3
    assert reduce.call_count == 3 * 22
    # A GPU replays the update of DLRM's table, after two calls and a capture. This NextItem has no table.
    assert unpack.call_count == 2 * (3 if device.type == "cuda" else 22) + 22
