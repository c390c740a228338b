"""Ranks that score rows of their own, and meet now and then.

At a meeting each says how many batches it has ready, or that it has failed. A rank without rows keeps
coming until no rank has any. If the model's forward pass is a collective, the ranks meet before each run
of batches and all make the same number of calls. Otherwise they meet only to learn of failures.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn, Self

from headrace.distributed.ranks import on_every_rank

_SECONDS_BETWEEN_MEETINGS = 2.0


class Solo:
    """A process that scores without regard to any other."""

    @contextmanager
    def turn(self, ready: int) -> Iterator[int]:
        """Yields how many of the `ready` batches to score in the block: at least one."""
        self.stay_in_touch()
        yield ready

    def stay_in_touch(self) -> None:
        """Call it every few seconds of work that has no turns."""


class Lockstep(Solo):
    """Every rank enters it. `idle` is a collective model's forward pass on no rows, and None for another."""

    def __init__(self, idle: Callable[[], object] | None) -> None:
        self._idle, self._met_at = idle, time.monotonic()
        self._can_meet = True

    @contextmanager
    def turn(self, ready: int) -> Iterator[int]:
        if self._idle is None:
            self.stay_in_touch()
            yield ready
            return
        agreed = self._meet(ready)
        with self._collective():
            yield agreed

    def stay_in_touch(self) -> None:
        if self._idle is None and time.monotonic() - self._met_at >= _SECONDS_BETWEEN_MEETINGS:
            self._meet(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        def fail() -> NoReturn:
            raise RuntimeError(str(error) or type(error).__name__)

        if error is None:
            while agreed := self._meet(0):
                if self._idle:
                    for _ in range(agreed):
                        self._idle()
        elif isinstance(error, Exception) and self._can_meet:
            with suppress(RuntimeError):
                on_every_rank(fail)

    def _meet(self, ready: int) -> int:
        """The fewest batches that a rank with rows has ready, or 0 if none has rows."""
        with self._collective():
            counts = on_every_rank(lambda: ready)
        self._met_at = time.monotonic()
        return min(filter(None, counts), default=0)

    @contextmanager
    def _collective(self) -> Iterator[None]:
        """After an error in a collective no meeting would be attended. The others fail as this rank ends."""
        self._can_meet = False
        yield
        self._can_meet = True
