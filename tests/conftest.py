import gc
import multiprocessing.spawn  # noqa: F401  It notes `sys.executable`, which `forked_subprocesses` replaces.
import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.forkserver import forked_python
from tests.object_stores import memory, s3, s3_options, s3_server, store  # noqa: F401

settings.register_profile(
    "headrace", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("headrace")

# Importing, compiling and tracing make many objects that live on, and that each collection would visit.
gc.set_threshold(20_000)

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
    "lakehouse/*",
    "loader/test_memory.py",
    "loader/test_resume.py",
    "loader/test_stopping.py",
    "models/next_item/test_cases.py",
    "models/next_item/test_transformer.py",
    "ops/test_against_pandas.py",
    "recipes/*",
    "runtime/test_forking.py",
    "stores/*",
    "serving/*",
    "test_*benchmark*.py",
    "test_docs.py",
    "test_wheel.py",
    "two_stage/test_two_stage.py",
    "workflow/test_partial_fit.py",
]

# The tests of the release are never edited, so they cannot mark themselves.
SLOW_TESTS = ["test_a_training_command_resumes"]

# Each takes ten seconds or more, and CI has no time for them.
THOROUGH_TESTS = (
    "cluster/test_results.py::test_statistics_that_fit_no_worker",
    "cluster/test_temporal.py::test_fit_transform_and_advance_with_a_large_key",
    "dataset/test_crashes.py::test_a_full_disk_keeps",
    "distributed/test_baselines.py::test_two_ranks",
    "distributed/test_catalogue.py::test_ranks_share",
    "distributed/test_examples.py::test_an_example_learns_and_evaluates_every_row[cpu-train_torchrec",
    "distributed/test_examples.py::test_lightnings_own_launcher",
    "distributed/test_retrieval.py::test_two_ranks",
    "distributed/test_torchrun.py::test_a_job[2-machines",
    "inference/test_resuming.py::test_a_job_killed_at_random_moments",
    "io/test_folders.py::test_ctrl_c_at_any_line",
    "io/test_parquet_damage.py::test_the_parsers_stay_in_bounds",
    "kernels/test_caching.py::test_an_upgrade_of_only_a_helper",
    "lakehouse/test_iceberg.py::test_every_snapshot_of_a_history",
    "models/next_item/test_cases.py::test_a_planted_pattern_is_learnt",
    "recipes/test_retrieval.py::test_a_run_that_is_stopped_in_any_fit",
    "serving/test_command.py::test_workers_share_the_state",
    "tasks/test_wide_data.py::test_the_recipe_refuses_before",
    "update/test_command.py::test_two_ranks",
)


# These run code that starts Python itself, and get `forked_subprocesses`.
FORKING_FILES = ["released/*", "test_predict_benchmark.py", "test_two_stage_benchmark.py"]

# The files of each share fixtures that take long to make.
SHARING_FOLDERS = ("tests/cluster/", "tests/serving/")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(items):
    slow_files, forking_files = (
        {file for pattern in patterns for file in Path(__file__).parent.glob(pattern)}
        for patterns in (SLOW_FILES, FORKING_FILES)
    )
    for item in items:
        if item.path in slow_files or item.originalname in SLOW_TESTS:
            item.add_marker(pytest.mark.slow)
        if item.nodeid.removeprefix("tests/").startswith(THOROUGH_TESTS):
            item.add_marker(pytest.mark.thorough)
        if item.path in forking_files and item.get_closest_marker("slow"):
            item.fixturenames.append("forked_subprocesses")
    yield
    # Workers take whole files in this order, and end together if the last ones are short.
    slow_files |= {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(
        key=lambda item: (not item.nodeid.startswith(SHARING_FOLDERS), item.path not in slow_files, item.path)
    )


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadFileScheduling

    class ByFileOrFolder(LoadFileScheduling):
        def _split_scope(self, nodeid):
            return next(filter(nodeid.startswith, SHARING_FOLDERS), super()._split_scope(nodeid))

    config.option.loadscopereorder = (
        False  # It would start the files with few tests last, and those are long.
    )
    return ByFileOrFolder(config, log) if config.option.dist == "loadfile" else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        if os.environ.get("HEADRACE_REQUIRE_GPU"):
            pytest.fail("HEADRACE_REQUIRE_GPU is set, but there is no GPU")
        pytest.skip("needs a GPU")


@pytest.fixture(scope="module", autouse=True)
def _frozen_libraries():
    """Each full collection would otherwise walk through the million objects that have been imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def forked_subprocesses(monkeypatch):
    """For code that starts Python itself: its processes come from `tests.forkserver`."""
    monkeypatch.setattr(sys, "executable", forked_python())


@pytest.fixture(scope="session")
def public_data():
    """The folder with `criteo/` and `parquet-testing/`, which are not ours to ship."""
    if not PUBLIC_DATA.is_dir():
        pytest.skip("set HEADRACE_TEST_DATA to the folder of public data")
    return PUBLIC_DATA
