"""The ranks on a machine unpack a compressed file once. Locks hold between threads as between processes."""

import gzip
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import headrace as hr
from headrace.io.text import unpacking
from headrace.runtime.scratch import Scratch


@pytest.fixture(autouse=True)
def temporary(monkeypatch, tmp_path):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))


def test_ranks_share_copies_that_outlast_their_maker_and_follow_the_file(monkeypatch, tmp_path):
    def opened(rank):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        return hr.Dataset(files, device="cpu")

    files, written, write = [tmp_path / f"{number}.csv.gz" for number in range(3)], [], unpacking._write_lines
    for number, file in enumerate(files):
        file.write_bytes(gzip.compress(f"id,name\n{number},a\n".encode()))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(unpacking, "_write_lines", lambda *given: (written.append(given[0]), write(*given)))
    first, second = opened(0), opened(1)
    del first
    assert (second.to_arrow()["id"].to_pylist(), len(written)) == ([0, 1, 2], 3)
    files[1].write_bytes(gzip.compress(b"id,name\n7,a\n"))
    assert (opened(0).to_arrow()["id"].to_pylist(), len(written)) == ([0, 7, 2], 4)


@pytest.mark.parametrize("fails", [False, True])
def test_a_rank_never_takes_a_copy_that_is_half_written(fails):
    first, second, began = Scratch(), Scratch(), threading.Event()

    def read():
        began.set()
        with second.shared_file("name") as (path, is_whole):
            return path.read_text() if is_whole else None

    with ThreadPoolExecutor(1) as pool:
        try:
            with first.shared_file("name") as (path, _):
                path.write_text("half")
                found = pool.submit(read)
                began.wait()
                path.write_text(str(1 / (not fails)))
        except ZeroDivisionError:
            assert fails
    assert found.result() == (None if fails else "1.0")
