import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import headrace as hr
from headrace.recipes.next_item.synthetic import browsing_events
from headrace.recipes.ranking.synthetic import click_logs

EVENTS = browsing_events(60, items=20)
CASES = {
    "train_ranking": (click_logs(400)[0], {"label": "click"}),
    "train_retrieval": (
        EVENTS,
        {"user": "session_id", "item": "item_id", "time": "time", "width": 8},
    ),
    "train_next_item": (
        EVENTS.append_column("price", pa.array([row / 7 for row in range(len(EVENTS))])),
        {
            "session": "session_id",
            "item": "item_id",
            "time": "time",
            "features": "price",
            "window": "1d",
            "width": 8,
        },
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_scheduler_gives_the_same_model_and_it_outlives_the_connection(client, tmp_path, name):
    (rows, arguments), file = CASES[name], tmp_path / "rows.parquet"
    pq.write_table(rows, file)
    alone, on_workers = (
        getattr(hr, name)(file, **arguments, epochs=1, device="cpu", scheduler=scheduler)
        for scheduler in (None, client.scheduler.address)
    )
    torch.testing.assert_close(on_workers.model.state_dict(), alone.model.state_dict())
    assert on_workers.predict(rows).num_rows == alone.predict(rows).num_rows > 0
