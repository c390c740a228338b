import json
from pathlib import Path

import pytest
import torch

import headrace as hr
from headrace.runtime import device as devices
from headrace.runtime.memory import budget_for
from headrace.runtime.threads import ThreadPool
from tests.distributed.launching import run_python


def test_a_forked_child_gets_the_parents_results_or_is_told_the_fix(device):
    output = run_python([Path(__file__).with_name("forking_job.py"), device], device=device)
    outcomes = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    if device.type == "cuda":
        assert len(outcomes) == 4
        assert all("'spawn'" in outcome for outcome in outcomes.values()), outcomes
    else:
        assert "Start a new pass" in outcomes.pop("stuck task")
        assert list(outcomes.values()) == ["same"] * 7, outcomes


def test_a_pass_on_a_gpu_is_refused_in_a_forked_child_without_running_its_clean_up(monkeypatch):
    cleaned_up = []

    def numbers():
        try:
            yield from range(3)
        finally:
            cleaned_up.append(True)

    guarded = devices.ForkGuard(numbers(), torch.device("cuda", 0))
    assert next(guarded) == 0
    monkeypatch.setattr(devices, "_forked_after_cuda", True)
    with pytest.raises(hr.HeadraceError, match="'spawn'"):
        next(guarded)
    assert not cleaned_up
    guarded.close()
    assert cleaned_up


@pytest.mark.parametrize(
    "use",
    [
        devices.resolve_device,
        devices.bind_device,
        lambda gpu: devices.device_scope(gpu).__enter__(),
        lambda gpu: budget_for(gpu, None),
        ThreadPool,
    ],
)
def test_a_gpu_is_refused_in_a_child_of_a_process_that_started_cuda(monkeypatch, use):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(devices, "_forked_after_cuda", True)
    with pytest.raises(hr.HeadraceError, match=r"forked.*'spawn'"):
        use(torch.device("cuda", 0))
    assert devices.resolve_device("cpu").type == "cpu"
