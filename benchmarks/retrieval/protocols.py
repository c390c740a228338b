"""The public data sets as training and test events, and metrics from lists of items by a plain loop."""

import math
import os
import statistics
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

GOWALLA = Path(os.environ.get("HEADRACE_TEST_DATA", "shared/data"), "gowalla")


@dataclass(frozen=True)
class Protocol:
    """Events of a `user` and an `item`, the command's further flags, and the figures to reach at `k`.

    With `candidates`, only those items are ranked.
    """

    train: pd.DataFrame
    test: pd.DataFrame
    k: int
    targets: dict[str, float]
    flags: list[str] = field(default_factory=list)
    items: pd.DataFrame | None = None
    candidates: list[int] | None = None


def gowalla(folder: Path) -> Protocol:
    train, test = (pd.read_parquet(folder / f"{part}.parquet") for part in ("train", "test"))
    return Protocol(train, test, 20, {"recall": 0.182, "ndcg": 0.152})


def later_ratings(folder: Path) -> Protocol:
    """The first 80% of MovieLens-100k's events train."""
    events = _ratings(folder)
    cut = len(events) * 4 // 5
    return Protocol(events[:cut], events[cut:], 10, {"ndcg": 0.177}, ["--time", "time"])


def cold_items(folder: Path, text_model: str | None) -> Protocol:
    """Films whose id divides by 10 have no training events, and are ranked among themselves."""
    events = _ratings(folder)
    items = pd.read_csv(
        folder / "ml-100k.item", sep="\t", header=0, names=["item", "title", "year", "genres"]
    )
    items = items.assign(year=pd.to_numeric(items.year, errors="coerce"), genres=items.genres.str.split())
    flags = ["--text", "title", "--text-model", text_model] if text_model else ["--ignore", "title"]
    is_cold, cold = events.item % 10 == 0, [each for each in items.item if each % 10 == 0]
    return Protocol(events[~is_cold], events[is_cold], 10, {"ndcg": 0.32}, flags, items, cold)


def measured(lists: dict[int, list[int]], test: pd.DataFrame, k: int) -> dict[str, float]:
    """Recall@k and NDCG@k over the users who have both a list and test events."""
    recalls, ndcgs = [], []
    for user, targets in test.groupby("user").item.agg(set).items():
        if user in lists:
            places = [place for place, item in enumerate(lists[user][:k]) if item in targets]
            recalls.append(len(places) / len(targets))
            ndcgs.append(_gain(places) / _gain(range(min(k, len(targets)))))
    return {"recall": statistics.fmean(recalls), "ndcg": statistics.fmean(ndcgs)}


def _gain(places: list[int] | range) -> float:
    return sum(1 / math.log2(place + 2) for place in places)


def _ratings(folder: Path) -> pd.DataFrame:
    names = ["user", "item", "rating", "time"]
    events = pd.read_csv(folder / "ml-100k.inter", sep="\t", header=0, names=names)
    return events.sort_values("time", kind="stable", ignore_index=True)
