"""Tags, cardinalities and list lengths in the TensorFlow Metadata files of a Merlin output folder."""

import ast
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.schema import ColumnSchema, Schema, Tags, with_compounds

_SCHEMA_FILES = (".merlin/schema.json", "schema.pbtxt")
Message = dict[str, list[Any]]
"""Every value of each field: a message, or the text of a scalar."""

_TOKEN = re.compile(r"""#.*|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[{}<>\[\]]|[^\s{}<>\[\]:,;#]+""")
_WIDTH = (
    "extra_metadata { [type.googleapis.com/google.protobuf.Struct] "
    '{ fields { key: "dtype_item_size" value { number_value: %d } } } }'
)
_CLOSERS = {"{": "}", "<": ">"}


def schema_file_of(folder: Path) -> Path | None:
    """The file that describes the data in a folder, which may be a partition such as `day=3`."""
    while True:
        for name in _SCHEMA_FILES:
            if (folder / name).is_file():
                return folder / name
        if "=" not in folder.name:
            return None
        folder = folder.parent


def described_by(file: Path | None, schema: Schema) -> Schema:
    """`schema`, with what the file says about its columns."""
    if file is None:
        return schema
    try:
        text = file.read_text(encoding="utf-8")
        saved = json.loads(text) if file.suffix == ".json" else _as_json(_parse_proto_text(text))
        features = {feature["name"]: feature for feature in saved.get("feature", [])}
        return Schema(_described(column, features.get(column.name, {})) for column in schema)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise HeadraceError(
            f"{file} cannot be read as Merlin's schema ({error!r}). "
            "Restore it, or remove it to read the data without tags."
        ) from error


def as_proto_text(schema: Schema) -> str:
    """The `schema.pbtxt` that describes these columns."""

    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    def feature(column: ColumnSchema) -> str:
        dtype = column.value_dtype
        lines = [f"name: {quoted(column.name)}"]
        if is_number := pa.types.is_floating(dtype) or pa.types.is_integer(dtype):
            lines.append(f"type: {'FLOAT' if pa.types.is_floating(dtype) else 'INT'}")
        if column.cardinality is not None:
            highest = column.cardinality - 1
            lines.append(f"int_domain {{ name: {quoted(column.name)} max: {highest} is_categorical: true }}")
        if column.is_list:
            lengths = column.properties.get("value_count") or dict.fromkeys(
                ("min", "max"), column.fixed_length
            )
            lines.append(f"value_count {{ min: {lengths.get('min') or 0} max: {lengths.get('max') or 0} }}")
        notes = [f"tag: {quoted(tag)}" for tag in sorted(column.tags)]
        notes += [_WIDTH % dtype.bit_width] if is_number else []
        lines.append(f"annotation {{ {' '.join(notes)} }}")
        return "feature {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"

    return "".join(map(feature, schema))


def _described(column: ColumnSchema, feature: dict[str, Any]) -> ColumnSchema:
    tags = with_compounds(feature.get("annotation", {}).get("tag", []))
    domain, lengths = feature.get("intDomain", {}), feature.get("valueCount", {})
    if domain.get("isCategorical"):
        tags.add(Tags.CATEGORICAL)
    if Tags.CATEGORICAL in tags and "max" in domain and pa.types.is_integer(column.value_dtype):
        column = replace(column, cardinality=int(domain["max"]) + 1)
    if column.is_list and int(lengths.get("max", 0)):
        column = column.with_properties(
            {"value_count": {end: int(lengths.get(end, 0)) for end in ("min", "max")}}
        )
    return column.with_tags(*tags)


def _as_json(schema: Message) -> dict[str, Any]:
    """The fields that are used, as the JSON form spells them."""

    def converted(feature: Message) -> dict[str, Any]:
        annotation, domain, lengths = (
            feature.get(name, [{}])[-1] for name in ("annotation", "int_domain", "value_count")
        )
        return {
            "name": feature["name"][-1],
            "annotation": annotation,
            "intDomain": {name: values[-1] for name, values in domain.items()}
            | {"isCategorical": domain.get("is_categorical") == ["true"]},
            "valueCount": {name: values[-1] for name, values in lengths.items()},
        }

    return {"feature": [converted(feature) for feature in schema.get("feature", [])]}


def _parse_proto_text(text: str) -> Message:
    """Protocol Buffers' text format, read without the message's definition. Other text raises ValueError."""
    tokens = (token for token in _TOKEN.findall(text) if not token.startswith("#"))
    try:
        return _fields(tokens, None)
    except (StopIteration, SyntaxError, RecursionError) as error:
        raise ValueError("it is cut short, or is not Protocol Buffers text") from error


def _fields(tokens: Iterator[str], closer: str | None) -> Message:
    message: Message = {}
    while (name := next(tokens) if closer else next(tokens, None)) != closer:
        if name == "[":
            name, _ = next(tokens), next(tokens)
        values, token = message.setdefault(str(name), []), next(tokens)
        if token == "[":
            while (token := next(tokens)) != "]":
                values.append(_value(token, tokens))
        else:
            values.append(_value(token, tokens))
    return message


def _value(token: str, tokens: Iterator[str]) -> Any:
    if token in _CLOSERS:
        return _fields(tokens, _CLOSERS[token])
    if token[0] in "\"'":
        # Escapes stand for bytes: those of UTF-8, or of a packed message that nothing here reads.
        escaped = "".join(chr(byte) if byte < 128 else f"\\x{byte:x}" for byte in token.encode())
        return ast.literal_eval(f"b{escaped}").decode(errors="replace")
    return token
