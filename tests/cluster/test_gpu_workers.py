import json
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import headrace as hr
from tests.cluster.comparing import assert_equal
from tests.cluster.gpu_job import GPU_BYTES, write_all

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def out(logs, tmp_path_factory):
    """What two GPU workers with unlike budgets and a CPU worker have written."""
    folder = tmp_path_factory.mktemp("mixed")
    command = [sys.executable, "-m", "tests.cluster.gpu_job", logs, folder]
    ended = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=240
    )
    assert ended.returncode == 0, ended.stderr
    return folder


@pytest.fixture(scope="module")
def report(out):
    return json.loads((out / "report.json").read_text())


def test_mixed_workers_write_what_one_process_does(out, logs, tmp_path):
    write_all(hr.Dataset(logs, device="cpu"), tmp_path)
    for name in ("features", "shuffled", "lags", "lists"):
        assert_equal(pq.read_table(out / name), pq.read_table(tmp_path / name))


def test_each_worker_uses_its_own_device_and_budget(report):
    small, large, on_cpu = workers = report["workers"]
    assert [worker["device"] for worker in workers] == ["cuda:0", "cuda:0", "cpu"]
    assert small["budget"] < GPU_BYTES[0] < large["budget"] < GPU_BYTES[1]
    assert min(small["gpu_bytes"], large["gpu_bytes"]) > 0 == on_cpu["gpu_bytes"]
    assert min(worker["tasks"] for worker in workers) > 4


def test_asking_for_gpus_does_not_fall_back_to_the_cpu_worker(report):
    assert "cannot use device='cuda'" in report["refusal"]


def test_the_client_opens_no_cuda_context(report):
    assert (report["context"], report["context_after_use"]) == (False, True)
