"""Runs `headrace update` in the working directory, in the role that the first argument names."""

import logging
import os
import signal
import sys
import time
from pathlib import Path

from headrace.cli.app import app
from headrace.io.commit import lock
from headrace.io.commit.folders import FolderCommitter


def update(folder, data):
    app(["update", folder, data, "--out", folder], standalone_mode=False)


def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.01)


def main(role, *folders):
    commit = FolderCommitter.commit
    if role == "killed":
        FolderCommitter.commit = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        update("model", "day1.csv")
    elif role == "first":
        # It publishes only once the second has had its chance to read the old version.
        def commit_late(committer):
            Path("first has read").touch()
            wait_for("second waits")
            commit(committer)

        FolderCommitter.commit = commit_late
        update("model", "day1.csv")
    elif role == "second":
        lock._SECONDS_BEFORE_NOTICE = 0
        logging.getLogger(lock.__name__).addFilter(lambda record: Path("second waits").touch())
        wait_for("first has read")
        update("model", "day2.csv")
    else:
        for folder in folders:
            update(folder, "day1.parquet")


if __name__ == "__main__":
    main(*sys.argv[1:])
