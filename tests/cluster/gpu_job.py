"""A client in a process of its own, so that a CUDA context in it could only come from this work.

Usage: LOGS OUT. It leaves its outputs and `report.json` in OUT.
"""

import ctypes
import json
import sys
from pathlib import Path

import torch

import headrace as hr
from headrace import ops
from headrace.dataset import lazy_table_of
from headrace.execution.dask.cluster import WorkerSpec, start_workers, visible_gpus
from tests.cluster.comparing import features

GPU_BYTES = (2 * 10**9, 6 * 10**9)


def write_all(raw, out):
    features().fit_transform(raw).to_parquet(out / "features", output_files=9)
    raw.to_parquet(out / "shuffled", shuffle=True, output_files=9)
    lags = ["price"] >> ops.DifferenceLag("user")
    lists = ["user", "row"] >> ops.Groupby("user", aggs={"row": "list"})
    for name, graph in [("lags", lags), ("lists", lists)]:
        hr.Workflow(graph).fit_transform(raw).to_parquet(out / name)


def has_cuda_context():
    """The driver's own answer, which covers CuPy too."""
    driver, flags, is_active = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint(), ctypes.c_int()
    assert driver.cuInit(0) == 0
    assert driver.cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(is_active)) == 0
    return bool(is_active.value)


def limit_gpu(dask_worker):
    if torch.cuda.is_available():
        _, total = torch.cuda.mem_get_info(0)
        torch.cuda.set_per_process_memory_fraction(GPU_BYTES[dask_worker.name] / total, 0)


def usage(dask_worker):
    on_gpu = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
    return {"name": dask_worker.name, "tasks": dask_worker.state.executed_count, "gpu_bytes": on_gpu}


def main(logs, out):
    gpus = visible_gpus()[:1]
    with start_workers([WorkerSpec(2, "12GB", gpus)] * 2 + [WorkerSpec(2, "4GB")]) as client:
        client.run(limit_gpu)
        raw = hr.Dataset(logs, client=client)
        write_all(raw, out)
        with lazy_table_of(raw).executor.job("Looking", None) as job:
            workers = {worker.name: worker for worker in job.workers()}
        workers = [
            used | {"device": str(workers[address].device), "budget": workers[address].budget.device}
            for address, used in client.run(usage).items()
        ]
        report = {"workers": sorted(workers, key=lambda worker: worker["name"])}
        try:
            hr.Dataset(logs, client=client, device="cuda").head()
        except hr.HeadraceError as error:
            report["refusal"] = str(error)
    if gpus:
        report["context"] = has_cuda_context()
        torch.ones(1, device="cuda")
        report["context_after_use"] = has_cuda_context()
    (out / "report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
