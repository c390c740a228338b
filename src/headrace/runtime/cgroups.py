"""The memory that this process's control groups still allow. A container's limit is one of these."""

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


def cgroup_room(process: Path = Path("/proc/self")) -> int | None:
    """The least room under any limit, or None without one. Cached files count as room: they give way."""
    rooms = []
    for folder, names in _groups(process):
        with suppress(OSError, ValueError):
            texts = [(folder / name).read_text().strip() for name in names.limits]
            if (limit := min(_NO_LIMIT if text == "max" else int(text) for text in texts)) < _NO_LIMIT:
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                cached = sum(int(stat.get(name, 0)) for name in names.file_cache)
                rooms.append(max(0, limit - max(0, int((folder / names.usage).read_text()) - cached)))
    return min(rooms, default=None)


@cache
def _groups(process: Path) -> list[tuple[Path, _Names]]:
    try:
        return list(_own_groups_and_parents(process))
    except (OSError, ValueError):
        return []


def _own_groups_and_parents(process: Path) -> Iterator[tuple[Path, _Names]]:
    own = {}
    for line in (process / "cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for line in (process / "mountinfo").read_text().splitlines():
        mount, _, details = line.partition(" - ")
        (root, point), (kind, *_, options) = mount.split()[3:5], details.split()
        if kind in own and (kind == "cgroup2" or "memory" in options.split(",")):
            # A container may have only its own group mounted, under a path that it knows by another name.
            below = own[kind].relative_to(root) if own[kind].is_relative_to(root) else PurePosixPath()
            for each in (below, *below.parents):
                yield Path(point, each), _BY_FILE_SYSTEM[kind]
