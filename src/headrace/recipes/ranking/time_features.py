"""The features that a ranking run makes of each row's past: counts, rates, recency and the user's history.

They look at the first target. A row that lacks it, as one that is being scored does, is in nobody's past.
"""

import math
import operator
from collections.abc import Sequence
from functools import reduce

import pyarrow as pa

from headrace import ops
from headrace.models.ranking.mmoe import Targets
from headrace.ops.graph import Node, as_node
from headrace.recipes.ranking.columns import RankingKeys

HISTORY_LENGTH = 20

# The short window follows trends, and the long one has enough events for rare keys.
_SHARES_OF_SPAN = (1 / 32, 1 / 4)
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_ROUND_WINDOWS = (
    *("1s", "3s", "10s", "30s", "1m", "3m", "10m", "30m", "1h", "3h", "6h", "12h"),
    *("1d", "3d", "7d", "14d", "30d", "60d", "90d", "180d", "365d", "730d"),
)
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def windows_for(span: float, dtype: pa.DataType) -> list[str] | list[float]:
    """Round windows for training rows whose times, as a column of `dtype` stores them, lie `span` apart.

    >>> windows_for(300, pa.date32()), windows_for(1000, pa.int64())
    (['7d', '90d'], [30, 200])
    """
    lengths = [span * share for share in _SHARES_OF_SPAN]
    if pa.types.is_timestamp(dtype):
        return _nearest([each / _TICKS_PER_SECOND[dtype.unit] for each in lengths], _ROUND_WINDOWS)
    if pa.types.is_date(dtype):
        seconds = _SECONDS["d"] if dtype == pa.date32() else 1 / 1000
        return _nearest([each * seconds for each in lengths], [w for w in _ROUND_WINDOWS if w[-1] == "d"])
    rounded = [float(f"{each:.0e}") or 1 for each in lengths]
    whole = [max(1, round(each)) if each >= 1 or pa.types.is_integer(dtype) else each for each in rounded]
    return list(dict.fromkeys(whole))


def time_features(
    keys: RankingKeys,
    targets: Targets,
    windows: Sequence[str | float],
    item_ids: Node | None,
    *,
    has_negatives: bool,
    keep_all: bool,
) -> Node:
    """For the user, the item and their pair, as far as `keys` has them. `item_ids` is the encoded item."""
    assert keys.time is not None
    target, time, ids = targets.names[0], keys.time, [name for name in (keys.user, keys.item) if name]
    # Among the log's own rows the label is always 1, and a sum of other numbers may have any sign.
    aggs = ["count", *["mean"] * (not has_negatives), *["decayed"] * bool(targets.labels)]
    nodes = []
    for by in [[name] for name in ids] + [ids] * (len(ids) == 2):
        rolled = [target] >> ops.Rolling(
            by, time, windows=windows, aggs=aggs, where=target if has_negatives else None, keep_all=keep_all
        )
        means = [f"{'_'.join(by)}_{target}_mean_{window}" for window in windows if "mean" in aggs]
        since = as_node(ops.SinceLast(by, time, where=target, keep_all=keep_all))
        nodes.append(((rolled - means) + since) >> ops.LogOp() >> ops.Normalize())
        nodes += [rolled[means] >> ops.Normalize()] if means else []
    if keys.user is not None and item_ids is not None:
        nodes.append(
            item_ids >> ops.History(keys.user, time, length=HISTORY_LENGTH, where=target, keep_all=keep_all)
        )
    return reduce(operator.add, nodes)


def _nearest(seconds: Sequence[float], windows: Sequence[str]) -> list[str]:
    def distance(window: str, wanted: float) -> float:
        return abs(math.log(int(window[:-1]) * _SECONDS[window[-1]] / max(wanted, 1)))

    return list(dict.fromkeys(min(windows, key=lambda each: distance(each, wanted)) for wanted in seconds))
