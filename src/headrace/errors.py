"""The exception for every mistake that a user can make, and the argument checks that raise it."""

import shlex
import sys
from collections import Counter
from collections.abc import Iterable
from difflib import get_close_matches
from importlib.metadata import distributions
from numbers import Integral

_NAMES_SHOWN = 12


class HeadraceError(Exception):
    """A mistake in the data, arguments or environment. The message names the cause and the fix."""


def unknown_column(name: object, known: Iterable[str], where: str = "the data") -> HeadraceError:
    """The error for a column that does not exist, with the closest name that does.

    >>> print(unknown_column("prise", ["item", "price"]))
    There is no column 'prise' in the data. Did you mean 'price'? The columns are 'item', 'price'.
    """
    names = list(known)
    by_lower_case = {candidate.lower(): candidate for candidate in names}
    close = get_close_matches(str(name).lower(), by_lower_case, n=1)
    guess = f" Did you mean {by_lower_case[close[0]]!r}?" if close else ""
    shown = ", ".join(map(repr, names[:_NAMES_SHOWN])) or "none"
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return HeadraceError(f"There is no column {name!r} in {where}.{guess} The columns are {shown}{more}.")


def install_hint(extra: str) -> str:
    """The sentence that ends a message about a missing extra, with a command that installs it.

    Headrace is on no package index, so the command names the extra's own packages.
    """
    packages = [
        requirement.partition(";")[0]
        for installed in list(distributions(name="headrace"))[:1]
        for requirement in installed.requires or ()
        if requirement.replace('"', "'").endswith(f"extra == '{extra}'")
    ]
    command = shlex.join([sys.executable, "-m", "pip", "install", *(packages or [f".[{extra}]"])])
    where = "" if packages else ", in Headrace's checkout,"
    return f"Install the extra 'headrace[{extra}]'{where} with: {command}"


def whole_number(argument: str, value: object, *, minimum: int) -> int:
    """Return `value` as an int, or refuse it in the name of `argument`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise HeadraceError(f"{argument} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def repeated_name(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)
