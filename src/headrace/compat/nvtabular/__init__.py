"""NVTabular's interface over Headrace: `import headrace.compat.nvtabular as nvt`."""

from headrace.compat.merlin import io
from headrace.compat.merlin.dag import ColumnSelector
from headrace.compat.merlin.io import Dataset
from headrace.compat.merlin.schema import ColumnSchema, Schema
from headrace.compat.names import complete
from headrace.compat.nvtabular import ops, workflow
from headrace.compat.nvtabular.workflow import Workflow, WorkflowNode

__all__ = [
    "ColumnGroup",
    "ColumnSchema",
    "ColumnSelector",
    "Dataset",
    "Schema",
    "Workflow",
    "WorkflowNode",
    "io",
    "ops",
    "workflow",
]
__version__ = "23.08.00"
"""The release whose interface this is. Scripts choose their spellings by it."""

ColumnGroup = ColumnSelector

complete(__name__)
