"""A workflow's items: from their original values to a model's ids, and back."""

import pyarrow as pa
from torch import Tensor

from headrace.errors import HeadraceError
from headrace.ops import Categorify
from headrace.ops.ids import ids_of_values
from headrace.ops.vocabulary import Vocabulary
from headrace.runtime.device import CPU
from headrace.table import Flat, Numbers
from headrace.table.arrow import from_arrow
from headrace.workflow import Workflow
from headrace.workflow.workflow import fitted_graph_of


class Catalogue:
    """The vocabulary behind the workflow's output `column`."""

    def __init__(self, workflow: Workflow, column: str) -> None:
        value = fitted_graph_of(workflow).plan_for(workflow.input_schema).outputs[column].origin
        step = value.step
        if step is None or not isinstance(step.op, Categorify) or len(step.state.dtypes) > 1:
            raise HeadraceError(
                f"The items in {column!r} are not one column encoded by Categorify, so their original ids "
                "are unknown. Encode them with ops.Categorify() in the workflow."
            )
        self._vocabulary: Vocabulary = step.state
        self._layout = step.op.id_layout(step.state)
        self.first_id = self._layout.first_id
        """Lower ids are reserved."""
        self.dtype: pa.DataType = step.input_schema[value.name].value_dtype

    def __len__(self) -> int:
        return len(self._vocabulary)

    def ids_of(self, items: pa.ChunkedArray) -> Tensor:
        values = from_arrow(items, CPU).expanded()
        assert isinstance(values, Flat)
        ids = ids_of_values(self._vocabulary, self._layout, pa.int32(), values)
        assert isinstance(ids, Numbers)
        return ids.values

    def items_of(self, ids: Tensor) -> pa.Array:
        """None of the ids may be reserved."""
        (items,) = self._vocabulary.keys_at((ids.long() - self.first_id).cpu().numpy())
        whole = items.combine_chunks() if isinstance(items, pa.ChunkedArray) else items
        return whole.cast(self.dtype)
