"""The operators of a workflow. Apply one with `columns >> op`."""

from headrace.ops.buckets import Bucketize, HashBucket, HashedCross
from headrace.ops.categorify import Categorify
from headrace.ops.custom import FittedTensorOp, TensorOp
from headrace.ops.embedding_sizes import get_embedding_sizes
from headrace.ops.fill import FillMedian, FillMissing
from headrace.ops.filters import Dropna, Filter
from headrace.ops.frame_ops import FrameOp, GroupedFrameOp
from headrace.ops.functions import Derive, LambdaOp
from headrace.ops.groupby import Groupby
from headrace.ops.join_external import JoinExternal
from headrace.ops.join_groupby import JoinGroupby
from headrace.ops.lag import DifferenceLag
from headrace.ops.lists import ListSlice
from headrace.ops.metadata import (
    AddMetadata,
    AddProperties,
    AddTags,
    DropLowCardinality,
    Rename,
    TagAsItemFeatures,
    TagAsItemID,
    TagAsUserFeatures,
    TagAsUserID,
)
from headrace.ops.normalize import Normalize
from headrace.ops.numeric import Clip, LogOp
from headrace.ops.profiles import DataStats, ValueCount
from headrace.ops.quantile_bins import QuantileBins
from headrace.ops.ranges import NormalizeMinMax, ReduceDtypeSize
from headrace.ops.similarity import ColumnSimilarity
from headrace.ops.target_encoding import TargetEncoding
from headrace.ops.temporal import History, JoinAsOf, Rolling, SinceLast
from headrace.ops.vectors import AsVector

__all__ = [
    "AddMetadata",
    "AddProperties",
    "AddTags",
    "AsVector",
    "Bucketize",
    "Categorify",
    "Clip",
    "ColumnSimilarity",
    "DataStats",
    "Derive",
    "DifferenceLag",
    "DropLowCardinality",
    "Dropna",
    "FillMedian",
    "FillMissing",
    "Filter",
    "FittedTensorOp",
    "FrameOp",
    "Groupby",
    "GroupedFrameOp",
    "HashBucket",
    "HashedCross",
    "History",
    "JoinAsOf",
    "JoinExternal",
    "JoinGroupby",
    "LambdaOp",
    "ListSlice",
    "LogOp",
    "Normalize",
    "NormalizeMinMax",
    "QuantileBins",
    "ReduceDtypeSize",
    "Rename",
    "Rolling",
    "SinceLast",
    "TagAsItemFeatures",
    "TagAsItemID",
    "TagAsUserFeatures",
    "TagAsUserID",
    "TargetEncoding",
    "TensorOp",
    "ValueCount",
    "get_embedding_sizes",
]
