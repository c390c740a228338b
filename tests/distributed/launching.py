"""Real jobs on the loopback interface.

On a GPU they run under NCCL. That refuses two ranks on one GPU, so each rank poses as a machine of its own.
"""

import os
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryFile

import psutil
import torch.distributed as dist

import headrace as hr
from tests.forkserver import forked_python

TIMEOUT_SECONDS = 240


def join():
    """`hr.init` in a job, which fails unless ranks on a GPU get NCCL."""
    this = hr.init()
    assert dist.get_backend() == ("nccl" if this.device.type == "cuda" else "gloo")
    return this


def torchrun(script, *arguments, ranks_by_node, device, status=0):
    """Start one launcher for each node, and return what the job printed."""
    port = _free_port()
    launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    launcher += [f"--nnodes={len(ranks_by_node)}", "--no-python"]
    commands = []
    for node, ranks in enumerate(ranks_by_node):
        # torchrun fills in the local rank.
        program = ["env", f"NCCL_HOSTID={node}-${{local_rank}}", forked_python(), "-u", script, *arguments]
        commands.append([*launcher, f"--node-rank={node}", f"--nproc-per-node={ranks}", *program])
    return run_python(*commands, device=device, status=status)


def srun(script, *arguments, tasks, device):
    """Start tasks with nothing but the variables that srun sets, and a port that is free."""
    step = {"SLURM_STEP_NUM_TASKS": tasks, "SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_NODEID": 0}
    step |= {"SLURM_STEP_NODELIST": "127.0.0.1", "MASTER_PORT": _free_port()}
    own = ("SLURM_PROCID", "SLURM_LOCALID", "NCCL_HOSTID")
    variables = [step | dict.fromkeys(own, task) for task in range(tasks)]
    return run_python(*[[script, *arguments]] * tasks, device=device, variables=variables)


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_python(*commands, device, status=0, variables=None):
    """Run the commands side by side, seeing one GPU or none. All must end with `status` in time."""
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    roots = (Path(hr.__file__).parents[1], Path(__file__).parents[2])
    search_path = [*map(str, roots), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": first_gpu if str(device).startswith("cuda") else "",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "NCCL_IB_DISABLE": "1",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
    }
    with TemporaryFile("w+", errors="replace") as log:
        with ExitStack() as running:
            processes = []
            for command, own in zip(commands, variables or [{}] * len(commands), strict=True):
                env = environment | {name: str(value) for name, value in own.items()}
                line = [forked_python(), *map(str, command)]
                processes.append(subprocess.Popen(line, env=env, stdout=log, stderr=log))
                running.callback(_kill_with_children, processes[-1])
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while None in (statuses := [process.poll() for process in processes]):
                if any(statuses) or time.monotonic() > deadline:
                    break
                time.sleep(0.05)
        log.seek(0)
        output = log.read()
    assert set(statuses) == {status}, f"The statuses are {statuses}; None is still running.\n{output}"
    return output


def _kill_with_children(process):
    if process.poll() is None:
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
        process.kill()
        process.wait()
