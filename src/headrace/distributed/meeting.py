"""Agreement between ranks that may not all take part, through the job's key-value store.

A collective hangs unless every rank calls it, and a program may iterate a Loader on one rank alone. So here a
rank writes its facts to the store, and waits only a short while for those of the others. Whoever comes late
still reads what the earlier ranks wrote and decided.

Ranks meet when they come from the same lines of the user's program, first visit with first visit and so on.
So what one rank does alone is not mistaken for what the others do next. Ranks that did not meet are compared
again when their work is done.
"""

import hashlib
import json
import logging
import os
import sys
import sysconfig
import time
import traceback
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from functools import cache
from pathlib import PurePath
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed.rendezvous import _torchelastic_use_agent_store, rendezvous

from headrace.distributed import ranks
from headrace.distributed.world import current_world, launched_by_torchrun, restart_count
from headrace.errors import HeadraceError

MAX_WAIT_SECONDS = 10.0
_MAX_POLL_SECONDS = 0.05
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")

_log = logging.getLogger(__name__)


class Meeting(NamedTuple):
    """The `number` that all ranks are to use. `keys` are where they write, if some had not come in time."""

    number: int
    keys: list[str] | None = None


def calling_package() -> str:
    """The top-level package of the nearest caller outside Headrace."""
    packages = (_package_of(frame) for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((package for package in packages if package != "headrace"), "")


def can_meet() -> bool:
    """Whether there are other ranks, and a store to meet them in."""
    # Without a group, only torchrun's own store is sure to exist. Otherwise rank 0 starts it, and waits.
    launcher_has_store = launched_by_torchrun() and _torchelastic_use_agent_store()
    has_store = dist.is_initialized() or launcher_has_store
    return has_store and current_world().size > 1 and not ranks._is_forked_from_rank


def agree_on_smallest(
    what: str, facts: Mapping[str, Any], offer: int, *, program: str, alone: str
) -> Meeting:
    """Refuse `facts` that differ from another rank's, and settle the number that all ranks are to use.

    That is the smallest `offer` of the ranks that came in time. `what` is a plural, such as "Loaders".
    `program` is a package that counts as the user's even if it is installed. `alone` tells the user how to do
    this on one rank only.
    """
    world, deadline = current_world(), time.monotonic() + MAX_WAIT_SECONDS
    try:
        store, site = _store(), _digest([what, _call_site(program)])
        visit = store.add(f"{site}/visits/{world.rank}", 1)
        keys, last_keys, by_facts = (
            [f"{prefix}/{rank}" for rank in range(world.size)]
            for prefix in (f"{site}/{visit}", f"{site}/{visit - 1}", _digest([what, facts]))
        )
        store.multi_set([by_facts[world.rank], keys[world.rank]], [json.dumps([facts, offer])] * 2)
        # Ranks that never came the last time are not waited for again.
        if (visit == 1 or store.check(last_keys)) and not wait_for(store, keys, deadline):
            _log.warning(
                "Rank %d waited %g seconds to compare %s with the other ranks, and goes on without some. %s",
                *(world.rank, MAX_WAIT_SECONDS, what, alone),
            )
        posted = _read(store, keys)
        _refuse_differences(what, posted, alone)
        offers = [number for _, number in posted.values()]
        if missed := len(posted) < world.size:
            # The others may do the same work from other lines, and those that have begun cannot change.
            others = _read(store, by_facts).values()
            begun = [number for _, number, *has_begun in others if has_begun]
            offers = begun or offers + [number for _, number in others]
        smallest = min(offers)
        decision = int(store.compare_set(f"{site}/{visit}/decision", "", str(smallest)))
        store.set(by_facts[world.rank], json.dumps([facts, decision, True]))
        return Meeting(decision, keys if missed else None)
    except dist.DistError:  # The process that held the store has ended, so this rank is on its own.
        return Meeting(offer)


def compare_at_end(
    what: str, meeting: Meeting, work: object, facts: Mapping[str, Any], *, alone: str
) -> None:
    """For a rank that began without some others, refuse the `facts` of any that have come since.

    If they never came, those count that did their share of the same `work` alone too, from other lines.
    """
    if meeting.keys is None:
        return
    world = current_world()
    with suppress(dist.DistError):
        store, name = _store(), _digest([what, "alone", work])
        if len(posted := _read(store, meeting.keys)) < world.size:
            _refuse_differences(what, posted, alone)
            visit = store.add(f"{name}/visits/{world.rank}", 1)
            keys = [f"{name}/{visit}/{rank}" for rank in range(world.size)]
            store.set(keys[world.rank], json.dumps([facts, meeting.number]))
            # What only some ranks did was not shared.
            posted = _read(store, keys if store.check(keys) else keys[world.rank : world.rank + 1])
        _refuse_differences(what, posted, alone)


def store_of_visit(what: object) -> Any:
    """Keys that the ranks share which come to `what` from the same lines, first visit with first visit."""
    store, site = _store(), _digest([what, _call_site("__main__")])
    visit = store.add(f"{site}/visits/{current_world().rank}", 1)
    return dist.PrefixStore(f"{site}/{visit}", store)  # type: ignore[attr-defined]


def _refuse_differences(what: str, posted: Mapping[int, Any], alone: str) -> None:
    (first_rank, (first, _)), *others = posted.items()
    for rank, (other, _) in others:
        for name in first:
            if first[name] != other.get(name):
                raise HeadraceError(
                    f"Ranks {first_rank} and {rank} were given different {what}: {name} is "
                    f"{first[name]!r} on rank {first_rank}, but {other.get(name)!r} on rank {rank}. "
                    f"Give every rank the same: Headrace divides the rows itself. {alone}"
                )


def _store() -> Any:
    store = dist.group.WORLD.get_group_store() if dist.group.WORLD else _launchers_store(os.getpid())
    return dist.PrefixStore(f"headrace/meetings/{restart_count()}", store)  # type: ignore[attr-defined]


@cache
def _launchers_store(process: int) -> Any:
    """A connection for each process, since a forked child must not use its parent's."""
    return next(rendezvous("env://", timeout=timedelta(seconds=MAX_WAIT_SECONDS)))[0]


def wait_for(store: Any, keys: list[str], deadline: float) -> bool:
    # The store's own wait prints a native stack trace when it times out, and cannot be interrupted.
    pause = 0.001
    while not store.check(keys):
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, _MAX_POLL_SECONDS)
    return True


def _read(store: Any, keys: list[str]) -> dict[int, Any]:
    """What has been written so far, by rank."""
    is_complete = store.check(keys)
    present = {rank: key for rank, key in enumerate(keys) if is_complete or store.check([key])}
    return dict(zip(present, map(json.loads, store.multi_get(list(present.values()))), strict=True))


def _call_site(program: str) -> list[tuple[str, int]]:
    """The user's lines on the stack. Libraries are left out: tqdm and Lightning treat rank 0 apart."""
    return [
        (PurePath(frame.f_code.co_filename).name, line)
        for frame, line in traceback.walk_stack(sys._getframe())
        if _package_of(frame) == program or not _is_library(frame)
    ]


def _is_library(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    is_installed = "site-packages" in file or "dist-packages" in file
    return is_installed or file.startswith((_STANDARD_LIBRARY, "<frozen")) or _package_of(frame) == "headrace"


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
