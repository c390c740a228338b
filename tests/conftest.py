import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "headrace", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("headrace")

PUBLIC_DATA = Path(
    os.environ.get("HEADRACE_TEST_DATA", Path(__file__).parents[2] / "shared" / "data")
).resolve()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        if os.environ.get("HEADRACE_REQUIRE_GPU"):
            pytest.fail("HEADRACE_REQUIRE_GPU is set, but there is no GPU")
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def public_data():
    """The folder with `criteo/` and `parquet-testing/`, which are not ours to ship."""
    if not PUBLIC_DATA.is_dir():
        pytest.skip("set HEADRACE_TEST_DATA to the folder of public data")
    return PUBLIC_DATA
