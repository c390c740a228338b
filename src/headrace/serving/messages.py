"""The JSON bodies of requests and replies, with their limits. The OpenAPI document is made from these."""

from contextlib import suppress
from functools import cache
from http import HTTPStatus
from typing import Annotated, Any, TypeVar, cast

import msgspec
from msgspec import Meta, Struct

from headrace.errors import HeadraceError
from headrace.serving.errors import RequestError

MAX_BODY_BYTES = 8 << 20
MAX_ROWS = 10_000
MAX_COLUMNS = 2_048
MAX_LIST_LENGTH = 4_096
MAX_LISTED_ITEMS = 100_000
MAX_TOP_K = 1_000
MAX_CONDITIONS = 32
MAX_ID_LENGTH = 1_024

Scalar = bool | int | float | str | None
Value = Scalar | Annotated[list[Scalar], Meta(max_length=MAX_LIST_LENGTH)]
Row = Annotated[dict[str, Value], Meta(max_length=MAX_COLUMNS)]
Id = int | float | Annotated[str, Meta(max_length=MAX_ID_LENGTH)]
Ids = Annotated[list[Id], Meta(max_length=MAX_LISTED_ITEMS)]
# A list of conditions, or a list of such lists. msgspec takes no union of two kinds of list.
Where = Annotated[
    list[Annotated[list[Scalar | list[Value]], Meta(max_length=MAX_CONDITIONS)]],
    Meta(max_length=MAX_CONDITIONS, examples=[[["stock", ">", 0], ["brand", "in", ["a", "b"]]]]),
]

Message = TypeVar("Message")


class RowsBody(Struct, forbid_unknown_fields=True, gc=False):
    """Raw rows, with the columns of the training data or of the item table."""

    rows: Annotated[list[Row], Meta(max_length=MAX_ROWS)]


class SearchBody(Struct, forbid_unknown_fields=True, kw_only=True, gc=False):
    """How many items to give, and the filters that they must all pass."""

    top_k: Annotated[int, Meta(ge=1, le=MAX_TOP_K)] | None = None
    allow: Ids | None = None
    block: Ids | None = None
    where: Where | None = None


class RecommendBody(SearchBody, kw_only=True):
    """One user: their `events`, or the id of a `user` whose events the server holds, or both, or neither."""

    events: Annotated[list[Row], Meta(max_length=MAX_ROWS)] | None = None
    user: Id | None = None
    context: Row | None = None
    exclude_seen: bool | None = None


class SimilarBody(SearchBody, kw_only=True):
    """The `item` to find neighbours of."""

    item: Id


class ScoresReply(Struct):
    """A score for each row. A model of several labels adds a list `score_<label>` for each."""

    scores: list[float | None]
    model: str


class ItemsReply(Struct, gc=False):
    """Items in their original ids, best first, and the id of the model that chose them."""

    items: list[Any]
    scores: list[float]
    model: str


class StoredReply(Struct):
    """How many rows are now on disk. They count in every later request."""

    stored: int
    model: str


class StatusReply(Struct, omit_defaults=True):
    """The id of the model that answers, and the measured recall of its approximate index if it has one."""

    model: str
    index_recall: float | None = None


class ErrorReply(Struct):
    """What was wrong, and where."""

    error: str


encode = msgspec.json.Encoder().encode


def decode(body: bytes | memoryview, kind: type[Message]) -> Message:
    """The message in a body, or a refusal that names the faulty field.

    >>> decode(b'{"rows": [{"price": [[1]]}]}', RowsBody)
    Traceback (most recent call last):
    headrace.errors.HeadraceError: Expected `...`, got `array` - at `$.rows[0].price[0]`.
    """
    try:
        message: Message = _decoder(cast(Any, kind)).decode(body)
    except msgspec.ValidationError as error:
        raise HeadraceError(f"{_with_column_name(str(error), body)}.") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError(HTTPStatus.BAD_REQUEST, f"The body is not JSON in UTF-8: {error}.") from None
    except RecursionError:
        raise RequestError(HTTPStatus.BAD_REQUEST, "The body is nested too deeply.") from None
    return message


@cache
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind)


def _with_column_name(error: str, body: bytes | memoryview) -> str:
    """msgspec writes `[...]` for the key of a dict, and that key is the name of the column."""
    if "[...]" not in error:
        return error
    field, _, place = error.rpartition("`$.")[2].partition("[...]")[0].partition("[")
    with suppress(msgspec.MsgspecError, RecursionError, LookupError, ValueError):
        row = _decoder(dict[str, msgspec.Raw]).decode(body)[field]
        row = _decoder(list[msgspec.Raw]).decode(row)[int(place[:-1])] if place else row
        for name, value in _decoder(dict[str, msgspec.Raw]).decode(row).items():
            try:
                _decoder(Value).decode(value)
            except msgspec.ValidationError:
                return error.replace("[...]", f".{name}")
    return error
