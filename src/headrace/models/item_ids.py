"""A workflow's items: from their original values to a model's ids, and back."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.errors import HeadraceError
from headrace.ops import Categorify
from headrace.ops.counts import keys_of
from headrace.ops.ids import ids_of_values
from headrace.ops.vocabulary import Vocabulary
from headrace.runtime.device import CPU
from headrace.table import Flat, Numbers
from headrace.table.arrow import from_arrow, to_arrow
from headrace.table.dtypes import is_fixed_bytes
from headrace.table.keys import key_type
from headrace.workflow import Workflow
from headrace.workflow.input_types import ids_in_type
from headrace.workflow.workflow import fitted_graph_of, with_states


class ItemIds:
    """The vocabulary behind the workflow's output `column`. It never changes, so threads may share it.

    Attributes:
        name: The column of the original values.
        dtype: Their type.
        first_id: Lower ids are reserved.
    """

    def __init__(self, workflow: Workflow, column: str) -> None:
        value = fitted_graph_of(workflow).plan_for(workflow.input_schema).outputs[column].origin
        step = value.step
        if step is None or not isinstance(step.op, Categorify) or len(step.state.dtypes) > 1:
            raise HeadraceError(
                f"The items in {column!r} are not one column encoded by Categorify, so their original ids "
                "are unknown. Encode them with ops.Categorify() in the workflow."
            )
        self._fitted, self._op, self._key = fitted_graph_of(workflow), step.op, step.key
        self._vocabulary: Vocabulary = step.state
        self._layout = step.op.id_layout(step.state)
        self.name, self.first_id = value.name, self._layout.first_id
        self.dtype: pa.DataType = step.input_schema[value.name].value_dtype

    def __len__(self) -> int:
        return len(self._vocabulary)

    def ids_of(self, items: pa.Array | pa.ChunkedArray) -> Tensor:
        """On the CPU. An unknown or null item gets a reserved id."""
        values = from_arrow(items, CPU).expanded()
        assert isinstance(values, Flat)
        ids = ids_of_values(self._vocabulary, self._layout, pa.int32(), values)
        assert isinstance(ids, Numbers)
        return ids.values

    def items_of(self, ids: Tensor) -> pa.Array:
        """None of the ids may be reserved."""
        return self.items_at((ids.long() - self.first_id).cpu().numpy())

    def items_at(self, places: NDArray[np.int64]) -> pa.Array:
        """Those whose ids are `first_id` more than these."""
        if isinstance(self._keys, np.ndarray):
            return pa.Array.from_buffers(self.dtype, len(places), [None, pa.py_buffer(self._keys[places])])
        if self._keys is not None:
            items = self._keys.take(places)
        else:
            (items,) = self._vocabulary.keys_at(places)
        whole = items.combine_chunks() if isinstance(items, pa.ChunkedArray) else items
        return whole if whole.type == self.dtype else whole.cast(self.dtype)

    @cached_property
    def _keys(self) -> NDArray[np.int64] | pa.Array | None:
        """All the items, if NumPy or Arrow can read the vocabulary's own memory."""
        entries = self._vocabulary.entries
        if not self._vocabulary.is_in_memory or entries.device != CPU:
            return None
        (keys,) = keys_of(entries)
        if isinstance(keys, Numbers) and keys.dtype == self.dtype == pa.int64():
            return keys.values.numpy()
        return None if is_fixed_bytes(keys.dtype) else to_arrow(keys)

    def items(self) -> pa.Array:
        """All of them, in the order of their ids."""
        return self.items_of(torch.arange(len(self)) + self.first_id)

    def as_fitted(self, argument: str, given: Any) -> pa.Array:
        """The items that a caller gave as `argument`, in the fitted type. Null is what cannot be one."""
        dtype = key_type(self.dtype)
        try:
            parts = arrays_of_ids(argument, given)
            if any(pa.types.is_boolean(each.type) for each in parts) and not pa.types.is_boolean(dtype):
                raise ValueError("it holds true or false")
            converted = [ids_in_type(each, dtype) for each in parts]
        except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
            raise HeadraceError(
                f"{argument} must list values of {self.name!r}, which is {self.dtype}, but "
                f"{str(error).rstrip('.')}."
            ) from error
        return pa.concat_arrays(converted)

    def has_events(self, ids: Tensor) -> Tensor:
        """For each of these items' ids, whether the workflow was fitted on any of its events."""
        if not self._vocabulary.is_in_memory:
            return torch.ones_like(ids, dtype=torch.bool)
        return self._vocabulary.entries.tensor("count").cpu()[ids.long() - self.first_id] > 0

    def workflow_with(self, items: pa.Array | pa.ChunkedArray) -> Workflow:
        """A new workflow in which these distinct items have ids too. No id moves, and no count changes."""
        new = items.filter((self.ids_of(items) < self.first_id).numpy()).drop_null()
        if not len(new):
            return with_states(self._fitted, {})
        if self._key not in self._fitted.states or not self._op.can_extend(self._vocabulary):
            raise HeadraceError(
                f"The ids of {self.name!r} are fixed by Categorify's vocabs, so there is none for the new "
                f"item {new[0].as_py()!r}. List it there, and train again."
            )
        return with_states(self._fitted, {self._key: self._vocabulary.with_values(new)})


def arrays_of_ids(argument: str, given: Any) -> list[pa.Array]:
    """One id, or any collection of ids, as arrays end to end. There are several only if types are mixed."""
    if hasattr(given, "to_arrow"):
        given = given.to_arrow()
    if isinstance(given, pa.Table | dict) or hasattr(given, "columns"):
        raise HeadraceError(f"{argument} must list items, and not be a table. Give one of its columns.")
    if isinstance(given, Tensor):
        given = given.cpu().numpy()
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        given = [given]
    elif not hasattr(given, "__array__"):
        given = list(given)
    try:
        is_arrow = isinstance(given, pa.Array | pa.ChunkedArray)
        arrays = [given if is_arrow else pa.array(given, from_pandas=True)]
    except (pa.ArrowException, OverflowError):
        arrays = [pa.array([str(each) if _is_huge(each) else each], from_pandas=True) for each in given]
    arrays = [each.combine_chunks() if isinstance(each, pa.ChunkedArray) else each for each in arrays]
    if any(pa.types.is_nested(each.type) for each in arrays):
        raise HeadraceError(f"{argument} must be one flat list of items, which holds for all rows.")
    return arrays


def _is_huge(value: object) -> bool:
    """Arrow infers no type for an integer beyond 63 bits."""
    return isinstance(value, int) and not -(2**63) <= value < 2**63
