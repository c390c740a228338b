import pyarrow as pa
import pytest
import torch

import headrace as hr
from headrace.dataset import lazy_table_of
from headrace.inference.job import with_headroom


@pytest.mark.gpu
def test_a_long_job_meets_larger_work_without_taking_more_memory():
    device, rows = torch.device("cuda:0"), 1 << 18
    dataset = hr.Dataset(pa.table({"x": pa.nulls(40 * rows, pa.int64()).fill_null(1)}), device=device)
    torch.cuda.empty_cache()
    reserved = []
    with lazy_table_of(dataset).start_pass(range(dataset.num_rows), max_rows=rows) as scan:
        for number, _ in enumerate(with_headroom(scan.map("Reading", lambda table, _: None), scan)):
            sizes = [64 << 20] * 4 if number < 35 else [200 << 20]
            [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes]
            reserved.append(torch.cuda.memory_reserved(device))
    assert reserved[-1] - reserved[30] < 100 << 20
