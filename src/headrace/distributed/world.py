"""This process's place among the ranks. No other module reads the launcher's variables."""

import os
import sys
from dataclasses import dataclass

from headrace.errors import HeadraceError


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


def has_local_rank() -> bool:
    return "LOCAL_RANK" in os.environ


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
    return World(rank, size, _variable("LOCAL_RANK", 0), _variable("LOCAL_WORLD_SIZE", 1))


def _variable(name: str, default: int) -> int:
    text = os.environ.get(name, str(default))
    if not text.isdecimal():
        raise HeadraceError(f"The environment variable {name} is {text!r}. Unset it, or give a whole number.")
    return int(text)
