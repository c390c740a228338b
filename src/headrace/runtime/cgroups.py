"""The memory and CPU time that this process's control groups allow. A container's limits are among these."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

# Version 1 writes "no limit" as a number just under 2^63.
_NO_LIMIT = 1 << 60


class _Names(NamedTuple):
    limits: tuple[str, ...]
    usage: str
    file_cache: tuple[str, ...]


_BY_FILE_SYSTEM = {
    "cgroup": _Names(
        ("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")
    ),
    "cgroup2": _Names(("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file")),
}
_QUOTA_AND_PERIOD = {"cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cgroup2": ("cpu.max",)}


def cgroup_room(process: Path = Path("/proc/self")) -> int | None:
    """The least room under any limit, or None without one. Cached files count as room: they give way."""
    rooms = []
    for folder, kind in _groups(process, "memory"):
        names = _BY_FILE_SYSTEM[kind]
        with suppress(OSError, ValueError):
            texts = [(folder / name).read_text().strip() for name in names.limits]
            if (limit := min(_NO_LIMIT if text == "max" else int(text) for text in texts)) < _NO_LIMIT:
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                cached = sum(int(stat.get(name, 0)) for name in names.file_cache)
                rooms.append(max(0, limit - max(0, int((folder / names.usage).read_text()) - cached)))
    return min(rooms, default=None)


@cache
def cgroup_cores(process: Path = Path("/proc/self")) -> int | None:
    """The least CPU quota, rounded up to whole cores, or None without one."""
    cores = []
    for folder, kind in _groups(process, "cpu"):
        with suppress(OSError, ValueError):  # Version 2 writes no quota as "max", and version 1 as -1.
            texts = [(folder / name).read_text() for name in _QUOTA_AND_PERIOD[kind]]
            quota, period = map(int, " ".join(texts).split())
            if quota > 0:
                cores.append(-(-quota // period))
    return min(cores, default=None)


@cache
def _groups(process: Path, controller: str) -> list[tuple[Path, str]]:
    try:
        return list(_own_groups_and_parents(process, controller))
    except (OSError, ValueError):
        return []


def _own_groups_and_parents(process: Path, controller: str) -> Iterator[tuple[Path, str]]:
    own = {}
    for line in (process / "cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for line in (process / "mountinfo").read_text().splitlines():
        mount, _, details = line.partition(" - ")
        (root, point), (kind, *_, options) = mount.split()[3:5], details.split()
        if kind in own and (kind == "cgroup2" or controller in options.split(",")):
            # A container may have only its own group mounted, under a path that it knows by another name.
            below = own[kind].relative_to(root) if own[kind].is_relative_to(root) else PurePosixPath()
            for each in (below, *below.parents):
                yield Path(point, each), kind
