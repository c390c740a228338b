"""Time an epoch on Beauty's training split, in Headrace and in padded models of the same size and loss.

The peers get batches that are already shuffled and on the device, fused attention and AdamW, and bf16.
The exit status is 1 if ours has learnt less than the SASRec, or on a GPU is not 3 times as fast.
"""

import json
import statistics
import subprocess
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path

from benchmarks.arguments import positive
from benchmarks.next_item import beauty, in_headrace, sasrec
from benchmarks.next_item.peers import Epochs, Work
from benchmarks.results import write_result

TARGET_ON_GPU = 3
MAX_LENGTH, FIRST_ID = 50, 3
# The models are of one size, but not the same, so their losses are not equal.
LOSS_TOLERANCE = 0.05
OURS, USUAL, FASTEST = (
    "Headrace",
    "Padded SASRec, scoring every position",
    "Padded SASRec, scoring targets only",
)


def work_of(arguments) -> Work:
    users = beauty.histories(arguments.data, arguments.users).values()
    ids = {item: id_ for id_, item in enumerate(sorted(set().union(*users)), FIRST_ID)}
    return Work(
        sessions=[[ids[item] for item in items[:-2][-MAX_LENGTH - 1 :]] for items in users],
        cardinality=FIRST_ID + len(ids),
        max_length=MAX_LENGTH,
        width=arguments.width or (128 if arguments.device == "cpu" else 256),
        layers=arguments.layers,
        heads=2,
        dropout=0.5,
        batch_size=arguments.batch_size,
        learning_rate=0.002,
        epochs=1 + arguments.runs,
        device=arguments.device,
    )


def in_transformers4rec(python: Path, work: Work) -> Epochs:
    command = [python, "-m", "benchmarks.next_item.in_transformers4rec"]
    root = Path(__file__).parents[2]
    ended = subprocess.run(command, input=json.dumps(asdict(work)), capture_output=True, text=True, cwd=root)
    if ended.returncode:
        raise SystemExit(f"Transformers4Rec failed:\n{ended.stderr[-4000:]}")
    return Epochs(**json.loads(ended.stdout.splitlines()[-1]))


def main() -> int:
    parser = beauty.parser(__doc__)
    parser.add_argument("--runs", type=positive, default=3, help="epochs after the first (default: 3)")
    parser.add_argument("--width", type=positive, help="default: 256 on a GPU and 128 on the CPU")
    parser.add_argument("--layers", type=positive, default=1, help="default: %(default)s")
    parser.add_argument("--batch-size", type=positive, default=256, help="sessions (default: %(default)s)")
    parser.add_argument("--skip-usual", action="store_true", help="leave out the peer that scores padding")
    parser.add_argument(
        "--transformers4rec", type=Path, metavar="PYTHON", help="its environment's interpreter"
    )
    arguments = parser.parse_args()
    work = work_of(arguments)
    engines = {OURS: in_headrace.train, FASTEST: partial(sasrec.train, scores_padding=False)}
    if not arguments.skip_usual:
        engines[USUAL] = partial(sasrec.train, scores_padding=True)
    if arguments.transformers4rec:
        engines["Transformers4Rec, GPT-2"] = partial(
            in_transformers4rec, arguments.transformers4rec.absolute()
        )

    targets = sum(len(ids) - 1 for ids in work.sessions)
    size = f"width {work.width}, depth {work.layers}, batch {work.batch_size}"
    print(f"{targets:,} targets, {size}, on {work.device}")
    print(f"{'':<40}{'first s':>10}{'median s':>10}{'x ours':>10}{'last loss':>11}{'weights':>12}")
    results, ratios = {}, {}
    for name, train in engines.items():
        own = results[name] = train(work)
        median = statistics.median(own.seconds[1:])
        ratios[name] = median / statistics.median(results[OURS].seconds[1:])
        figures = f"{own.seconds[0]:>10.3f}{median:>10.3f}{ratios[name]:>10.2f}{own.losses[-1]:>11.3f}"
        print(f"{name:<40}{figures}{own.parameters:>12,}", flush=True)
    arguments.width = work.width
    write_result(arguments, [{"engine": name, **asdict(own)} for name, own in results.items()])

    if results[OURS].losses[-1] > (1 + LOSS_TOLERANCE) * results[FASTEST].losses[-1]:
        print("Our loss is the higher, so we may have done less work.")
        return 1
    return int(work.device != "cpu" and ratios[FASTEST] < TARGET_ON_GPU)


if __name__ == "__main__":
    sys.exit(main())
