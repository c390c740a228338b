"""Protocol Buffers' text format, read without knowing the message's definition."""

import ast
import re
from collections.abc import Iterator
from typing import Any

Message = dict[str, list[Any]]
"""Every value of each field: a message, or the text of a scalar."""

_TOKEN = re.compile(r"""#.*|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[{}<>\[\]]|[^\s{}<>\[\]:,;#]+""")
_CLOSERS = {"{": "}", "<": ">"}


def parse_message(text: str) -> Message:
    """Raises ValueError for text that is not in the format."""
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
