"""A write that stalls, or runs out of disk, after some parts. The tests run it as a process of its own."""

import resource
import signal
import sys
import time

import headrace as hr
from headrace import ops
from headrace.io.commit import output_committer
from headrace.io.commit.staging import StagingFolder

FILES, FINISHED = 6, 2


def features(source, device):
    raw = hr.Dataset(source, device=device, memory_limit="200KB")
    return hr.Workflow((["id"] >> ops.Categorify() >> ops.Rename(name="code")) + ["id"]).fit_transform(raw)


def main(fate, source, out, device):
    add, added = StagingFolder.add, []

    def add_until_fate(staging, manifest):
        if len(added) >= FINISHED and fate == "stall":
            time.sleep(600)
        added.append(manifest)
        add(staging, manifest)
        if len(added) == FINISHED and fate == "fill":
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    StagingFolder.add, output_committer._SECONDS_BEFORE_RECORD = add_until_fate, 0
    try:
        features(source, device).to_parquet(out, output_files=FILES, overwrite=True)
    except hr.HeadraceError as error:
        print(error)


if __name__ == "__main__":
    main(*sys.argv[1:])
