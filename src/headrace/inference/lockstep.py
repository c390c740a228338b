"""Keeping ranks in step while each scores rows of its own.

The ranks synchronise now and then, and each says how many batches it has ready, or that it has failed. A
rank without rows keeps coming until no rank has any. If the model's forward pass is a collective, they
synchronise before each run of batches, and all make the same number of calls. Otherwise they do it only to
learn of failures.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn, Self

from headrace.distributed.ranks import on_every_rank

_SYNC_SECONDS = 2.0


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
    """One of several ranks that score together. Every rank enters it.

    `idle` is a collective model's forward pass on no rows, and None for another model.
    """

    def __init__(self, idle: Callable[[], object] | None) -> None:
        self._idle, self._synchronized_at = idle, time.monotonic()
        self._can_synchronize = True

    @contextmanager
    def turn(self, ready: int) -> Iterator[int]:
        if self._idle is None:
            self.stay_in_touch()
            yield ready
            return
        agreed = self._synchronize(ready)
        with self._collective():
            yield agreed

    def stay_in_touch(self) -> None:
        if self._idle is None and time.monotonic() - self._synchronized_at >= _SYNC_SECONDS:
            self._synchronize(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        def fail() -> NoReturn:
            raise RuntimeError(str(error) or type(error).__name__)

        if error is None:
            while agreed := self._synchronize(0):
                if self._idle:
                    for _ in range(agreed):
                        self._idle()
        elif isinstance(error, Exception) and self._can_synchronize:
            with suppress(RuntimeError):
                on_every_rank(fail)

    def _synchronize(self, ready: int) -> int:
        """The fewest batches that a rank with rows has ready, or 0 if none has rows."""
        with self._collective():
            counts = on_every_rank(lambda: ready)
        self._synchronized_at = time.monotonic()
        return min(filter(None, counts), default=0)

    @contextmanager
    def _collective(self) -> Iterator[None]:
        """After an error in a collective the ranks cannot synchronise. The others fail as this one ends."""
        self._can_synchronize = False
        yield
        self._can_synchronize = True
