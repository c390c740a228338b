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

# Files that start processes, train, or read much data. A single test can be marked `slow` by itself.
SLOW_FILES = [
    "catalogue/*",
    "cli/*",
    "cluster/*",
    "dataset/test_crashes.py",
    "dataset/test_urls.py",
    "distributed/*",
    "evaluate/test_[st]*.py",
    "execution/test_large_statistics.py",
    "inference/test_as_trained.py",
    "inference/test_resuming.py",
    "io/test_csv_types.py",
    "io/test_parquet_damage.py",
    "io/test_parquet_reading.py",
    "io/test_parquet_writing.py",
    "kernels/test_caching.py",
    "kernels/test_cuda_sources.py",
    "kernels/test_sanitizer.py",
    "loader/test_memory.py",
    "loader/test_resume.py",
    "loader/test_stopping.py",
    "models/next_item/test_cases.py",
    "models/next_item/test_transformer.py",
    "ops/test_against_pandas.py",
    "recipes/*",
    "runtime/test_forking.py",
    "serving/*",
    "test_*benchmark*.py",
    "test_docs.py",
    "test_wheel.py",
    "two_stage/test_two_stage.py",
    "workflow/test_partial_fit.py",
]

# The tests of the release are never edited, so they cannot mark themselves.
SLOW_TESTS = ["test_a_training_command_resumes"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        is_in_slow_file = any(item.path.match(f"tests/{pattern}") for pattern in SLOW_FILES)
        if is_in_slow_file or item.originalname in SLOW_TESTS:
            item.add_marker(pytest.mark.slow)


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
