"""Made-up purchases and their catalogue, for the demo and the tests."""

import numpy as np
import pyarrow as pa

_DEPARTMENTS = ("books", "garden", "kitchen", "music", "sport", "toys")
_ITEMS_PER_DEPARTMENT, _NEW_PER_DEPARTMENT = 40, 4
_LOYALTY, _MEAN_PURCHASES = 0.9, 10


def shop(users: int, *, seed: int) -> tuple[pa.Table, pa.Table]:
    """Purchases, of which each user makes most in one department, and a row for each item.

    The last few items of each department are `new`, and nobody has bought them.
    """
    random = np.random.default_rng(seed)
    department, number = np.divmod(
        np.arange(len(_DEPARTMENTS) * _ITEMS_PER_DEPARTMENT), _ITEMS_PER_DEPARTMENT
    )
    names = np.array([f"{_DEPARTMENTS[each]}-{n}" for each, n in zip(department, number, strict=True)])
    on_sale = _ITEMS_PER_DEPARTMENT - _NEW_PER_DEPARTMENT
    items = {
        "item_id": names,
        "department": np.take(_DEPARTMENTS, department),
        "price": random.uniform(5, 60, len(names)).round(2),
        "new": number >= on_sale,
    }
    buyer = np.repeat(np.arange(users), 2 + random.poisson(_MEAN_PURCHASES - 2, users))
    is_loyal = random.random(len(buyer)) < _LOYALTY
    bought_in = np.where(is_loyal, buyer, random.integers(2**20, size=len(buyer))) % len(_DEPARTMENTS)
    bought = bought_in * _ITEMS_PER_DEPARTMENT + (on_sale * random.random(len(buyer)) ** 1.5).astype(int)
    time = np.datetime64("2024-01-01", "s") + random.integers(90 * 86_400, size=len(buyer))
    events = pa.table({"user_id": buyer, "item_id": names[bought], "time": time})
    return events.sort_by("time"), pa.table(items)
