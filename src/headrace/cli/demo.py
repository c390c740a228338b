"""`headrace demo`."""

import tempfile
import time
from pathlib import Path

from headrace.cli import train, train_next_item
from headrace.cli.display import say, say_metrics, say_table
from headrace.cli.options import Device, Seed

_ROWS, _SESSIONS = 200_000, 3000
_SHOWN = ["user_id", "item_id", "category", "click"]
# Enough for so plain a pattern.
_WIDTH, _EPOCHS = 64, 8


def demo(device: Device = None, seed: Seed = 0) -> None:
    """Go from raw logs to predictions on made-up data, for both tasks. It leaves nothing behind."""
    started = time.monotonic()
    say("This demo uses synthetic logs: its figures say nothing about real data.")
    say("The first run compiles some kernels, and later ones are faster.")
    for task in (_predict_clicks, _recommend_next_items):
        with tempfile.TemporaryDirectory(prefix="headrace-demo-") as temporary:
            task(Path(temporary), device, seed)
    say(f"Done in {time.monotonic() - started:.0f} s. On your own data:")
    say("  headrace train ctr logs.csv --label click --out run")
    say("  headrace train next-item events.csv --session session --item item --time time --out run")
    say("  headrace predict run new-logs.csv --out predictions")


def _predict_clicks(folder: Path, device: str | None, seed: int) -> None:
    import pyarrow.parquet as pq

    from headrace.dataset import Dataset
    from headrace.inference import Recommender
    from headrace.recipes.ranking import synthetic
    from headrace.recipes.ranking.recipe import fit_features, train_model
    from headrace.recipes.roles import Role
    from headrace.recipes.splits import Split, split_in_order

    say()
    say(f"1. Who will click? {_ROWS:,} rows of impressions.")
    logs, run, scores = (folder / name for name in ("logs.parquet", "run", "scores"))
    pq.write_table(synthetic.click_logs(_ROWS, seed=seed)[0], logs)
    raw = Dataset(logs, device=device)
    splits = split_in_order(Split(raw, logs.name))

    features = fit_features(splits, {synthetic.LABEL: Role.LABEL})
    train.say_features(features)
    say(f"Training on {splits.train.dataset.num_rows:,} rows, on {raw.device}.")
    trained = train_model(splits, features.workflow, seed=seed)
    say_metrics(train.metrics_table(trained, features))

    Recommender(features.workflow, trained.model).save(run)
    loaded = Recommender.load(run, device=device)
    written = loaded.predict_to_parquet(splits.test.dataset, scores, keep=_SHOWN)
    say(f"Saved the model, loaded it again and scored {written.num_rows:,} raw rows. The first are:")
    rows = [
        [*(str(row[name]) for name in _SHOWN), f"{row['score']:.3f}"] for row in written.head().to_pylist()
    ]
    say_table([*_SHOWN, "score"], rows, numbers_from=3)


def _recommend_next_items(folder: Path, device: str | None, seed: int) -> None:
    from headrace.dataset import Dataset
    from headrace.inference import Recommender
    from headrace.recipes.next_item.columns import EventColumns
    from headrace.recipes.next_item.recipe import build_model, train_model
    from headrace.recipes.next_item.splits import split_by_events
    from headrace.recipes.next_item.synthetic import browsing_events
    from headrace.recipes.splits import Split
    from headrace.runtime.memory import budget_for
    from headrace.training import Trainer

    say(f"2. What comes next? {_SESSIONS:,} sessions of browsing.")
    raw = Dataset(browsing_events(_SESSIONS, seed=seed), device=device)
    splits = split_by_events(Split(raw, "the events"), EventColumns("session_id", "item_id", ["time"]))
    built = build_model(splits, {"width": _WIDTH}, budget=budget_for(raw.device, None).device, seed=seed)
    say(train_next_item.summary_of(built, str(raw.device)))
    trainer = Trainer(built.model, epochs=_EPOCHS, seed=seed, device=raw.device)
    say_metrics(train_next_item.metrics_table(train_model(splits, trainer)))

    written = Recommender(splits.features.workflow, built.model).predict_to_parquet(raw, folder, top_k=3)
    say(f"Recommended three items to each of {written.num_rows:,} sessions. The first are:")
    rows = [[str(row["session_id"]), ", ".join(row["items"])] for row in written.head().to_pylist()]
    say_table(["session_id", "items"], rows)
