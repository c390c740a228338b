"""The flags of `headrace predict` that filter items: --allow, --block, their files, and --where.

Import it only inside a command, since it needs PyTorch.
"""

import logging
import re
from collections.abc import Sequence
from decimal import Decimal, InvalidOperation
from itertools import product
from pathlib import Path
from typing import Any

import pyarrow as pa

from headrace.cli.options import listed
from headrace.errors import HeadraceError, unknown_column
from headrace.io.remote import redacted
from headrace.models.item_ids import ItemIds
from headrace.recipes.arguments import as_spelled
from headrace.recipes.reading import Reader
from headrace.schema import ColumnSchema, Schema
from headrace.table.casts import CAST_ERRORS
from headrace.table.dtypes import is_decimal, is_numeric, is_text
from headrace.workflow.input_types import in_type

_log = logging.getLogger(__name__)

Condition = tuple[str, str, Any]

_QUOTED = r"""'[^']*'|"[^"]*\""""
# An apostrophe inside a word, as in Levi's, opens no quotation.
_TOKEN = re.compile(rf"""\s*({_QUOTED}|[<>=!]+|[,()\[\]]|[^\s<>=!,()\[\]'"][^\s<>=!,()\[\]]*|\S)""")
_SIGNS = {"=": "==", "==": "==", "!=": "!=", "<>": "!=", "<": "<", "<=": "<=", ">": ">", ">=": ">="}
_PHRASES = {"is not null": "not in", "is null": "in", "not in": "not in", "in": "in"}


def listed_items(
    flag: str, inline: list[str] | None, file: str | None, ids: ItemIds, reader: Reader
) -> pa.Array | None:
    """The items of a flag such as --allow and of its --allow-file, or None if neither is given."""
    if inline is None and file is None:
        return None
    names = listed(inline)
    items = ids.as_fitted(flag, names)
    for name, is_unknown in zip(names, (ids.ids_of(items) < ids.first_id).tolist(), strict=True):
        if is_unknown and Path(name).is_file():
            raise HeadraceError(f"{flag} lists items, but {name} is a file. Give it with {flag}-file.")
    if file is not None:
        items = pa.concat_arrays([items, ids.as_fitted(f"{flag}-file", _items_in(file, flag, ids, reader))])
    if unknown := int((ids.ids_of(items) < ids.first_id).sum()):
        _log.warning(
            "The model does not know %s of the %s items of %s.", f"{unknown:,}", f"{len(items):,}", flag
        )
    return items


def _items_in(file: str, flag: str, ids: ItemIds, reader: Reader) -> Any:
    if file.lower().endswith(".txt"):
        try:
            lines = Path(file).expanduser().read_text("utf-8-sig").split("\n")
        except (OSError, UnicodeError) as error:
            raise HeadraceError(
                f"{flag}-file cannot read {redacted(file)} ({error}). Give a local file in UTF-8."
            ) from error
        return [line.strip() for line in lines if line.strip()]
    reader = reader.for_side_table()
    columns = reader.open_split(flag, file).dataset.schema.names
    (name,) = as_spelled([ids.name], columns)
    if name not in columns:
        where = (
            f"{redacted(file)}, which {flag}-file needs unless it is a .txt file with an item on each line"
        )
        raise unknown_column(name, columns, where)
    like = Schema([ColumnSchema(name, ids.dtype)]) if is_text(ids.dtype) else None
    return reader.open_split(flag, file, like=like).dataset.select([name]).to_arrow()[name]


def parse_where(texts: Sequence[str], columns: Schema) -> list[list[Condition]]:
    """The filters that hold where every one of `texts` does. A value is read in the type of its column.

    >>> columns = Schema.from_arrow(pa.schema({"stock": pa.bool_(), "brand": pa.string()}))
    >>> parse_where(["stock = true and brand in Acme, 'B and Q' or brand is null"], columns)
    [[('stock', '==', True), ('brand', 'in', ['Acme', 'B and Q'])], [('brand', 'in', [None])]]
    """
    each_flag = [
        [[_condition(term, text, columns) for term in _split(terms, "and")] for terms in _split(tokens, "or")]
        for text in texts
        for tokens in [_TOKEN.findall(text)]
    ]
    return [[term for terms in chosen for term in terms] for chosen in product(*each_flag)]


def _split(tokens: list[str], separator: str) -> list[list[str]]:
    parts: list[list[str]] = [[]]
    for token in tokens:
        if token.lower() == separator:
            parts.append([])
        else:
            parts[-1].append(token)
    return parts


def _condition(tokens: list[str], text: str, columns: Schema) -> Condition:
    malformed = HeadraceError(
        f'--where cannot read "{text}". Write conditions such as "price < 20", "brand in Acme, Zenith" or '
        "\"size is not null\", joined by and or or. Quote a name or a value with spaces: brand = 'B and Q'."
    )

    def word(own: list[str]) -> str:
        if len(own) == 1 and re.fullmatch(_QUOTED, own[0]):
            return own[0][1:-1]
        if len(own) != 1 or own[0][0] in "<>=!,()[]'\"":
            raise malformed
        return own[0]

    (name,), rest = as_spelled([word(tokens[:1])], columns.names), tokens[1:]
    # The filter itself refuses an unknown column, and converts ids.
    dtype = columns[name].dtype if name in columns else pa.string()

    def value(own: list[str]) -> Any:
        return None if [each.lower() for each in own] == ["null"] else _typed(word(own), name, dtype)

    if rest and rest[0] in _SIGNS:
        if (compared := value(rest[1:])) is None:
            raise malformed
        return name, _SIGNS[rest[0]], compared
    for phrase, operation in _PHRASES.items():
        length = len(phrase.split())
        if " ".join(rest[:length]).lower() == phrase:
            values = rest[length:]
            if phrase.endswith("null") and not values:
                return name, operation, [None]
            if phrase.endswith("in"):
                is_bracketed = "".join(values[:1] + values[-1:]) in ("()", "[]")
                return (
                    name,
                    operation,
                    list(map(value, _split(values[1:-1] if is_bracketed else values, ","))),
                )
    raise malformed


def _typed(text: str, name: str, dtype: pa.DataType) -> Any:
    """The filter reads a time or a UUID from text by itself."""
    try:
        if pa.types.is_boolean(dtype):
            return in_type(pa.array([text]), dtype)[0].as_py()
        return Decimal(text) if is_numeric(dtype) or is_decimal(dtype) else text
    except (*CAST_ERRORS, InvalidOperation) as error:
        kind = "true or false" if pa.types.is_boolean(dtype) else "a number"
        raise HeadraceError(
            f"--where compares {name!r}, which is {dtype}, with {text!r}. Give {kind}."
        ) from error
