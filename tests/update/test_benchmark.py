"""The benchmark of updates runs, on a tiny log."""

import sys

import pandas as pd
import pytest

from benchmarks import updates

pytestmark = pytest.mark.slow


def test_updating_a_baseline_scores_a_new_item_that_leaving_it_cannot(tmp_path, monkeypatch, capsys):
    # All take to a new product in the second week, half of them at once and the others in the third.
    rows = [(user, item, "2017-12-12") for user in range(8) for item in (1, 2, 4, 5, 6)]
    rows += [(user, 3, "2017-12-19" if user < 4 else "2017-12-26") for user in range(8)]
    events = pd.DataFrame(rows, columns=["household_id", "product_id", "transaction_timestamp"])
    events.astype({"transaction_timestamp": "datetime64[s]"}).to_parquet(tmp_path / "transactions.parquet")
    monkeypatch.setattr(sys, "argv", ["updates", str(tmp_path), "--model", "item-knn", "--weeks", "1"])
    updates.main()
    label, *cells = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    assert (label, [cell.split(", ")[1] for cell in cells]) == ("mean", ["1.0000", "1.0000", "0.0000"])
