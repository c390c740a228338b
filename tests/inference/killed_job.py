"""`headrace predict --resume`, killed again and again at random moments, or run to its end by ranks."""

import os
import random
import signal
import sys
import threading
import time

from headrace.cli.app import app
from headrace.dataset import incremental_writer
from headrace.inference import predictor
from headrace.tasks.ranking import Probabilities

KILLS = 4


def predict(arguments, seconds_to_live):
    score, rows = Probabilities.score, []

    def score_slowly(scorer, batch):
        if not rows and seconds_to_live:
            threading.Timer(seconds_to_live, os.kill, [os.getpid(), signal.SIGKILL]).start()
        rows.append(batch.num_rows)
        time.sleep(batch.num_rows / 10_000 if seconds_to_live else 0)
        return score(scorer, batch)

    Probabilities.score, Probabilities.batch_rows = score_slowly, lambda *_: 100
    incremental_writer.CHECKPOINT_SECONDS, predictor._OUTPUT_SECONDS, predictor._TURN_BATCHES = 0.02, 0, 4
    predictor._TURN_BATCHES_PER_CORE, predictor.CHUNK_ROWS = 0, 5000
    app(["predict", *arguments, "--resume"], standalone_mode=False)
    print(f"Scored {sum(rows)} rows.\n", end="", flush=True)


def main(fate, *arguments):
    if fate == "finish":
        predict(arguments, None)
        return
    moments = random.Random(0)
    for _ in range(KILLS):
        seconds = moments.uniform(0.1, 0.6)
        # A fork spares each attempt the imports.
        if (child := os.fork()) == 0:
            predict(arguments, seconds)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


if __name__ == "__main__":
    main(*sys.argv[1:])
