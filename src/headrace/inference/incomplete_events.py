"""Leaves out the events without an item or a time, for next-item models that release 0.1 trained.

Its `headrace train next-item` trained without such events, but saved a workflow that drops only those
without a session. They are dropped here from the raw rows, and not by changing that workflow, so that the
workflow keeps its digest and unfinished jobs resume.
"""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from headrace import ops
from headrace.dataset import LazyTable
from headrace.dataset.recounted import RowChange
from headrace.ops.expressions import Expression, col
from headrace.ops.graph import Apply, Join, Select
from headrace.schema import Tags
from headrace.table import Table
from headrace.workflow import Workflow, fitted_graph_of


def complete_arrays(
    names: Sequence[str], arrays: dict[str, pa.Array], rows: int
) -> tuple[dict[str, pa.Array], int]:
    """A frame's columns and its number of rows, less the events without a value in one of `names`."""
    for name in names:
        values = arrays.get(name)
        if values is not None and (values.null_count or pa.types.is_floating(values.type)):
            is_present = pc.invert(pc.is_null(values, nan_is_null=True))
            arrays = {own: array.filter(is_present) for own, array in arrays.items()}
            rows = len(arrays[name])
    return arrays, rows


def complete_rows(workflow: Workflow, raw: LazyTable) -> LazyTable:
    """`raw` less the events that the model's training left out. Under torchrun every rank calls it."""
    names = [name for name in unfiltered_columns(workflow) if name in raw.schema]
    if not names:
        return raw
    dropna = ops.Dropna()

    def needs(wanted: Sequence[str]) -> list[str]:
        return list(dict.fromkeys([*names, *wanted]))

    def compute(table: Table, wanted: Sequence[str]) -> Table:
        kept = dropna.repeats(table.select(names)).nonzero().view(-1)
        return Table({name: table[name].take(kept) for name in wanted}, len(kept), table.device)

    change = RowChange(
        "complete events",
        raw.schema,
        names,
        lambda table: dropna.repeats(table.select(names)),
        needs,
        compute,
    )
    complete = raw.change_rows(change).made_from(raw, change.label)
    return raw if complete.num_rows == raw.num_rows else complete


def unfiltered_columns(workflow: Workflow) -> list[str]:
    """The item and the times if that command made the workflow, which only its shape tells. Else none."""
    match fitted_graph_of(workflow).graph:
        case Apply(
            Apply(
                Apply(
                    Join(
                        (
                            Apply(Select(None, (str(session),)), ops.AddTags()),
                            Apply(
                                Apply(Select(None, (str(item),)), ops.Categorify()),
                                ops.TagAsItemID(tags=tags),
                            ),
                            *_,
                        )
                    ),
                    ops.Filter(f=Expression() as keeps),
                ),
                ops.Groupby(sort_cols=times),
            ),
            ops.Rename(),
        ) if Tags.SEQUENCE in tags and repr(keeps) == repr(col(session).is_not_null()):
            return [item, *(times or ())]
    return []
