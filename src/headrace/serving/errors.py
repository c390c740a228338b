"""The errors of a request, and how a batch keeps one request's error from the others."""

from collections.abc import Callable, Hashable, Sequence
from http import HTTPStatus
from typing import TypeVar

from headrace.errors import HeadraceError

Job = TypeVar("Job")
Result = TypeVar("Result")


class RequestError(HeadraceError):
    """A refusal with its own HTTP status. Any other HeadraceError is answered with 422."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


class UnavailableError(RequestError):
    """The server cannot answer now, through no fault of the request."""

    def __init__(self, message: str) -> None:
        super().__init__(HTTPStatus.SERVICE_UNAVAILABLE, message)


def isolating_errors(
    work: Callable[[Sequence[Job]], Sequence[Result]], jobs: Sequence[Job]
) -> list[Result | Exception]:
    """Each job's result or its own error. A batch that fails is halved until the faulty jobs are alone.

    >>> isolating_errors(lambda numbers: [6 // each for each in numbers], [1, 0, 3])
    [6, ZeroDivisionError(...), 2]
    """
    try:
        return list(work(jobs)) if jobs else []
    except Exception as error:
        if len(jobs) == 1 or isinstance(error, UnavailableError):
            return [error] * len(jobs)
    half = len(jobs) // 2
    return isolating_errors(work, jobs[:half]) + isolating_errors(work, jobs[half:])


def in_groups(
    work: Callable[[Sequence[Job]], Sequence[Result]], jobs: Sequence[Job], key: Callable[[Job], Hashable]
) -> list[Result | Exception]:
    """Likewise, where only jobs with equal keys can share a call."""
    groups: dict[Hashable, list[int]] = {}
    for place, job in enumerate(jobs):
        groups.setdefault(key(job), []).append(place)
    results: dict[int, Result | Exception] = {}
    for places in groups.values():
        results.update(zip(places, isolating_errors(work, [jobs[each] for each in places]), strict=True))
    return [results[place] for place in range(len(jobs))]
