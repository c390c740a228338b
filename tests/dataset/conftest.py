import errno

import pytest

import headrace as hr
from headrace.dataset.write_task import WriteTask
from headrace.io.commit.staging import StagingFolder


@pytest.fixture
def rows_written(monkeypatch):
    """The length of each piece that is written."""
    lengths, write = [], WriteTask.write

    def counted(piece, start_pass):
        lengths.append(len(piece.rows))
        return write(piece, start_pass)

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
