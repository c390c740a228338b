"""Lockstep: how ranks share lazy work, which one rank may also start alone or may have done already.

Lazy work can be shared only inside `in_lockstep`, which every rank calls. There the ranks first compare
what work they have come to, and each does its own alone unless all have come to the same. Every collective
here is an `on_every_rank`, so whichever of them a rank is in, it hears of another's failure.
"""

import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from typing import TypeVar

from headrace.distributed.ranks import on_every_rank
from headrace.distributed.world import current_world

Result = TypeVar("Result")


class _State(threading.local):
    """`is_open` is false inside a step, and once all ranks know of a failure."""

    is_open = False


_state = _State()


def in_lockstep(work: Callable[[], Result]) -> Result:
    """Run `work`, which may share its lazy parts. If it fails on one rank, all raise."""
    if current_world().size == 1 or _state.is_open:
        return work()
    on_every_rank(lambda: None)  # Joining first lets the others see that this rank died, if it does.
    _state.is_open = True
    try:
        try:
            result = work()
        except Exception as error:
            if _state.is_open:
                step(partial(_raise, error))
            raise
        # Those that have more to do hear that this rank will not take part.
        while _state.is_open and any(step(lambda: None)):
            pass
        return result
    finally:
        _state.is_open = False


def offers_for(work: object, offer: Result) -> list[Result] | None:
    """Every rank's `offer` if all have come to this `work`, by the same calls. Else it is not shared."""
    if not _state.is_open:
        return None
    frames = traceback.walk_stack(sys._getframe())
    calls = takewhile(lambda call: call[0].f_code is not in_lockstep.__code__, frames)
    own = (work, [(frame.f_code.co_name, line) for frame, line in calls])
    posted = step(lambda: (own, offer))
    return [each[1] for each in posted] if all(each and each[0] == own for each in posted) else None


def step(work: Callable[[], Result]) -> list[Result]:
    """`on_every_rank`, for work that the ranks have agreed to share. Lazy work within it is not shared."""
    _state.is_open = False
    results = on_every_rank(work)
    _state.is_open = True
    return results


def _raise(error: Exception) -> None:
    raise error
