"""Two ranks that call the recipes with unlike arguments. Each writes what became of every call as JSON."""

import json
import sys
from pathlib import Path

import pyarrow as pa

import headrace as hr
from headrace.recipes.next_item.synthetic import browsing_events
from headrace.recipes.ranking.synthetic import click_logs


def outcome(recipe, data, **arguments):
    try:
        return recipe(data, **{"epochs": 1} | arguments).metrics["test"]
    except hr.HeadraceError as error:
        return str(error)


def of_positives():
    """What a run with negatives and features of the past gives that no training step can change."""
    keys = {"user": "session_id", "item": "item_id", "time": "time"}
    events = browsing_events(30, items=10)
    trained = hr.train_ranking(events.select(keys.values()), **keys, negatives=2, epochs=1)
    return [
        trained.metrics["linear"]["test"]["logloss"],
        sum(trained.parts["examples"]["item_id"].to_pylist()),
    ]


def main(folder):
    rank = hr.init().rank
    logs, events = click_logs(200)[0], browsing_events(30, items=10)
    huge = logs.set_column(4, "price", pa.array([0.5] * 159 + [1e300] + [0.5] * 40))
    columns = {"session": "session_id", "item": "item_id", "width": 8}
    limit = ["300MB", "1GB"][rank]
    found = {
        "seed=": outcome(hr.train_ranking, logs, label="click", seed=rank),
        "ignore=": outcome(hr.train_ranking, logs, label="click", ignore=["price", "platform"][: 1 + rank]),
        "label=": outcome(hr.train_ranking, logs, label=["click", None][rank]),
        "test=": outcome(hr.train_ranking, logs, label="click", test=logs.slice(rank)),
        "valid=": outcome(hr.train_ranking, logs, label="click", valid=[logs, None][rank]),
        "sep=": outcome(hr.train_ranking, "logs.csv", label="click", sep=",;"[rank]),
        "the data": outcome(hr.train_next_item, events.slice(rank), **columns),
        "time=": outcome(hr.train_next_item, events, **columns, time=["time", None][rank]),
        "huge": outcome(hr.train_ranking, huge, label="click"),
        "ranking": outcome(hr.train_ranking, logs, label=["click", ["click"]][rank], memory_limit=limit),
        "positives": of_positives(),
        "next": outcome(hr.train_next_item, events, **columns, time="time", window="1d", memory_limit=limit),
    }
    (folder / f"{rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
