"""The import of vocabularies from a workflow that Merlin saved, with warnings about what is not imported."""

import os
import warnings
from typing import Any

from headrace.io.merlin.categories import read_folder
from headrace.ops import Categorify, HashBucket, HashedCross
from headrace.ops.base import Op, StatefulOp
from headrace.ops.given_vocabularies import imported_vocabulary
from headrace.ops.graph import Apply, Node, in_order
from headrace.workflow.graph_text import op_text
from headrace.workflow.plan import IMPORTED, StateKey


def import_states(graph: Node, folder: str | os.PathLike[str]) -> dict[StateKey, Any]:
    states = {
        (IMPORTED, (name,)): imported_vocabulary(name, each) for name, each in read_folder(folder).items()
    }
    ops = {
        f"#{place} {op_text(node.op)}": node.op
        for place, node in enumerate(in_order(graph))
        if isinstance(node, Apply)
    }
    if hashing := [name for name, op in ops.items() if _hashes(op)]:
        warnings.warn(
            "Hashed buckets cannot be imported, because Merlin's hash differs by device: "
            f"{', '.join(hashing)}. Values in a vocabulary keep their ids, but hashed ones land in other "
            "buckets. Retrain the embeddings of those buckets.",
            stacklevel=3,
        )
    if unfitted := [
        name for name, op in ops.items() if isinstance(op, StatefulOp) and not isinstance(op, Categorify)
    ]:
        warnings.warn(
            f"These statistics are in Merlin's pickle, and still need fitting: {', '.join(unfitted)}. "
            "Call workflow.fit(dataset), which keeps the imported ids.",
            stacklevel=3,
        )
    return dict(states.items())


def _hashes(op: Op) -> bool:
    if isinstance(op, Categorify):
        buckets = op.num_buckets.values() if isinstance(op.num_buckets, dict) else [op.num_buckets]
        return any(count not in (None, 1) for count in buckets)
    return isinstance(op, HashBucket | HashedCross)
