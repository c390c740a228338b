"""What `train ranking` gains from the features of the past, on public logs that are split by time.

The test rows are the tenth after the cut. They are scored twice: with their labels, so that each has its true
past, and without, so that the model knows only the events before the cut.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.metrics import roc_auc_score

import headrace as hr
from benchmarks.arguments import add_names
from benchmarks.ranking import samples
from benchmarks.results import add_json_flag, write_result
from headrace.recipes.ranking.later_rows import labelled_rows
from headrace.recipes.ranking.negatives import EVENT
from headrace.recipes.splits import Split

COLUMNS = ["user", "item", "time"]


def liked(folder: Path) -> pd.DataFrame:
    ratings = samples.ratings(folder)
    return ratings[COLUMNS].assign(liked=ratings.rating >= 4)


PROBLEMS: dict[str, tuple[Any, dict[str, Any]]] = {
    "movielens-liked": (liked, {"label": "liked"}),
    "movielens-rated": (lambda folder: samples.ratings(folder)[COLUMNS], {"negatives": 2}),
    "complete-journey": (
        lambda folder: samples.of_some_users(samples.purchases(folder), 200)[COLUMNS],
        {"negatives": 2},
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with ml-100k/ and complete-journey/")
    add_names(parser, "--problems", PROBLEMS)
    parser.add_argument("--cut", type=float, default=0.9, help="the share of the events before the cut")
    parser.add_argument("--device")
    add_json_flag(parser)
    given, results = parser.parse_args(), []
    for name in given.problems:
        read, arguments = PROBLEMS[name]
        events, label = read(given.data).reset_index(drop=True), arguments.get("label", EVENT)
        cut, end = events.time.quantile([given.cut, min(1, given.cut + 0.1)], interpolation="higher")
        past, later = events[events.time < cut], hr.Dataset(events[events.time.between(cut, end)])
        for has_past in (True, False):
            began = time.perf_counter()
            keys = {each: each for each in COLUMNS}
            recommender = hr.train_ranking(
                pd.concat([past, later.compute()]),
                **keys,
                **arguments,
                split_at=cut,
                time_features=has_past,
                device=given.device,
            )
            run: dict[str, Any] = {"problem": name, "time_features": has_past}
            run["seconds"] = round(time.perf_counter() - began, 1)
            rows = labelled_rows(recommender, Split(later, name)).dataset.to_arrow()
            for key, scored in {"auc": rows, "auc_from_the_cut": rows.drop_columns(label)}.items():
                run[key] = round(roc_auc_score(rows[label], recommender.predict(scored)["score"]), 4)
            results.append(run)
            write_result(given, results)
            print(json.dumps(run), flush=True)


if __name__ == "__main__":
    main()
