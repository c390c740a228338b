"""Run `headrace train ranking` and `headrace predict` on public data, beside LightGBM.

The metrics are computed here by scikit-learn, from the written predictions. Arguments after `--` go to the
first command. The exit status is 1 if Headrace's mean falls short of a target or, on rows of ids, of that of
LightGBM. "lightgbm-rates" is LightGBM with out-of-fold target rates of the ids and their pairs as further
features, as Headrace makes them. It needs `pip install lightgbm`.
"""

import argparse
import io
import json
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import KFold

from benchmarks.arguments import add_names
from benchmarks.ranking import samples
from benchmarks.results import add_json_flag, write_result
from headrace.cli.app import app

# Each label takes the setting, and the number of trees, with the lowest validation loss.
LIGHTGBM_SETTINGS = [
    {"num_leaves": 7, "min_data_in_leaf": 50, "cat_smooth": 50},
    {"num_leaves": 31, "min_data_in_leaf": 20, "cat_smooth": 10},
]
# By default LightGBM lumps rare ids together and splits off at most 32 at a time.
LIGHTGBM_FOR_IDS = [
    {"num_leaves": 31, "learning_rate": 0.1, "feature_fraction": 1.0},
    {"num_leaves": 127, "learning_rate": 0.1, "feature_fraction": 1.0, "min_data_in_leaf": 5, "lambda_l2": 0}
    | {"cat_smooth": 1, "min_data_per_group": 5, "max_cat_threshold": 256}
    | {"max_bin": 65535, "min_data_in_bin": 1},
]


@dataclass(frozen=True)
class Problem:
    """Three sets of rows, the test AUC that each label must reach, and the roles of the other columns."""

    train: pd.DataFrame
    valid: pd.DataFrame
    test: pd.DataFrame
    targets: dict[str, float | None]
    options: list[str]
    categorical: list[str]
    ids_only: bool = False


def census(folder: Path, targets: dict[str, float]) -> Problem:
    rows, test = (pd.read_parquet(folder / "census" / f"{name}.parquet") for name in ("train", "test"))
    unused = [name for name in ("high_income", "never_married") if name not in targets]
    rows, test, end = rows.drop(columns=unused), test.drop(columns=unused), len(rows) - len(rows) // 10
    text = [name for name in rows if not pd.api.types.is_numeric_dtype(rows[name])]
    return Problem(rows[:end], rows[end:], test, targets, [], [*text, "industry_code", "occupation_code"])


def criteo(folder: Path) -> Problem:
    counts, ids = [f"I{number}" for number in range(1, 14)], [f"C{number}" for number in range(1, 27)]
    types = dict.fromkeys(counts, "Int64") | dict.fromkeys(ids, "string")
    rows = pd.read_csv(
        folder / "criteo" / "sample.train", sep="\t", names=["label", *counts, *ids], dtype=types
    )
    tenth, options = len(rows) // 10, ["--continuous", ",".join(counts)]  # As `--preset criteo` has them.
    return Problem(
        rows[: -2 * tenth], rows[-2 * tenth : -tenth], rows[-tenth:], {"label": 0.755}, options, ids
    )


def id_rows(events: pd.DataFrame, users: int, negatives: int) -> Problem:
    """Some users' events, with negatives drawn evenly from all items, in a random split of 80, 10 and 10%."""
    rows = samples.with_negatives(
        samples.of_some_users(events, users), negatives, events.item.drop_duplicates()
    )
    rows, tenth = rows.sample(frac=1, random_state=0), len(rows) // 10
    parts = rows[: -2 * tenth], rows[-2 * tenth : -tenth], rows[-tenth:]
    return Problem(*parts, {"label": None}, [], list(events), ids_only=True)


PROBLEMS = {
    "census-income": lambda folder: census(folder, {"high_income": 0.9545}),
    "census-both": lambda folder: census(folder, {"high_income": 0.9545, "never_married": 0.9945}),
    "criteo": criteo,
    "gowalla-ids": lambda folder: id_rows(samples.check_ins(folder), 3700, 1),
    "journey-ids": lambda folder: id_rows(samples.purchases(folder).drop(columns="time"), 120, 2),
}


def in_headrace(problem: Problem, folder: Path, options: list[str]) -> pd.DataFrame:
    """In this process, so that imports and compilation are paid once. No command sees the test labels."""
    labels = list(problem.targets)
    train, valid, test, model, scores = (
        folder / name for name in ("train.parquet", "valid.parquet", "test.parquet", "model", "scores")
    )
    problem.train.to_parquet(train, index=False)
    problem.valid.to_parquet(valid, index=False)
    problem.test.drop(columns=labels).to_parquet(test, index=False)
    training = ["train", "ranking", train, "--valid", valid, "--test", valid, "--label", ",".join(labels)]
    with redirect_stdout(io.StringIO()):
        for command in (
            [*training, "--out", model, *problem.options, *options],
            ["predict", model, test, "--out", scores],
        ):
            app(list(map(str, command)), standalone_mode=False)
    written = pd.read_parquet(scores)
    return pd.DataFrame({name: written[f"score_{name}" if len(labels) > 1 else "score"] for name in labels})


def in_lightgbm(problem: Problem, folder: Path, seed: int) -> pd.DataFrame:
    """One model for each label, on the CPU."""
    import lightgbm

    types = {name: pd.CategoricalDtype(problem.train[name].dropna().unique()) for name in problem.categorical}

    def features(rows: pd.DataFrame) -> pd.DataFrame:
        known = {name: rows[name].where(rows[name].isin(each.categories)) for name, each in types.items()}
        return rows.drop(columns=list(problem.targets)).assign(**known).astype(types)

    def fitted(label: str, settings: dict[str, float]) -> lightgbm.Booster:
        shared = {"objective": "binary", "learning_rate": 0.05, "feature_fraction": 0.5, "lambda_l2": 5}
        parameters = shared | settings | {"seed": seed, "verbosity": -1}
        train = lightgbm.Dataset(features(problem.train), problem.train[label], params=parameters)
        valid = train.create_valid(features(problem.valid), problem.valid[label])
        stopping = [lightgbm.early_stopping(50, verbose=False)]
        return lightgbm.train(parameters, train, 3000, [valid], callbacks=stopping)

    scores = {}
    for label in problem.targets:
        models = [
            fitted(label, settings)
            for settings in (LIGHTGBM_FOR_IDS if problem.ids_only else LIGHTGBM_SETTINGS)
        ]
        best = min(models, key=lambda model: model.best_score["valid_0"]["binary_logloss"])
        scores[label] = best.predict(features(problem.test))
    pd.DataFrame(scores).to_parquet(folder / "scores.parquet")
    return pd.read_parquet(folder / "scores.parquet")


def with_rates(problem: Problem) -> Problem:
    """The rows with the smoothed mean label of each id and pair, from other folds for a training row."""
    train, held_out = problem.train.copy(), [problem.valid.copy(), problem.test.copy()]

    def rates(known: pd.DataFrame, rows: pd.DataFrame, key: list[str]) -> pd.Series:
        totals = rows.join(known.groupby(key).label.agg(["sum", "count"]), on=key).fillna(0)
        return (totals["sum"] + 2 * train.label.mean()) / (totals["count"] + 2)

    for key in [list(key) for size in (1, 2) for key in combinations(problem.categorical, size)]:
        name, folds = "_".join([*key, "rate"]), KFold(3).split(train)
        train[name] = pd.concat([rates(train.iloc[rest], train.iloc[own], key) for rest, own in folds])
        for rows in held_out:
            rows[name] = rates(train, rows, key)
    return replace(problem, train=train, valid=held_out[0], test=held_out[1])


def runs_of(name: str, problem: Problem, engine: str, seeds: list[int], options: list[str]) -> Iterator[dict]:
    """For each seed and label, the test figures and the seconds for training and predicting."""
    for seed in seeds:
        began, worked = time.perf_counter(), time.process_time()
        with TemporaryDirectory() as folder:
            if engine == "headrace":
                scores = in_headrace(problem, Path(folder), ["--seed", str(seed), *options])
            else:
                scores = in_lightgbm(
                    problem if engine == "lightgbm" else with_rates(problem), Path(folder), seed
                )
        run = {"problem": name, "engine": engine, "seed": seed, "seconds": time.perf_counter() - began}
        run["cpu_seconds"] = time.process_time() - worked
        for label in problem.targets:
            pair = problem.test[label], scores[label]
            yield run | {"label": label, "auc": roc_auc_score(*pair), "logloss": log_loss(*pair)}


def main() -> int:
    own, options = sys.argv[1:], []
    if "--" in own:
        own, options = own[: own.index("--")], own[own.index("--") + 1 :]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with census/, criteo/, gowalla/, complete-journey/")
    add_names(parser, "--problems", PROBLEMS)
    add_names(parser, "--engines", ["headrace", "lightgbm", "lightgbm-rates"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add_json_flag(parser)
    given, falls_short, results = parser.parse_args(own), False, []
    given.options = options
    for name in given.problems:
        problem = PROBLEMS[name](given.data)
        engines = [each for each in given.engines if problem.ids_only or each != "lightgbm-rates"]
        by_label = {label: {engine: [] for engine in engines} for label in problem.targets}
        for engine in engines:
            for run in runs_of(name, problem, engine, given.seeds, options):
                by_label[run["label"]][engine].append(run["auc"])
                results.append(run)
                write_result(given, results)
                print(json.dumps(run), flush=True)
        for label, target in problem.targets.items():
            aucs = {engine: statistics.mean(own) for engine, own in by_label[label].items()}
            falls_short |= aucs.get("headrace", 1) < (target or aucs.get("lightgbm", 0))
            shown = ", ".join(f"{engine} {auc:.4f}" for engine, auc in aucs.items())
            print(f"{name}, {label}: mean AUC {shown}", flush=True)
    return int(falls_short)


if __name__ == "__main__":
    sys.exit(main())
