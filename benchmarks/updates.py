"""Week by week on Complete Journey: updating a model, training it again, and leaving it as it is.

    python -m benchmarks.updates DIR [--model two-stage] [--weeks 6] [--device cuda] [--households 1]

One model is trained on the events before the first week. At the end of each week it is updated with that
week's events, and another is trained from scratch on all the events so far. All three models then get every
household's whole history, and are measured on what the known households buy in the next week.

A time covers reading the events and saving the model, and for an update also loading it, in one process.
"""

import argparse
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

import pandas as pd

import headrace as hr
from benchmarks.results import add_json_flag, write_result
from benchmarks.retrieval.protocols import measured

WAYS = ("update", "retrain", "leave")
_WEEK = pd.Timedelta(days=7)
_NAMES = {"household_id": "user", "product_id": "item", "transaction_timestamp": "time"}


def weekly(
    events: pd.DataFrame, moments: list[pd.Timestamp], given: argparse.Namespace, folder: Path
) -> Iterator[dict[str, dict[str, float]]]:
    """For each moment after the first, the figures of each of the given ways."""
    model, device = given.model, given.device

    def written(rows: pd.DataFrame) -> Path:
        rows.to_parquet(folder / "events.parquet", index=False)
        return folder / "events.parquet"

    def train(way: str, file: Path) -> None:
        recipe = hr.train_two_stage if model == "two-stage" else partial(hr.train_retrieval, model=model)
        recipe(file, user="user", item="item", time="time", device=device, out=folder / way, overwrite=True)

    def update(source: str, file: Path) -> None:
        hr.Recommender.load(folder / source, device=device).update(file).save(
            folder / "update", overwrite=True
        )

    if set(given.ways) != {"retrain"}:
        train("leave", written(events[events.time < moments[0]]))
    for start, moment in pairwise(moments):
        past, source = events[events.time < moment], "leave" if start == moments[0] else "update"
        seconds = {"leave": 0.0}
        if "update" in given.ways:
            seconds["update"] = _seconds(partial(update, source, written(past[past.time >= start])))
        if "retrain" in given.ways:
            seconds["retrain"] = _seconds(partial(train, "retrain", written(past)))
        later = events[(events.time >= moment) & (events.time < moment + _WEEK)]
        histories = past[past.user.isin(later.user)]
        yield {
            way: {"seconds": seconds[way], **_quality(folder / way, histories, later, device)}
            for way in given.ways
        }


def _seconds(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _quality(model: Path, histories: pd.DataFrame, later: pd.DataFrame, device: str) -> dict[str, float]:
    with warnings.catch_warnings(action="ignore"):  # A model that is left as it is warns of unseen items.
        found = hr.Recommender.load(model, device=device).predict(histories, top_k=20)
    lists = dict(zip(found["user"], map(list, found["items"]), strict=True))
    return {"NDCG@10": measured(lists, later, 10)["ndcg"], "Recall@20": measured(lists, later, 20)["recall"]}


def _line(label: str, figures: dict[str, dict[str, float]]) -> str:
    cells = [
        f"{own['NDCG@10']:.4f}, {own['Recall@20']:.4f}, {own['seconds']:.1f} s" for own in figures.values()
    ]
    return f"| {' | '.join([label, *cells])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="The folder with transactions.parquet.")
    parser.add_argument("--model", choices=["two-stage", "two-tower", "item-knn"], default="two-stage")
    parser.add_argument("--weeks", type=int, default=6, help="How many weeks are tested.")
    parser.add_argument("--until", type=pd.Timestamp, default="2018-01-01", help="The end of the last.")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--households", type=int, default=1, help="Keep only one in so many.")
    parser.add_argument("--device", default="cpu")
    add_json_flag(parser)
    given = parser.parse_args()
    events = pd.read_parquet(given.folder / "transactions.parquet", columns=list(_NAMES)).rename(
        columns=_NAMES
    )
    events = events[events.user % given.households == 0]
    moments = [given.until - _WEEK * number for number in range(given.weeks + 1, 0, -1)]
    print(f"{given.model} on {given.device}: NDCG@10, Recall@20 and time")
    print(f"| week from | {' | '.join(given.ways)} |", flush=True)
    weeks = []
    with tempfile.TemporaryDirectory() as folder:
        results = weekly(events, moments, given, Path(folder))
        for moment, figures in zip(moments[1:], results, strict=True):
            weeks.append(figures)
            write_result(
                given, [{"week": at.date(), **own} for at, own in zip(moments[1:], weeks, strict=False)]
            )
            print(_line(str(moment.date()), figures), flush=True)
    means = {
        way: {name: statistics.fmean(week[way][name] for week in weeks) for name in weeks[0][way]}
        for way in given.ways
    }
    print(_line("mean", means))


if __name__ == "__main__":
    main()
