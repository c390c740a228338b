"""Merlin's tuning arguments, which a script may keep although Headrace has no use for them."""

import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type[Any])

STATISTICS_TUNING = ("out_path", "cat_cache", "on_host", "split_out", "split_every", "tree_width")


def ignores_tuning(*names: str) -> Callable[[Class], Class]:
    """Let a class be built with these keywords, which are dropped with one warning for all of them."""

    def decorate(cls: Class) -> Class:
        build = cls.__init__

        @wraps(build)
        def build_without(self: object, *arguments: object, **keywords: object) -> None:
            if given := [name for name in keywords if name in names]:
                warnings.warn(
                    f"{cls.__name__} ignores {', '.join(given)}: Headrace places and sizes the work itself.",
                    stacklevel=2,
                )
            build(self, *arguments, **{name: value for name, value in keywords.items() if name not in names})

        cls.__init__ = build_without
        return cls

    return decorate
