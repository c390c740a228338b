import errno

import pytest

import headrace as hr
from headrace.dataset.pieces import Piece
from headrace.dataset.shelf import Shelf


@pytest.fixture
def rows_written(monkeypatch):
    """The length of each piece that is written."""
    lengths, write = [], Piece.write

    def counted(piece, start_pass):
        lengths.append(len(piece.rows))
        return write(piece, start_pass)

    monkeypatch.setattr(Piece, "write", counted)
    return lengths


@pytest.fixture
def interrupt(monkeypatch):
    """Runs a write whose disk is full for all parts but those of its first rows."""

    def interrupted(dataset, *arguments, **options):
        add = Shelf.add

        def add_only_first(shelf, receipt):
            if receipt.start:
                raise OSError(errno.ENOSPC, "No space left on device")
            add(shelf, receipt)

        with monkeypatch.context() as patched:
            patched.setattr(Shelf, "add", add_only_first)
            with pytest.raises(hr.HeadraceError, match="No space left"):
                dataset.to_parquet(*arguments, **options)

    return interrupted
