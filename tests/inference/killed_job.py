"""`headrace predict --resume`, killed again and again among its writes, or run to its end by ranks."""

import os
import random
import signal
import sys
from itertools import count

from headrace.cli.app import app
from headrace.dataset import incremental_writer
from headrace.inference import predictor
from headrace.tasks.ranking import Probabilities

KILLS = 4


def predict(arguments, flushes_to_live):
    score, rows = Probabilities.score, []

    flushes, flush = count(1), os.fsync

    def flush_or_die(descriptor):
        if next(flushes) == flushes_to_live:
            os.kill(os.getpid(), signal.SIGKILL)
        flush(descriptor)

    def score_and_count(scorer, batch):
        rows.append(batch.num_rows)
        return score(scorer, batch)

    Probabilities.score, Probabilities.batch_rows = score_and_count, lambda *_: 100
    incremental_writer.CHECKPOINT_SECONDS, predictor._OUTPUT_SECONDS, predictor._TURN_BATCHES = 0, 0, 4
    predictor._TURN_BATCHES_PER_CORE, predictor.CHUNK_ROWS = 0, 5000
    os.fsync = flush_or_die
    app(["predict", *arguments, "--resume"], standalone_mode=False)
    print(f"Scored {sum(rows)} rows.\n", end="", flush=True)


def main(fate, *arguments):
    if fate == "finish":
        predict(arguments, None)
        return
    moments = random.Random(0)
    for _ in range(KILLS):
        flushes = moments.randint(5, 9)
        # A fork spares each attempt the imports.
        if (child := os.fork()) == 0:
            predict(arguments, flushes)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


if __name__ == "__main__":
    main(*sys.argv[1:])
