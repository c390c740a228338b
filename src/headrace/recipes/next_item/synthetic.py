"""Made-up browsing with a known cause, for the demo and for tests."""

import numpy as np
import pyarrow as pa

_SUCCESSORS = 3
_SUCCESSOR_PROBABILITY = 0.8
_START = np.datetime64("2024-05-01T00:00:00", "s")
_DAYS = 4


def browsing_events(sessions: int, *, items: int = 500, seed: int = 0) -> pa.Table:
    """Events in no order. An item is mostly followed by one of its few successors, else by a popular one."""
    random = np.random.default_rng(seed)
    lengths = 2 + random.geometric(0.2, sessions)
    successors = random.integers(items, size=(items, _SUCCESSORS))
    walks = (items * random.random((sessions, lengths.max())) ** 2).astype(np.int64)
    for at in range(1, walks.shape[1]):
        followed = successors[walks[:, at - 1], random.integers(_SUCCESSORS, size=sessions)]
        walks[:, at] = np.where(random.random(sessions) < _SUCCESSOR_PROBABILITY, followed, walks[:, at])
    session, step = np.nonzero(np.arange(walks.shape[1]) < lengths[:, None])
    seconds = random.integers(_DAYS * 86_400, size=sessions)[session] + 30 * step
    columns = {
        "session_id": pa.array(session + 1),
        "item_id": pa.array([f"sku-{index:04d}" for index in range(items)]).take(walks[session, step]),
        "time": pa.array(_START + seconds),
    }
    return pa.table(columns).take(random.permutation(len(session)))
