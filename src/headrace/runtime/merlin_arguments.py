"""Decorators that accept Merlin's tuning arguments, so that a ported script may keep them."""

import warnings
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, TypeVar, cast

from headrace.errors import HeadraceError

Class = TypeVar("Class", bound=type[Any])
Method = TypeVar("Method", bound=Callable[..., Any])
Equivalents = Mapping[str, tuple[str, Callable[[Any], Any]]]
"""For a keyword of Merlin's: ours, and what makes our value of its value."""

STATISTICS_TUNING = ("out_path", "cat_cache", "on_host", "split_out", "split_every", "tree_width")


def ignores_tuning(*names: str) -> Callable[[Class], Class]:
    """Let a class be built with these keywords, which are dropped with one warning for all of them."""

    def decorate(cls: Class) -> Class:
        cls.__init__ = takes_tuning(cls.__name__, names, {})(cls.__init__)
        return cls

    return decorate


def takes_tuning(
    owner: str, ignored: tuple[str, ...], equivalents: Equivalents
) -> Callable[[Method], Method]:
    """Like `ignores_tuning` for a method, some of whose Merlin keywords have an equivalent."""

    def decorate(method: Method) -> Method:
        @wraps(method)
        def translated(*arguments: object, **keywords: object) -> object:
            if given := [name for name in keywords if name in ignored]:
                warnings.warn(
                    f"{owner} ignores {', '.join(given)}: Headrace places and sizes the work itself.",
                    stacklevel=2,
                )
            for theirs, (ours, convert) in equivalents.items():
                if (value := keywords.pop(theirs, None)) is None:
                    continue
                if keywords.get(ours) is not None:
                    raise HeadraceError(f"{owner} was given both {theirs} and {ours}. Give only {ours}.")
                keywords[ours] = convert(value)
            return method(
                *arguments, **{name: each for name, each in keywords.items() if name not in ignored}
            )

        return cast(Method, translated)

    return decorate
