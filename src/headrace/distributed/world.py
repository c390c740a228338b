"""This process's place among the ranks. No other module reads the launcher's variables."""

import os
import re
import sys
from dataclasses import dataclass

from headrace.errors import HeadraceError

_LOOPBACK = ("127.0.0.1", "localhost", "::1")
# Below the ports that Linux hands out by itself.
_SRUN_PORTS = range(20_000, 30_000)


@dataclass(frozen=True)
class World:
    """The ranks of a job, and this process's place among them. `rank` picks data, `local_rank` a GPU."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    def share_of(self, rows: int) -> range:
        """This rank's part of so many rows."""
        return range(rows * self.rank // self.size, rows * (self.rank + 1) // self.size)


def launched_by_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def is_later_rank() -> bool:
    """Whether the launcher has started another process as rank 0, which speaks for the job."""
    return launched_by_torchrun() and os.environ["RANK"] != "0"


def adopt_srun_tasks() -> None:
    """Make srun's tasks the ranks of one job, by setting the variables that torchrun would have."""
    if not _launched_by_srun() or "RANK" in os.environ:
        return
    # The first node of a list such as "gpu[07-09,12],login" is gpu07.
    nodes = re.sub(r"\[(\d+)[^]]*]", r"\1", os.environ.get("SLURM_STEP_NODELIST", _LOOPBACK[0]))
    step = _variable("SLURM_JOB_ID", 0) * 101 + _variable("SLURM_STEP_ID", 0)
    os.environ.setdefault("MASTER_ADDR", nodes.split(",")[0])
    os.environ.setdefault("MASTER_PORT", str(_SRUN_PORTS[step % len(_SRUN_PORTS)]))
    os.environ["RANK"] = str(_variable("SLURM_PROCID", 0))
    os.environ["WORLD_SIZE"] = os.environ["SLURM_STEP_NUM_TASKS"]


def allotted_cores() -> int | None:
    """The cores of all the ranks on this machine, under srun, which may confine each rank to its own."""
    return _variable("SLURM_CPUS_ON_NODE", 0) or None if _launched_by_srun() else None


def ranks_per_gpu() -> int | None:
    """How many ranks share a GPU, where the launcher says so."""
    if _launched_by_srun() and (gpus := _variable("SLURM_GPUS_ON_NODE", 0)):
        return -(-_srun_tasks_here() // gpus)
    return 1 if _launched_by_lightning() else None


def restart_count() -> int:
    return _variable("TORCHELASTIC_RESTART_COUNT", 0)


def current_world() -> World:
    """The process group's rank and size if there is one, else the launcher's."""
    # There is no group before PyTorch is imported, and the command line starts without it.
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        rank, size = dist.get_rank(), dist.get_world_size()
    elif "RANK" in os.environ:
        rank, size = _variable("RANK", 0), _variable("WORLD_SIZE", 1)
        if rank >= size:
            raise HeadraceError(
                f"The environment has RANK={rank}, which does not exist with WORLD_SIZE={size}. "
                "Start the job with torchrun, or unset RANK."
            )
    else:
        rank, size = 0, 1
    if _launched_by_srun():
        return World(rank, size, _variable("SLURM_LOCALID", 0), _srun_tasks_here())
    local_rank = _variable("LOCAL_RANK", 0)
    return World(rank, size, local_rank, _local_size(rank - local_rank, size))


def _launched_by_srun() -> bool:
    # A batch script has SLURM_NTASKS too, but no step. A torchrun that srun started has the last word.
    return "LOCAL_WORLD_SIZE" not in os.environ and _variable("SLURM_STEP_NUM_TASKS", 1) > 1


def _launched_by_lightning() -> bool:
    is_set = [name in os.environ for name in ("NODE_RANK", "LOCAL_RANK", "RANK", "LOCAL_WORLD_SIZE")]
    return is_set == [True, True, False, False]


def _srun_tasks_here() -> int:
    """Slurm writes 2, 2, 2 and 1 tasks on four nodes as "2(x3),1"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    node = _variable("SLURM_NODEID", 0)
    return by_node[node] if node < len(by_node) else _variable("SLURM_STEP_NUM_TASKS", 1)


def _local_size(ranks_before: int, size: int) -> int:
    """The ranks on this machine. Asking them would make every budget a collective call."""
    if "LOCAL_WORLD_SIZE" in os.environ:
        return _variable("LOCAL_WORLD_SIZE", 1)
    if os.environ.get("MASTER_ADDR") in _LOOPBACK:
        return max(size, _variable("WORLD_SIZE", 1))
    if not _launched_by_lightning():
        return 1
    # Lightning starts as many ranks on each machine, and no more than it has GPUs.
    if ranks_before > 0 and (node := _variable("NODE_RANK", 0)):
        return max(1, ranks_before // node)
    size = max(size, _variable("WORLD_SIZE", 1))
    gpus: int = sys.modules["torch"].cuda.device_count() if "torch" in sys.modules else 0
    return min(size, gpus or size)


def _variable(name: str, default: int) -> int:
    text = os.environ.get(name, str(default))
    if not text.isdecimal():
        raise HeadraceError(f"The environment variable {name} is {text!r}. Unset it, or give a whole number.")
    return int(text)
