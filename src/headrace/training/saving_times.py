"""When to save a checkpoint: often, but so that saving takes a small share of the time."""

import time

from headrace.distributed.ranks import all_gather_int

_MAX_SHARE = 0.02
_SECONDS_BETWEEN_CHECKS = 60
_STEPS_BETWEEN_LOOKS = 64


class SavingTimes:
    """With `every`, a number of steps, the clock plays no part."""

    def __init__(self, every: int | None) -> None:
        self._every, self._saved_at, self._took = every, time.perf_counter(), 0.0

    def is_due(self, steps_done: int, *, at_check: bool) -> bool:
        if self._every is not None:
            return steps_done % self._every == 0
        if not at_check and steps_done % _STEPS_BETWEEN_LOOKS:
            return False
        wait = max(self._took / _MAX_SHARE, 0 if at_check else _SECONDS_BETWEEN_CHECKS)
        # The ranks' clocks differ, and all must give one answer.
        return bool(all_gather_int(int(time.perf_counter() - self._saved_at >= wait))[0])

    def note_saved(self, seconds: float) -> None:
        self._saved_at, self._took = time.perf_counter(), seconds
