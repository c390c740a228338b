import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from headrace.execution.dask.cluster import WorkerSpec, start_workers

ROWS, FILES = 240_000, 4


@pytest.fixture(scope="package")
def client():
    """Two CPU workers of unlike size, each a process of its own."""
    # Importing a CUDA build of PyTorch would leave a 900 MB worker no room.
    small = "2GB" if torch.version.cuda else "900MB"
    with start_workers([WorkerSpec(1, small), WorkerSpec(1, "4GB")]) as client:
        yield client


@pytest.fixture(scope="package")
def events():
    random = np.random.default_rng(0)
    items = pa.array(random.zipf(1.2, ROWS) % 50_000, mask=random.random(ROWS) < 0.02)
    return pa.table(
        {
            "row": np.arange(ROWS),
            "user": random.integers(5_000, size=ROWS),
            "item": items.cast(pa.string()),
            "price": pa.array(random.lognormal(size=ROWS), mask=random.random(ROWS) < 0.1),
            "click": random.integers(2, size=ROWS),
        }
    )


@pytest.fixture(scope="package")
def logs(events, tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    for number in range(FILES):
        rows = events.slice(number * ROWS // FILES, ROWS // FILES)
        pq.write_table(rows, folder / f"day_{number}.parquet", row_group_size=25_000)
    return folder
