"""On Gowalla and the CPU, the time that Headrace and implicit's ALS take to reach the same Recall@20.

Both start from events in memory, and are measured on a held-out tenth of the training file. ALS is measured
after each iteration, off the clock. Headrace's time is that of grouping the events and a whole fit of so many
epochs, with the defaults of `train retrieval`. Neither validates or fits baselines on the clock.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.machine import CORES
from benchmarks.measure import in_fresh_process
from benchmarks.results import add_json_flag, write_result
from benchmarks.retrieval import protocols

K, MEASURED_USERS = 20, 4000
# By the number of factors: a regularisation and a confidence, within .002 of the best of nine on this split.
ALS = {64: (30, 60), 128: (30, 60), 256: (30, 60)}
ITERATIONS = 6


class Point(NamedTuple):
    settings: str
    seconds: float
    recall: float


def split(folder: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    events = protocols.gowalla(folder).train
    is_held = np.random.default_rng(0).random(len(events)) < 0.1
    train, held = events[~is_held], events[is_held]
    users = held.user[held.user.isin(train.user)].drop_duplicates()
    return train, held[held.user.isin(users.sample(min(MEASURED_USERS, len(users)), random_state=0))]


def with_als(folder: Path, factors: int) -> list[Point]:
    from implicit.cpu.als import AlternatingLeastSquares
    from scipy.sparse import csr_matrix
    from threadpoolctl import threadpool_limits

    (train, held), (regularization, alpha), points = split(folder), ALS[factors], []
    users, started = held.user.unique(), time.perf_counter()
    matrix = csr_matrix((np.ones(len(train), np.float32), (train.user, train.item)))

    def measure(iteration: int, *_: object) -> None:
        nonlocal started
        paused = time.perf_counter()
        with threadpool_limits(CORES, "blas"):
            lists = dict(zip(users, model.recommend(users, matrix[users], N=K)[0].tolist(), strict=True))
        recall = protocols.measured(lists, held, K)["recall"]
        points.append(Point(f"{factors} factors, {iteration + 1} iterations", paused - started, recall))
        started += time.perf_counter() - paused

    # As implicit advises: it has its own threads.
    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(factors, regularization, alpha, iterations=ITERATIONS, random_state=0)
        model.fit(matrix, show_progress=False, callback=measure)
    return points


def with_headrace(folder: Path, recall: float, most_epochs: int) -> list[Point]:
    import torch

    import headrace as hr
    from headrace.models.retrieval.histories import HistoryColumns
    from headrace.recipes.retrieval.events import UserEventColumns
    from headrace.runtime.memory import budget_for
    from headrace.tasks.two_tower import HistoryCounts, default_arguments

    def fit(events: pd.DataFrame, epochs: int) -> hr.Recommender:
        workflow = UserEventColumns("user", "item").histories_workflow()
        rows = workflow.fit_transform(hr.Dataset(events, device="cpu"))
        counts, budget = HistoryCounts.of(rows, HistoryColumns.of(rows.schema)), budget_for(rows.device, None)
        torch.manual_seed(0)
        arguments = default_arguments(counts, rows.device, budget.device, exclude_seen=True)
        model = hr.models.TwoTower(rows.schema, **arguments)
        hr.Trainer(model, epochs=epochs, device="cpu").fit(rows)
        return hr.Recommender(workflow, model)

    (train, held), points = split(folder), list[Point]()
    fit(train[:50_000], 1)  # Kernels are compiled on first use.
    for epochs in range(1, most_epochs + 1):
        started = time.perf_counter()
        recommender = fit(train, epochs)
        seconds = time.perf_counter() - started
        top = recommender.predict(train[train.user.isin(held.user)], top_k=K)
        lists = dict(zip(top.user, top["items"], strict=True))
        points.append(
            Point(
                f"{epochs} epoch{'s' * (epochs > 1)}", seconds, protocols.measured(lists, held, K)["recall"]
            )
        )
        if points[-1].recall >= recall:
            break
    return points


def comparisons(als: list[list[Point]], ours: list[Point]) -> Iterator[str]:
    """For the best recall of each size of ALS, the quickest way of each to reach it."""
    for best in (max(each.recall for each in points) for points in als):
        theirs = min(
            (each for points in als for each in points if each.recall >= best), key=lambda p: p.seconds
        )
        line = f"Recall@{K} {best:.4f}: ALS {theirs.seconds:.1f} s ({theirs.settings}); Headrace "
        own = next((each for each in ours if each.recall >= best), None)
        yield line + (
            f"{own.seconds:.1f} s ({own.settings}), {theirs.seconds / own.seconds:.2f}x" if own else "never"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--gowalla", type=Path, default=protocols.GOWALLA, help="default: %(default)s")
    parser.add_argument("--most-epochs", type=int, default=6, help="default: %(default)s")
    add_json_flag(parser)
    arguments = parser.parse_args()
    als = [in_fresh_process(with_als, arguments.gowalla, factors) for factors in ALS]
    best = max(each.recall for points in als for each in points)
    ours = in_fresh_process(with_headrace, arguments.gowalla, best, arguments.most_epochs)
    for engine, points in (*(("ALS", points) for points in als), ("Headrace", ours)):
        for each in points:
            print(f"{engine}, {each.settings}: {each.seconds:.1f} s, Recall@{K} {each.recall:.4f}")
    print("", *comparisons(als, ours), sep="\n")
    by_engine = [*(("als", points) for points in als), ("headrace", ours)]
    write_result(
        arguments, [{"engine": name, "points": [each._asdict() for each in own]} for name, own in by_engine]
    )


if __name__ == "__main__":
    main()
