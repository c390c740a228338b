"""Several ranks fit the baselines that one process does."""

import json

import pytest

from tests.distributed import baselines_job as job
from tests.distributed.launching import torchrun

pytestmark = pytest.mark.slow


def test_two_ranks_fit_what_one_does_and_refuse_together(device, tmp_path):
    torchrun(job.__file__, tmp_path / "report.json", ranks_by_node=[2], device=device)
    first, second = json.loads((tmp_path / "report.json").read_text())
    assert first["fitted"] == second["fitted"]
    for name, alone in job.fitted(device).items():
        for key, value in alone.items():
            assert first["fitted"][name][key] == pytest.approx(value, rel=1e-5, abs=1e-6), (name, key)
    assert "EASE needs 144.0MB" in first["refusal"]
    assert "EASE needs 144.0MB" in second["refusal"]
