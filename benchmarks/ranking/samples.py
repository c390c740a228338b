"""Public logs as events of a `user` and an `item`, and as labelled rows with sampled negatives."""

from pathlib import Path

import numpy as np
import pandas as pd


def check_ins(folder: Path) -> pd.DataFrame:
    return pd.read_parquet(folder / "gowalla" / "train.parquet")


def purchases(folder: Path) -> pd.DataFrame:
    names = {"household_id": "user", "product_id": "item", "transaction_timestamp": "time"}
    path = folder / "complete-journey" / "transactions.parquet"
    return pd.read_parquet(path, columns=[*names, "store_id"]).rename(columns=names)


def ratings(folder: Path) -> pd.DataFrame:
    names = ["user", "item", "rating", "time"]
    return pd.read_csv(folder / "ml-100k" / "ml-100k.inter", sep="\t", header=0, names=names)


def reviews(folder: Path) -> pd.DataFrame:
    """Amazon Beauty has no times, so `time` counts a user's reviews back from the last, which is 0."""
    lines = [line.split() for line in (folder / "amazon-beauty" / "Beauty.txt").read_text().splitlines()]
    events = [
        (int(user), int(item), place + 1 - len(items))
        for user, *items in lines
        for place, item in enumerate(items)
    ]
    return pd.DataFrame(events, columns=["user", "item", "time"])


def of_some_users(events: pd.DataFrame, count: int) -> pd.DataFrame:
    return events[events.user.isin(events.user.drop_duplicates().sample(count, random_state=0))]


def with_negatives(events: pd.DataFrame, count: int, items: pd.Series) -> pd.DataFrame:
    """The events with a `label` of 1, and `count` copies of each with 0 and an item drawn from `items`."""
    copies = pd.concat([events] * count)
    copies["item"] = np.random.default_rng(0).choice(items.to_numpy(), len(copies))
    return pd.concat([events.assign(label=1), copies.assign(label=0)], ignore_index=True)
