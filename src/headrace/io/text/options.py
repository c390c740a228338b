"""The options with which text files are read."""

import codecs
import string
from collections.abc import Sequence
from dataclasses import dataclass

from headrace.errors import HeadraceError, repeated_name, whole_number


@dataclass(frozen=True)
class TextOptions:
    """The text arguments of a Dataset. One that is left as None is found from the files."""

    names: Sequence[str] | None = None
    sep: str | None = None
    encoding: str | None = None
    skip_lines: int | None = None
    decimal: str | None = None
    day_first: bool | None = None
    null_words: Sequence[str] | None = None
    quote: str | None = None
    escape: str | None = None

    def __post_init__(self) -> None:
        if self.names is not None:
            _check_names(self.names)
        if self.sep is not None:
            _check_separator(self.sep)
        _check_mark("quote", self.quote, self.sep)
        _check_mark("escape", self.escape, self.sep)
        if self.encoding is not None:
            _check_encoding(self.encoding)
        if self.skip_lines is not None:
            whole_number("skip_lines", self.skip_lines, minimum=0)
        if self.decimal not in (None, ".", ","):
            raise HeadraceError(f"decimal must be '.' or ',' (--decimal), not {self.decimal!r}.")
        if self.day_first not in (None, True, False):
            raise HeadraceError(f"day_first must be True or False, not {self.day_first!r}.")
        if self.null_words is not None and not _is_list_of_text(self.null_words):
            raise HeadraceError(
                f"null_words must be a list of words, such as ['NULL'], not {self.null_words!r}."
            )

    def refuse_for(self, what: str, *, allowed: Sequence[str] = ()) -> None:
        if given := [name for name, value in vars(self).items() if value is not None and name not in allowed]:
            flag = "--" + given[0].replace("_", "-")
            raise HeadraceError(
                f"`{given[0]}` applies to CSV and TSV files, not to {what}. Leave it out ({flag})."
            )


def _is_list_of_text(given: object) -> bool:
    return (
        isinstance(given, Sequence)
        and not isinstance(given, str)
        and all(isinstance(each, str) for each in given)
    )


def _check_names(names: Sequence[str]) -> None:
    if not (_is_list_of_text(names) and names):
        raise HeadraceError(f"names must be a list of column names, such as ['user', 'item'], not {names!r}.")
    if (name := repeated_name(names)) is not None:
        raise HeadraceError(f"names has {name!r} twice. Give each column its own name.")


def _check_separator(sep: object) -> None:
    if not (isinstance(sep, str) and sep) or any(each.isalnum() or each in '"\r\n\0' for each in sep):
        raise HeadraceError(
            f"sep={sep!r} cannot separate fields. Give sep (--sep) characters that are not letters, digits, "
            "quotes or line ends, such as ',' or '::'."
        )


def _check_mark(argument: str, mark: object, sep: str | None) -> None:
    is_mark = (
        isinstance(mark, str) and len(mark) == 1 and mark in string.punctuation and mark not in (sep or ",;|")
    )
    if mark not in (None, "") and not is_mark:
        raise HeadraceError(
            f"{argument}={mark!r} cannot be used. Give one ASCII punctuation mark that is not the separator, "
            f"or {argument}='' (--{argument} none) if there is none."
        )


def _check_encoding(encoding: str) -> None:
    try:
        codecs.getincrementaldecoder(encoding)
        "a".encode(encoding)  # It refuses codecs that are not for text.
    except (LookupError, TypeError):
        raise HeadraceError(
            f"encoding={encoding!r} is unknown. Give a name that Python knows, such as 'shift_jis'."
        ) from None
