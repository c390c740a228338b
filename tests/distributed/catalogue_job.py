"""Ranks train on an item table with text, predict with filters, and are then given unlike ones."""

import os
import sys
from pathlib import Path

import pytest

import headrace as hr


def main(folder, device):
    hr.init(device=device)
    folder, events = Path(folder), hr.Dataset(Path(folder, "events.parquet"), device=device)
    recommender = hr.train_retrieval(
        events,
        user="user_id",
        item="item_id",
        items=folder / "items.parquet",
        text="title",
        text_model=folder / "bert",
        width=8,
        epochs=1,
        out=folder / "run",
    )
    recommender.predict_to_parquet(events, folder / "out", where=[("title", "=", "big toys")])
    with pytest.raises(hr.HeadraceError, match="filters"):
        recommender.predict_to_parquet(events, folder / "unlike", block=[f"toys-{os.environ['RANK']}"])


if __name__ == "__main__":
    main(*sys.argv[1:])
