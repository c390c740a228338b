"""The training recipes from raw logs to predictions, on synthetic data in a temporary folder."""

import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from headrace.dataset import Dataset
from headrace.inference import Recommender
from headrace.recipes.next_item.recipe import train_next_item
from headrace.recipes.next_item.synthetic import browsing_events
from headrace.recipes.ranking.recipe import train_ranking
from headrace.recipes.ranking.synthetic import LABEL, click_logs
from headrace.recipes.retrieval.recipe import train_retrieval
from headrace.recipes.retrieval.synthetic import shop
from headrace.reporting.results import log_line, log_table

_SHOWN = ["user_id", "item_id", "category", LABEL]
# Enough for so plain a pattern.
_WIDTH, _EPOCHS = 64, 8


def run_demo(*, rows: int, sessions: int, users: int, device: str | None, seed: int) -> None:
    with tempfile.TemporaryDirectory(prefix="headrace-demo-") as folder:
        _predict_clicks(Path(folder), rows, device, seed)
        _recommend_next_items(Path(folder), sessions, device, seed)
        _recommend_to_users(users, device, seed)


def _predict_clicks(folder: Path, rows: int, device: str | None, seed: int) -> None:
    log_line(f"1. Who will click? {rows:,} rows of impressions.")
    logs, run, scores = (folder / name for name in ("logs.parquet", "run", "scores"))
    pq.write_table(click_logs(rows, seed=seed)[0], logs)
    train_ranking(logs, label=LABEL, search=False, seed=seed, device=device).save(run)

    test_rows = Dataset(logs, device=device).slice(-(rows // 10))
    written = Recommender.load(run, device=device).predict_to_parquet(test_rows, scores, keep=_SHOWN)
    log_line(f"Saved the model, loaded it again and scored {written.num_rows:,} raw rows. The first are:")
    first = [
        [*(str(row[name]) for name in _SHOWN), f"{row['score']:.3f}"] for row in written.head().to_pylist()
    ]
    log_table([[*_SHOWN, "score"], *first], numbers_from=3)


def _recommend_next_items(folder: Path, sessions: int, device: str | None, seed: int) -> None:
    log_line(f"2. What comes next? {sessions:,} sessions of browsing.")
    events = Dataset(browsing_events(sessions, seed=seed), device=device)
    recommender = train_next_item(
        events, session="session_id", item="item_id", time="time", width=_WIDTH, epochs=_EPOCHS, seed=seed
    )
    written = recommender.predict_to_parquet(events, folder / "top", top_k=3)
    log_line(f"Recommended three items to each of {written.num_rows:,} sessions. The first are:")
    first = [[str(row["session_id"]), ", ".join(row["items"])] for row in written.head().to_pylist()]
    log_table([["session_id", "items"], *first])


def _recommend_to_users(users: int, device: str | None, seed: int) -> None:
    log_line(f"3. What else would they buy? {users:,} customers of a shop.")
    events, items = shop(users, seed=seed)
    recommender = train_retrieval(
        events,
        user="user_id",
        item="item_id",
        items=items,
        ignore="new",
        exclude_seen=True,
        epochs=_EPOCHS,
        seed=seed,
        device=device,
    )
    log_line("A new customer has bought music-1 and music-2. The best items for them are:")
    customer = pa.table({"user_id": [users] * 2, "item_id": ["music-1", "music-2"]})
    filters = {"on sale": None, "under 20": [("price", "<", 20)], "nobody has bought": [("new", "==", True)]}
    found = [
        [name, ", ".join(recommender.predict(customer, top_k=3, where=where)["items"][0].as_py())]
        for name, where in filters.items()
    ]
    log_table([["among those", "items"], *found])
