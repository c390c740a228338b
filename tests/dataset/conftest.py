import errno
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

import headrace as hr
from headrace.dataset.output import WriteTask
from headrace.io.commit import lock
from headrace.io.commit.staging import StagingFolder


@pytest.fixture
def rows_written(monkeypatch):
    """The length of each task that is written."""
    lengths, write = [], WriteTask.write

    def counted(task, start_pass):
        lengths.append(len(task.rows))
        return write(task, start_pass)

    monkeypatch.setattr(WriteTask, "write", counted)
    return lengths


@pytest.fixture
def interrupt(monkeypatch):
    """Runs a write whose disk is full for all parts but those of its first rows."""

    def interrupted(dataset, *arguments, **options):
        add = StagingFolder.add

        def add_only_first(staging, manifest):
            if manifest.start:
                raise OSError(errno.ENOSPC, "No space left on device")
            add(staging, manifest)

        with monkeypatch.context() as patched:
            patched.setattr(StagingFolder, "add", add_only_first)
            with pytest.raises(hr.HeadraceError, match="No space left"):
                dataset.to_parquet(*arguments, **options)

    return interrupted


@pytest.fixture
def alive(monkeypatch):
    """In its block, a committer renews its lease exactly while another writer waits to see if it does."""
    monkeypatch.setattr(lock, "_RENEWAL_SECONDS", 0.05)

    @contextmanager
    def renewing(committer):
        lease = committer._lock

        def until_renewed(seconds):
            before = lease._read()
            while lease._read() == before:
                lease._rewriting.release()
                time.sleep(seconds)
                lease._rewriting.acquire()

        with lease._rewriting, monkeypatch.context() as patched:
            patched.setattr(lock, "time", SimpleNamespace(sleep=until_renewed, time=time.time))
            yield

    return renewing
