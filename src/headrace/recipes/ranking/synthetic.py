"""Made-up click logs with known causes, for the demo and for tests."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

LABEL = "click"

_CATEGORIES = ("books", "garden", "games", "kitchen", "music", "shoes", "sport", "tools")
_PLATFORMS = ("android", "ios", "web")
_FIRST_USER_ID = 1_700_000_000_000_000_000
_ROWS_PER_USER = 100
_ROWS_PER_ITEM = 200


def click_logs(rows: int, *, seed: int = 0) -> tuple[pa.Table, NDArray[np.float64]]:
    """Raw rows, and the true probability of a click in each, which no model can beat.

    Users and items are long-tailed. Much of the signal is each user's taste for categories, which
    only a model of interactions can find.
    """
    random = np.random.default_rng(seed)
    users, items = rows // _ROWS_PER_USER + 10, rows // _ROWS_PER_ITEM + 10
    user, item = _long_tailed(random, users, rows), _long_tailed(random, items, rows)
    category = random.integers(len(_CATEGORIES), size=items)[item]
    platform = random.integers(len(_PLATFORMS), size=rows)
    log_price = random.normal(3, 0.8, items)[item] + random.normal(0, 0.4, rows)
    past_visits = np.floor(random.lognormal(1, 1.3, rows)).astype(np.int64)
    is_anonymous = random.random(rows) < 0.1

    taste = random.normal(0, 0.7, (users, 3)) @ random.normal(0, 1, (3, len(_CATEGORIES)))
    logit = (
        -1.6
        + random.normal(0, 0.5, users)[user]
        + random.normal(0, 0.5, items)[item]
        + taste[user, category]
        + np.array([0.0, 0.3, -0.3])[platform]
        - 0.3 * (log_price - 3) ** 2
        + np.where(is_anonymous, -0.3, 0.35 * np.log1p(past_visits))
    )
    probability = 1 / (1 + np.exp(-logit))
    columns = {
        "user_id": pa.array(_FIRST_USER_ID + user),
        "item_id": pa.array([f"sku-{index:06x}" for index in range(items)]).take(item),
        "category": pa.array(_CATEGORIES).take(category),
        "platform": pa.array(_PLATFORMS).take(platform),
        "price": pa.array(np.exp(log_price).round(2)),
        "past_visits": pa.array(past_visits, mask=is_anonymous),
        LABEL: pa.array((random.random(rows) < probability).astype(np.int8)),
    }
    return pa.table(columns), probability


def _long_tailed(random: np.random.Generator, count: int, rows: int) -> NDArray[np.int64]:
    """Indices below `count`, each about as likely as one over its rank."""
    ranks = np.exp(random.random(rows) * np.log(count + 1))
    return np.asarray(ranks.clip(max=count) - 1, dtype=np.int64)
