"""`headrace demo`."""

import tempfile
import time
from pathlib import Path

from headrace.cli.display import say, say_table
from headrace.cli.options import Device, Seed
from headrace.cli.train import say_features, say_metrics

_ROWS = 200_000
_SHOWN = ["user_id", "item_id", "category", "click"]


def demo(device: Device = None, seed: Seed = 0) -> None:
    """Go from raw logs to predictions on made-up data. It leaves nothing behind."""
    started = time.monotonic()
    say(f"This demo uses {_ROWS:,} rows of synthetic click logs: its figures say nothing about real data.")
    say("The first run compiles some kernels, and later ones are faster.")

    import pyarrow.parquet as pq

    from headrace.dataset import Dataset
    from headrace.inference import Recommender
    from headrace.training.ctr import synthetic
    from headrace.training.ctr.recipe import fit_features, train_model
    from headrace.training.ctr.roles import Role
    from headrace.training.ctr.splits import Part, split_in_order

    with tempfile.TemporaryDirectory(prefix="headrace-demo-") as temporary:
        logs, run, scores = (Path(temporary, name) for name in ("logs.parquet", "run", "scores"))
        pq.write_table(synthetic.click_logs(_ROWS, seed=seed)[0], logs)
        raw = Dataset(logs, device=device)
        splits = split_in_order(Part(raw, logs.name))

        features = fit_features(splits, {synthetic.LABEL: Role.LABEL})
        say_features(features)
        say(f"Training on {splits.train.dataset.num_rows:,} rows, on {raw.device}.")
        trained = train_model(splits, features.workflow, seed=seed)
        say_metrics(trained)

        Recommender(features.workflow, trained.model).save(run)
        written = Recommender.load(run, device=device).predict_to_parquet(
            splits.test.dataset, scores, keep=_SHOWN
        )
        say(f"Saved the model, loaded it again and scored {written.num_rows:,} raw rows. The first are:")
        rows = [
            [*(str(row[name]) for name in _SHOWN), f"{row['score']:.3f}"]
            for row in written.head().to_pylist()
        ]
        say_table([*_SHOWN, "score"], rows, numbers_from=3)

    say(f"Done in {time.monotonic() - started:.0f} s. On your own data:")
    say("  headrace train ctr logs.csv --label click --out run")
    say("  headrace predict run new-logs.csv --out scores")
