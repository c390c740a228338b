"""Out-of-fold target encoding for the columns with many ids, and for pairs of them.

An embedding learns a rare id slowly, and the product of two short vectors cannot remember that one user chose
one item before. A mean of the target over the other training rows of that id or pair says both at once.
"""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace import ops
from headrace.ops.graph import Node
from headrace.recipes.roles import ColumnRole, Role
from headrace.schema import is_list_type

RATE = "target_rate"
"""The tag of these features."""

# Fewer rows show too little of any id. With more, the statistics of the pairs would outgrow the model.
MIN_ROWS, MAX_ROWS = 20_000, 2_000_000
MANY_IDS = 64

_MAX_SINGLES, _MAX_PAIRS, _MAX_PAIRED_COLUMNS = 6, 4, 12
# With many folds, a model that knows an id's overall rate can work a row's label out from its fold's.
_FOLDS = 3
# It is small, so that a single earlier row shows. The model learns how far to trust the result.
_SMOOTHING = 2.0
# A pair with hardly more values than one of its columns says nothing that this column does not.
_MIN_GROWTH = 1.1

Codes = NDArray[np.int64]
Floats = NDArray[np.float64]


def rate_nodes(
    roles: Sequence[ColumnRole], sample: pa.Table, rows: int, *, singles: bool = True
) -> list[Node]:
    """The features for `rows` rows like `sample`. Encode the training rows with `Workflow.fit_transform`.

    Without `singles` there are only pairs. That suits sampled negatives, of which every user has a fixed
    share, so that the other rows of a user would give a row's label away.
    """
    targets = [each.name for each in roles if each.role in (Role.LABEL, Role.REGRESSION)]
    if not MIN_ROWS <= rows <= MAX_ROWS:
        return []
    ids = [each.name for each in roles if each.role == Role.CATEGORICAL and not is_list_type(each.dtype)]
    codes = {name: each for name in ids if (each := _codes(sample[name])).max() >= MANY_IDS}
    if not codes:
        return []
    residuals = _centred(sample[targets[0]])
    rates = {name: _leave_one_out(each, residuals) for name, each in codes.items()}
    by_strength = sorted(codes, key=lambda name: -abs(_strength(rates[name], residuals)))
    keys = [[name] for name in by_strength[: _MAX_SINGLES * singles]] + _best_pairs(codes, rates, residuals)

    nodes, taken = [], {each.name for each in roles}
    for key in keys:
        names = [unused_name(f"{'_'.join(key)}_{target}_rate", taken) for target in targets]
        encoding = ops.TargetEncoding(targets, kfold=_FOLDS, p_smooth=_SMOOTHING, out_col=names)
        nodes.append([key] >> encoding >> ops.Normalize() >> ops.AddTags([RATE]))
    return nodes


def unused_name(name: str, taken: set[str]) -> str:
    """`name`, lengthened until it is not among `taken`, to which it is added."""
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _best_pairs(codes: dict[str, Codes], rates: dict[str, Floats], residuals: Floats) -> list[list[str]]:
    """Those whose rates say the most about what their two columns' own rates leave unexplained."""
    strengths = {}
    for pair in combinations(sorted(codes, key=lambda name: -codes[name].max())[:_MAX_PAIRED_COLUMNS], 2):
        first, second = (codes[name] for name in pair)
        both = np.unique(first * len(second) + second, return_inverse=True)[1]
        if both.max() >= _MIN_GROWTH * first.max():
            own = np.stack([rates[name] for name in pair], axis=1)
            left = residuals - own @ np.linalg.lstsq(own, residuals)[0]
            strengths[pair] = _strength(_leave_one_out(both, left), left)
    return [list(pair) for pair in sorted(strengths, key=lambda pair: -strengths[pair])[:_MAX_PAIRS]]


def _codes(column: pa.ChunkedArray) -> Codes:
    """A number from 0 for each distinct value, null included."""
    values = column.combine_chunks()
    values = values.storage if isinstance(values, pa.ExtensionArray) else values
    indices = values.dictionary_encode().indices.cast(pa.int64()).fill_null(-1)
    return np.unique(indices.to_numpy(), return_inverse=True)[1]


def _centred(target: pa.ChunkedArray) -> Floats:
    """A null target is taken as the mean."""
    values = target.cast(pa.float64(), safe=False).to_numpy()
    known = values[~np.isnan(values)]
    centred: Floats = np.nan_to_num(values - known.sum() / max(1, len(known)))
    return centred


def _leave_one_out(codes: Codes, values: Floats) -> Floats:
    """For each row, the smoothed mean of the other rows that have its code."""
    sums, counts = np.bincount(codes, values), np.bincount(codes)
    return (sums[codes] - values) / (counts[codes] - 1 + _SMOOTHING)


def _strength(feature: Floats, values: Floats) -> float:
    """Their correlation, times a factor that is the same for all features."""
    return float(feature @ values / (np.linalg.norm(feature) or 1))
