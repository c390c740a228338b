"""The source text of a Python function, and the way back from that text to its code.

A file may have changed since Python read it, and one line may hold several lambdas. So a piece of text counts
as a function's source only if it compiles to that function's own bytecode.
"""

import __future__

import ast
import inspect
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import NamedTuple

_LAZY_ANNOTATIONS = __future__.annotations.compiler_flag
_MAGIC = re.compile(r"^\s*get_ipython\(\)\.run_(?:cell|line)_magic(\('time', .*\))$", re.MULTILINE)
_IPYTHON_LINE = re.compile(r"^([ \t]*)[!%].*", re.MULTILINE)
_CALLING_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR


class Source(NamedTuple):
    """One `lambda` or `def`, and what else decides how Python compiles it."""

    text: str
    enclosed: tuple[str, ...]
    """The variables that it takes from an enclosing function."""
    imported: tuple[str, ...]
    """Those of its names that its file imports. Their methods are called by other instructions."""
    lazy_annotations: bool


# It outlasts an edit of the file, and is all that a loaded function has.
_sources: dict[CodeType, Source] = {}


def source_of(function: FunctionType) -> Source | None:
    """None if Python has kept no source, or if what it has is no longer this function's."""
    code = function.__code__
    if code not in _sources:
        wanted = _without_place(code)
        for source in (each for found in _modules(function) for each in _candidates(code, *found)):
            with suppress(SyntaxError):
                if _without_place(compiled(source)) == wanted:
                    _sources[code] = source
                    break
    return _sources.get(code)


def compiled(source: Source) -> CodeType:
    """The function's code. Nothing is run, so its defaults and annotations are not evaluated."""
    with warnings.catch_warnings(action="ignore"):
        (statement,) = ast.parse(f"({source.text})" if source.text.startswith("lambda") else source.text).body
        module = ast.parse(f"def enclosing({', '.join(source.enclosed)}): pass")
        (enclosing,) = module.body
        assert isinstance(enclosing, ast.FunctionDef)
        enclosing.body = [statement]
        if isinstance(statement, ast.FunctionDef) and statement.name not in source.enclosed:
            enclosing.body.insert(0, ast.Global([statement.name]))
        module.body += [ast.Import([ast.alias(name)]) for name in source.imported]
        flags = _LAZY_ANNOTATIONS * source.lazy_annotations
        code = compile(
            ast.fix_missing_locations(module), "<saved workflow>", "exec", flags, dont_inherit=True
        )
    # Any lambda among its defaults comes before it.
    code = _inner(_inner(code)[0])[-1]
    _sources[code] = source
    return code


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions and comprehensions inside it."""
    yield code
    for each in _inner(code):
        yield from nested_code(each)


def _inner(code: CodeType) -> list[CodeType]:
    return [each for each in code.co_consts if isinstance(each, CodeType)]


def _modules(function: FunctionType) -> Iterator[tuple[str, ast.Module]]:
    """The files or notebook cells that may define it."""
    texts = []
    with suppress(OSError):
        texts.append("".join(inspect.findsource(function)[0]))
    if function.__code__.co_filename.startswith("<timed "):
        # IPython keeps what `%time` ran only in its history, as the last argument of a call.
        for call in reversed(_MAGIC.findall("\n".join(function.__globals__.get("In", [])))):
            with suppress(SyntaxError, ValueError):
                timed = ast.literal_eval(call)[-1]
                texts += dict.fromkeys([timed, _IPYTHON_LINE.sub(r"\1pass", timed)])
    for text in texts:
        try:
            with warnings.catch_warnings(action="ignore"):
                module = ast.parse(text)
        except (SyntaxError, ValueError):
            continue
        yield text, module


def _candidates(code: CodeType, text: str, module: ast.Module) -> Iterator[Source]:
    """The module's functions of that name, the likeliest first."""
    starts = {(line, column) for line, _, column, end in code.co_positions() if end}

    def distance(node: ast.Lambda | ast.FunctionDef) -> tuple[int, bool]:
        places = ((each.lineno, each.col_offset) for each in ast.walk(node) if isinstance(each, ast.expr))
        return abs(node.lineno - code.co_firstlineno), starts.isdisjoint(places)

    found = [
        (node, statement)
        for statement in module.body
        for node in ast.walk(statement)
        if isinstance(node, ast.Lambda | ast.FunctionDef)
        and getattr(node, "name", "<lambda>") == code.co_name
    ]
    for node, statement in sorted(found, key=lambda pair: distance(pair[0])):
        names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
        # IPython compiles each statement of a cell on its own.
        for compiled_with in (module, statement):
            yield Source(
                ast.get_source_segment(text, node) or "",
                code.co_freevars,
                tuple(sorted(names.intersection(_imported_names(compiled_with)))),
                bool(code.co_flags & _LAZY_ANNOTATIONS),
            )


def _imported_names(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif not isinstance(node, ast.expr | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        for child in ast.iter_child_nodes(node):
            yield from _imported_names(child)


def _without_place(code: CodeType) -> CodeType:
    """Code that equals any other with the same instructions, wherever they were written."""
    constants = (_without_place(each) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(
        co_firstlineno=1,
        co_linetable=b"",
        co_flags=code.co_flags & _CALLING_FLAGS,
        co_consts=tuple(constants),
    )
