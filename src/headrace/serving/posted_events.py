"""Posted events: from the rows of a request to the state's entries, and back."""

from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus
from itertools import chain
from typing import Any, NamedTuple

import msgspec

from headrace.errors import HeadraceError, unknown_column
from headrace.serving.errors import RequestError
from headrace.serving.messages import MAX_ID_LENGTH, Row, encode
from headrace.serving.rows import RowReader, text_keys
from headrace.serving.state.store import Entry


class StoredEvent(NamedTuple):
    """An event as it was posted. `known_until` is a digest of how far the model's past then went."""

    known_until: str
    row: dict[str, Any]


_decode = msgspec.json.Decoder(list[StoredEvent]).decode


@dataclass(frozen=True)
class PostedEvents:
    """What a model asks of an event.

    Attributes:
        names: The raw columns that are stored.
        required: Those that some row of each request must have, if only as null.
        essential: Those without a value in which a row is no event.
        user: The one by which events are looked up, if any.
    """

    reader: RowReader
    names: Sequence[str]
    required: Sequence[str]
    essential: Sequence[str]
    user: str | None = None
    known_until: str = ""

    def checked(self, rows: Sequence[Row]) -> list[Row]:
        """One request's rows, less the columns that the model does not read."""
        for name in self.required if rows else ():
            if not any(name in row for row in rows):
                raise unknown_column(name, dict.fromkeys(chain(*rows)), "`rows`, and an event needs it")
        for name in self.essential:
            # Blank text is a null number or time, which only reading it shows.
            values = self.reader.array(name, [row.get(name) for row in rows])
            if values.null_count:
                place = values.is_null().index(True).as_py()
                raise HeadraceError(f"`rows[{place}].{name}` has no value, and an event needs one.")
            for place, row in enumerate(rows):
                if isinstance(row[name], bool) or len(str(row[name])) > MAX_ID_LENGTH:
                    raise HeadraceError(
                        f"`rows[{place}].{name}` must be a number, or text of up to {MAX_ID_LENGTH:,} "
                        "characters."
                    )
        if self.user is not None and any(row[self.user] == "" for row in rows):
            raise HeadraceError(f"Each value of {self.user!r} must have 1 to {MAX_ID_LENGTH:,} characters.")
        return [{name: row[name] for name in self.names if name in row} for row in rows]

    def entries(self, rows: Sequence[Row]) -> list[Entry]:
        users = [b""] * len(rows)
        if self.user is not None:
            users = text_keys(self.reader.array(self.user, [row[self.user] for row in rows])).to_pylist()
        return [Entry(user, encode((self.known_until, row))) for user, row in zip(users, rows, strict=True)]

    def history(self, values: Sequence[bytes]) -> list[Row]:
        """One user's events, from the state."""
        rows = [event.row for event in stored_events(values)]
        for name in self.essential:
            if name != self.user and not all(name in row for row in rows):
                raise RequestError(
                    HTTPStatus.CONFLICT,
                    f"The user has events that were posted to a model which read no {name!r}. Give this "
                    "model a --state of its own.",
                )
        return rows


def stored_events(values: Sequence[bytes]) -> list[StoredEvent]:
    return _decode(b"[%b]" % b",".join(values))
