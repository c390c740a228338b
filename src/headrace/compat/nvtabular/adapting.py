"""A script's graph as Headrace runs it. NVTabular lets things pass that Headrace's own graphs refuse."""

import warnings
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from headrace import ops
from headrace.compat.merlin.dag import ALL, PendingOperator
from headrace.compat.merlin.schema import overridden
from headrace.compat.nvtabular.user_code import UserCode, annotated, refuse_saved_statistics
from headrace.dataset import LazyTable
from headrace.ops.graph import Apply, Join, Node, Select
from headrace.schema import Schema
from headrace.table.dtypes import is_text
from headrace.workflow.graph_edits import rewritten_nodes
from headrace.workflow.plan import Resolution

_BY_COLUMN: dict[type, tuple[str, ...]] = {
    ops.Bucketize: ("boundaries",),
    ops.Categorify: ("freq_threshold", "max_size", "num_buckets", "vocabs"),
    ops.Groupby: ("aggs",),
    ops.HashBucket: ("num_buckets",),
}


def adapted(graph: Node, table: LazyTable, *, may_fit: bool) -> dict[Node, Node]:
    """What takes the place of each node, for these rows."""
    schema, code = table.schema, UserCode(table, may_fit)

    def change(node: Node, original: Node) -> Node:
        if isinstance(node, Select) and node.choices == (ALL,):
            return replace(node, choices=tuple(names_at(node.parent, schema)))
        if isinstance(node, Join):
            return _later_branches_winning(node, schema)
        if not isinstance(node, Apply):
            return node
        refuse_saved_statistics(node)
        if isinstance(node.op, PendingOperator):
            return code.of_operator(node)
        if isinstance(node.op, ops.LambdaOp):
            return code.of_lambda(node)
        if isinstance(node.op, ops.FillMissing):
            return _filling_text_too(node, schema)
        return with_known_settings(node, schema, warn=True)

    return rewritten_nodes(graph, change)


def names_at(node: Node | None, schema: Schema) -> list[str]:
    return (
        schema.names if node is None else [value.name for value in Resolution(node, schema).values_at(node)]
    )


def with_known_settings(node: Apply[Any], schema: Schema, *, warn: bool) -> Node:
    """The op without its settings for columns that it does not get."""
    op, changes = node.op, {}
    for argument in _BY_COLUMN.get(type(op), ()):
        if not isinstance(given := getattr(op, argument), dict):
            continue
        groups = Resolution(node.parent, schema).groups_at(node.parent)
        known = {value.name for group in groups for value in group}
        known |= {getattr(op, "name_sep", "_").join(value.name for value in group) for group in groups}
        if strangers := [name for name in given if name not in known]:
            changes[argument] = {name: each for name, each in given.items() if name in known}
            if warn:
                warnings.warn(
                    f"{type(op).__name__}'s {argument} names {_listed(strangers)}, which it is not given. "
                    "As in NVTabular, that has no effect.",
                    stacklevel=2,
                )
    return replace(node, op=replace(op, **changes)) if changes else node


def _later_branches_winning(node: Join, schema: Schema) -> Node:
    """Of unlike columns with one name, NVTabular keeps the last, with the tags of all."""
    resolved = Resolution(node, schema)
    values = resolved.values_at(node)
    if len({value.name for value in values}) == len(values):
        return node
    last = {value.name: value for branch in node.branches for value in resolved.values_at(branch)}
    tags: dict[str, set[str]] = {}
    branches, lost = [], dict[str, None]()
    for branch in node.branches:
        own = resolved.values_at(branch)
        losing = [value.name for value in own if value.original is not last[value.name].original]
        tags |= {value.name: overridden(tags.get(value.name, ()), value.schema.tags) for value in own}
        branches.append(branch - losing if losing else branch)
        lost |= dict.fromkeys(losing)
    warnings.warn(
        f"Several branches give a column {_listed(lost)}, computed in different ways. As in NVTabular, the "
        "last one is kept. Drop the others with `- [name]`, or rename them.",
        stacklevel=2,
    )
    joined = Join(tuple(branches))
    inheriting = [replace(last[name].schema, tags=frozenset(tags[name]), properties={}) for name in lost]
    return Join((joined, annotated(joined, inheriting)))


def _filling_text_too(node: Apply[ops.FillMissing], schema: Schema) -> Node:
    """A number goes into a column of text as its digits."""
    values, op = Resolution(node.parent, schema).values_at(node.parent), node.op
    text = [value.name for value in values if is_text(value.schema.value_dtype)]
    if isinstance(op.fill_val, str) or not text:
        return node
    as_text = replace(op, fill_val=str(op.fill_val))
    filled = Join(tuple(node.parent[each.name] >> (as_text if each.name in text else op) for each in values))
    groups = [
        [value.name for value in group] for group in Resolution(node.parent, schema).groups_at(node.parent)
    ]
    return filled[groups] + (filled - [each.name for each in values])


def _listed(names: Collection[str]) -> str:
    return ", ".join(map(repr, names))
