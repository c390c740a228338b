"""A tiny log, day by day, and a small model of each family trained on its first day."""

from functools import cache

import numpy as np
import pyarrow as pa

import headrace as hr

DAY = 86_400
FIRST_SECOND = 1_700_006_400  # A midnight.
TASTES, ITEMS_PER_TASTE = 4, 6


def day(number, rows=480, users=range(40)):
    """Each user keeps to the items of one taste. Each day adds an item to every taste, and prices rise."""
    random = np.random.default_rng(number)
    user = random.choice(users, rows)
    place = random.integers(0, ITEMS_PER_TASTE + number, rows)
    seconds = np.sort(random.integers(0, DAY, rows)) + number * DAY + FIRST_SECOND
    return pa.table(
        {
            "user": [f"u{each}" for each in user],
            "item": [f"{'abcd'[who % TASTES]}{each}" for who, each in zip(user, place, strict=True)],
            "time": pa.array(seconds, pa.timestamp("s")),
            "price": np.round(random.random(rows) + number, 2),
            "click": (place % 2).astype(np.int8),
            "stars": random.integers(1, 6, rows),
        }
    )


def days(*numbers):
    return pa.concat_tables(map(day, numbers))


EVENTS = {"item": "item", "time": "time"}
RANKING = {"ignore": ["time", "stars"], "epochs": 6, "learning_rate": 0.02, "search": False}
RECIPES = {
    "ranking": (hr.train_ranking, {"label": "click", **RANKING}),
    "multi-task": (hr.train_ranking, {"label": "click", "regression": "stars", **RANKING, "ignore": "time"}),
    "next-item": (hr.train_next_item, {"session": "user", **EVENTS, "width": 16, "epochs": 8}),
    "two-tower": (hr.train_retrieval, {"user": "user", **EVENTS, "width": 16, "epochs": 4}),
    "popularity": (hr.train_retrieval, {"user": "user", **EVENTS, "model": "popularity"}),
    "item-knn": (hr.train_retrieval, {"user": "user", **EVENTS, "model": "item-knn", "weight": "stars"}),
    "ease": (hr.train_retrieval, {"user": "user", **EVENTS, "model": "ease"}),
}


def train(kind, rows, device="cpu", **changes):
    recipe, arguments = RECIPES[kind]
    return recipe(rows, device=device, **arguments | changes)


@cache
def trained(kind, device):
    return train(kind, day(0), device)
