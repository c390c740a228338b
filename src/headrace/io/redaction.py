"""Keeping credentials out of what is shown or saved: in URLs, and in the errors of file systems."""

import os
import re
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce

_URL = re.compile(r"(?<![\w+])(?P<scheme>[A-Za-z][\w+]*)://(?P<rest>[^\s\"<>]+?)(?=[.,:;')]*(?:[\s\"<>]|$))")
# AWS's secret keys have slashes. Digits before the first one are a port, as in hdfs://host:8020/events@v3.
_PASSWORD = r"[^/:\[]*:([^/]*|(?![0-9]+/)[^@\s]*)@"
WEB = ("http", "https")
_SECRET_OPTION = re.compile(r"key|secret|token|passw|credential|connection_string|auth|cookie", re.IGNORECASE)
_MIN_SECRET_LENGTH = 6
_VARIABLES = ("AWS_", "AZURE_", "FSSPEC_")


def redacted(text: object) -> str:
    """A path, URL or message with the password and the query of each URL hidden, to be shown or saved.

    >>> redacted("https://me:secret@host/day.parquet?X-Amz-Signature=abc")
    'https://***@host/day.parquet?***'
    >>> redacted("s3://me:se/cret@bucket/events@v3 and hdfs://host:8020/events@v3")
    's3://***@bucket/events@v3 and hdfs://host:8020/events@v3'
    """

    def hide(url: re.Match[str]) -> str:
        # Elsewhere a question mark may be a wildcard, and a name before an @ is a user or a container.
        is_web = url["scheme"].lower() in WEB
        rest = re.sub(r"\?.+" if is_web else r"\?[\w.-]+=.*", "?***", url["rest"])
        return f"{url['scheme']}://" + re.sub(
            f"^[^/]*@|^{_PASSWORD}" if is_web else f"^{_PASSWORD}", "***@", rest
        )

    return _URL.sub(hide, str(text))


@contextmanager
def hiding(secrets: Iterable[str]) -> Iterator[None]:
    """Replace an error that quotes one of `secrets`, or those of any URL, itself or in a cause."""
    try:
        yield
    except Exception as error:
        variables = {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)}
        secrets = [*secrets, *secrets_in("", variables)]
        known = sorted({each for each in secrets if len(each) >= _MIN_SECRET_LENGTH}, key=len, reverse=True)

        def hidden(text: str) -> str:
            return reduce(lambda text, secret: text.replace(secret, "***"), known, redacted(text))

        if all(hidden(text) == text for text in _texts_of(error)):
            raise
        kinds = (FileNotFoundError, FileExistsError, PermissionError)
        clean = next((kind for kind in kinds if isinstance(error, kind)), OSError)(hidden(str(error)))
        try:
            raise clean from None
        finally:
            clean.__context__ = None  # Error trackers follow it even when a traceback would not.


def _texts_of(error: BaseException) -> Iterator[str]:
    """What an error and all those behind it say."""
    errors: list[BaseException] = [error]
    for each in errors:
        yield from (*traceback.format_exception_only(each), repr(each))
        errors += [other for other in (each.__cause__, each.__context__) if other and other not in errors]


def secrets_in(url: str, options: object, is_secret: bool = False) -> Iterator[str]:
    """The password of a URL and the credentials among its options, which an error may quote alone."""
    for password in re.findall(f"://{_PASSWORD}", url):
        yield from (password, *password.split("/"))
    if isinstance(options, Mapping):
        for name, value in options.items():
            yield from secrets_in("", value, is_secret or bool(_SECRET_OPTION.search(str(name))))
    elif isinstance(options, list | tuple):
        for value in options:
            yield from secrets_in("", value, is_secret)
    elif isinstance(options, str):
        # A connection string has several values, and a line break would be quoted as an escape.
        yield from re.split(r"[;\s]", options) if is_secret else secrets_in(options, None)
