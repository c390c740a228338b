"""The table of users of a retrieval or next-item run, whose columns become the context of each history.

It is encoded once, and a workflow looks its rows up after it has grouped the events. So the lookup costs one
row for each history, and the workflow gains no statistics.
"""

import operator
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import reduce

import pyarrow.compute as pc

from headrace import ops
from headrace.dataset import Dataset
from headrace.errors import HeadraceError
from headrace.ops.graph import Node, as_node
from headrace.ops.vocabulary import IdLayout
from headrace.recipes.arguments import option
from headrace.recipes.distinct_keys import first_rows, rows_with_keys
from headrace.recipes.features import SAMPLE_ROWS, encoded
from headrace.recipes.item_table import ItemTableOptions
from headrace.recipes.joined_table import JoinedTable
from headrace.recipes.reading import Data, Reader
from headrace.recipes.roles import ColumnRole, Role
from headrace.runtime.device import CPU
from headrace.schema import ColumnSchema, Tags, is_list_type
from headrace.workflow import Workflow


def open_users(reader: Reader, users: Data, key: ColumnSchema, taken: Collection[str]) -> JoinedTable | None:
    """The table, if one is given. `taken` has the names that its features must not have."""
    raw = ItemTableOptions(users, (), (), of_each="user").open(reader, key)
    return None if raw is None else JoinedTable.beside(raw, taken, "user")


@dataclass(frozen=True)
class UserContext:
    """Encoded `rows` of users by their raw `key`. `vectors` has the length of each column of vectors."""

    rows: Dataset
    key: str
    vectors: Mapping[str, int]
    roles: list[ColumnRole]

    @classmethod
    def of(cls, table: JoinedTable, given: Mapping[str, Role], training: Dataset) -> "UserContext":
        """Only the users of `training` are fitted on: a value that none of them has could never be learnt."""
        key = table.raw.item
        table.check_covers(training)
        node, roles, _ = table.joined(given, CPU)
        if node is None:
            raise HeadraceError(
                f"{table.raw.origin} has no column to learn from beside {key!r}. Leave out {option('users')}."
            )
        keys = table.raw.rows.select([key])
        rows = Workflow(node + key).transform(Dataset(keys, device=CPU)).to_arrow()
        active = first_rows(training.select([key]), key)[key]
        fitted_on = rows.filter(rows_with_keys(rows[key], active).numpy() >= 0)
        sample = fitted_on.slice(0, SAMPLE_ROWS)
        vectors = {
            each.name: pc.max(pc.list_value_length(rows[each.name])).as_py() or 1
            for each in roles
            if each.role == Role.CONTINUOUS and is_list_type(each.dtype)
        }
        nodes = encoded([each for each in roles if each.name not in vectors], sample, len(fitted_on))
        workflow = Workflow(reduce(operator.add, nodes, as_node([key, *vectors])))
        workflow.fit(Dataset(fitted_on, device=CPU))
        return cls(workflow.transform(Dataset(rows, device=CPU)), key, vectors, roles)

    @property
    def names(self) -> list[str]:
        return self.rows.schema.excluding_by_name(self.key).names

    def added_to(self, histories: Node) -> Node:
        """`histories`, which has the raw key, and the features. An unlisted user has them as missing."""
        joined = histories[self.key] >> ops.JoinExternal(self.rows, on=self.key)
        ids = [each.name for each in self.rows.schema if each.cardinality and not each.is_list]
        nodes = [joined[name] >> ops.AsVector(length) for name, length in self.vectors.items()]
        if ids:
            nodes.append(joined[ids] >> ops.FillMissing(IdLayout.standard(buckets=1).null_id))
        if others := [name for name in self.names if name not in (*ids, *self.vectors)]:
            nodes.append(joined[others])
        return histories + (reduce(operator.add, nodes) >> ops.AddTags([Tags.CONTEXT, Tags.USER]))
