"""Time an epoch of DLRM, and its predictions, on Criteo-shaped rows.

train: Trainer.fit from preprocessed files, with its checks and the start of its loader, against two PyTorch
DLRMs of the same layer sizes that are given resident batches. "plain" is written as usual, and "tuned" with
one table. Headrace's is its default model, which adds a logistic regression and trains by Adagrad and AdamW.

predict: raw files to Parquet scores, beside the same model alone on resident batches.
"""

import gc
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.arguments import add_names, positive, timing_parser, warm_runs
from benchmarks.criteo_shaped import generate
from benchmarks.engines.with_headrace import preprocess
from benchmarks.measure import Runs
from benchmarks.ranking import cases
from benchmarks.ranking.plain import Sizes
from benchmarks.report import HEADRACE, Report, failure

SIZES = {"published": Sizes(16, (512, 256, 64), (512, 256)), "default": Sizes(16, (64,), (128, 64))}


def main(argv: list[str] | None = None) -> int:
    parser = timing_parser(__doc__)
    add_names(parser, "--cases", (cases.TRAIN, cases.PREDICT))
    add_names(parser, "--engines", (HEADRACE, *cases.PEERS))
    parser.add_argument("--batch-size", type=positive, default=65_536, help="default: %(default)s")
    parser.add_argument(
        "--layers",
        choices=SIZES,
        default="published",
        help="those of DLRM's paper for Criteo's Kaggle data (the default), or hr.models.DLRM's own",
    )
    arguments = parser.parse_args(argv)
    report = Report(f"ranking, {arguments.layers} layers", arguments)
    (logs,) = generate(arguments.data, arguments.rows, ["int32"])
    runs, peer_runs = Runs(arguments.runs), Runs(warm_runs(arguments, is_peer=True))

    with TemporaryDirectory(prefix="output-", dir=arguments.data) as scratch:
        features = Path(scratch) / "features"
        workflow = preprocess(logs, features, device=arguments.device)
        sizes, schema = SIZES[arguments.layers], workflow.output_schema
        setting = cases.Setting(logs, schema, features, sizes, arguments.batch_size, arguments.device)
        chosen = [
            (cases.TRAIN, each, partial(cases.train, each, setting, runs if each == HEADRACE else peer_runs))
            for each in arguments.engines
        ]
        chosen.append((cases.PREDICT, HEADRACE, partial(cases.predict, workflow, setting, runs)))
        for case, engine, work in (each for each in chosen if each[0] in arguments.cases):
            _forget_peaks(arguments.device)
            try:
                results = work()
            except Exception as error:
                results = [failure(case, engine, error)]
            for result in results:
                report.add(result)

    status = report.finish()
    seconds = {
        result.engine: result.measurement.seconds
        for result in report.results
        if result.case == cases.TRAIN and not result.failed
    }
    for peer in [peer for peer in cases.PEERS if peer in seconds and HEADRACE in seconds]:
        print(f"Headrace trains {seconds[peer] / seconds[HEADRACE]:.2f}x as fast as the {peer} step")
    return status


def _forget_peaks(device: str) -> None:
    """Prediction runs in this process, whose peaks must leave out the preprocessing."""
    gc.collect()
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    if device != "cpu":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
