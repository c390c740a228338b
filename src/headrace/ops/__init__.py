"""The operators of a workflow. Apply one with `columns >> op`."""

from headrace.ops.categorify import Categorify
from headrace.ops.fill import FillMissing
from headrace.ops.metadata import AddTags
from headrace.ops.normalize import Normalize
from headrace.ops.numeric import Clip, LogOp

__all__ = ["AddTags", "Categorify", "Clip", "FillMissing", "LogOp", "Normalize"]
