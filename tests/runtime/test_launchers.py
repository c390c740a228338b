"""What a rank makes of each launcher's variables, on a pretended machine of 16 cores and 4 GPUs."""

import os
from types import SimpleNamespace

import psutil
import pytest
import torch

import headrace as hr
from headrace.distributed.ranks import connection_errors
from headrace.distributed.world import adopt_srun_tasks, current_world
from headrace.runtime import device as devices
from headrace.runtime import memory, threads

TORCHRUN = {"RANK": 5, "WORLD_SIZE": 8, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 4}
LIGHTNING = {"NODE_RANK": 0, "WORLD_SIZE": 2, "LOCAL_RANK": 1, "MASTER_ADDR": "127.0.0.1"}
SRUN = {
    "SLURM_STEP_NUM_TASKS": 10,
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),2",
    "SLURM_NODEID": 1,
    "SLURM_PROCID": 6,
    "SLURM_LOCALID": 2,
    "SLURM_CPUS_ON_NODE": 16,
    "SLURM_GPUS_ON_NODE": 4,
}


def launch(monkeypatch, variables, *, gpus=4, bound=0, cores=16, quota=None):
    monkeypatch.setattr(os, "environ", {name: str(value) for name, value in variables.items()})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setattr(threads, "cgroup_cores", lambda: quota)
    monkeypatch.setattr(memory, "cgroup_room", lambda: None)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2000))
    answers = {"is_available": True, "is_initialized": True, "device_count": gpus, "current_device": bound}
    answers |= {"mem_get_info": (2000, 2000), "memory_reserved": 0, "memory_allocated": 0}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)


@pytest.mark.parametrize(
    ("variables", "machine", "gpu", "on_gpu", "on_host", "cores"),
    [
        ({}, {"quota": 3}, 0, 1200, 1200, 3),
        (TORCHRUN, {}, 1, 1200, 300, 4),
        (TORCHRUN, {"quota": 8}, 1, 1200, 300, 2),
        (TORCHRUN | SRUN, {}, 1, 1200, 300, 4),
        (SRUN, {}, 2, 1200, 300, 4),
        (SRUN, {"gpus": 1, "cores": 4}, 0, 1200, 300, 4),
        (SRUN | {"SLURM_GPUS_ON_NODE": 1}, {"gpus": 1}, 0, 300, 300, 4),
        (SRUN | {"SLURM_NODEID": 2, "SLURM_LOCALID": 1}, {}, 1, 1200, 600, 8),
        ({"SLURM_NTASKS": 4, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}, {}, 0, 1200, 1200, 16),
        (LIGHTNING, {"bound": 3}, 3, 1200, 600, 8),
        (LIGHTNING | {"MASTER_ADDR": "first", "WORLD_SIZE": 8}, {"bound": 1}, 1, 1200, 300, 4),
    ],
)
def test_a_rank_gets_its_gpu_and_its_share(monkeypatch, variables, machine, gpu, on_gpu, on_host, cores):
    with monkeypatch.context() as patch:
        launch(patch, variables, **machine)
        device = devices.resolve_device(None)
        found = (device.index, memory.budget_for(device, None), threads.core_count())
    assert found == (gpu, memory.Budget(on_gpu, on_host), cores)


@pytest.mark.parametrize(
    ("nodes", "first"), [("gpu[07-09,12],login", "gpu07"), ("a,b[1-2]", "a"), ("r[1,3]n[4-5]", "r1n4")]
)
def test_the_tasks_of_srun_are_apart_until_they_are_made_ranks(monkeypatch, nodes, first):
    with monkeypatch.context() as patch:
        launch(patch, SRUN | {"SLURM_STEP_NODELIST": nodes})
        before = current_world()
        adopt_srun_tasks()
        after, address = current_world(), os.environ["MASTER_ADDR"]
    assert (before.rank, before.size, after.rank, after.size, address) == (0, 1, 6, 10, first)


def test_ranks_that_cannot_connect_are_told_what_to_set():
    with pytest.raises(hr.HeadraceError, match=r"refused.*GLOO_SOCKET_IFNAME"), connection_errors():
        raise RuntimeError("Gloo connectFullMesh failed with Connection refused")
