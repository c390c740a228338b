"""A folder is replaced in one step, and read as one version, whatever is killed and when."""

import errno
import fcntl
import os
import shutil
import sys
import threading
from itertools import count
from pathlib import Path

import pytest

import headrace as hr
from headrace.io.commit import folders, lock
from headrace.io.commit.folders import FolderCommitter, read_whole

FILES = ("a", "b", "inner/c")


@pytest.fixture(params=["exchange", "two renames"])
def out(request, tmp_path, monkeypatch):
    if request.param == "two renames":
        monkeypatch.setattr(folders, "_exchange", lambda first, second: False)
    return tmp_path / "parent" / "out"


def committer(path, overwrite=True):
    return FolderCommitter(path, overwrite=overwrite, is_ours=lambda entry: True)


def fill(folder, version):
    (folder / "inner").mkdir(parents=True)
    for name in FILES:
        (folder / name).write_text(version)


def save(path, version, overwrite=True):
    with committer(path, overwrite) as saving:
        fill(saving.staging, version)
        saving.commit()


def versions_in(folder):
    return {(folder / name).read_text() for name in FILES}


def beside(path):
    return sorted(entry.name for entry in path.parent.iterdir())


def at_each_line(work, action):
    """Run `work`, and call `action` before each line of the committer's code."""

    def trace(frame, event, argument):
        if Path(frame.f_code.co_filename).parent != Path(folders.__file__).parent:
            return None
        if event == "line":
            action()
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(earlier)


def test_a_kill_at_any_line_leaves_the_old_or_the_new_and_the_next_save_sweeps(out, tmp_path):
    save(out, "old")
    states = {}

    def keep_state():
        files = sorted(out.parent.rglob("*"))
        key = tuple((file, file.is_file() and file.read_text()) for file in files)
        if key not in states:
            states[key] = shutil.copytree(out.parent, tmp_path / str(len(states))) / out.name

    at_each_line(lambda: save(out, "new"), keep_state)
    found = [read_whole(path, versions_in) for path in states.values()]
    olds = found.count({"old"})
    assert 1 < olds < len(found)
    assert found == [{"old"}] * olds + [{"new"}] * (len(found) - olds)
    for path, (version,) in zip(states.values(), found, strict=True):
        assert read_whole(path / "inner", lambda folder: (folder / "c").read_text()) == version
        with pytest.raises(hr.HeadraceError, match="already exists"):
            save(path, "next", overwrite=False)
        save(path, "next")
        assert (versions_in(path), beside(path)) == ({"next"}, ["out"])


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems may not exchange names here.")
def test_other_programs_find_a_folder_at_the_path_at_every_moment(tmp_path):
    save(tmp_path / "out", "old")
    seen = set()
    at_each_line(
        lambda: save(tmp_path / "out", "new"), lambda: seen.add(tuple(versions_in(tmp_path / "out")))
    )
    assert seen == {("old",), ("new",)}


# An interrupt just after a file is opened leaves it for the garbage collector to close.
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_line_leaves_the_old_or_the_new_and_no_lock(out, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(lock.time, "sleep", lambda seconds: pytest.fail("A lock is still held."))
    found = set()
    for stop in count():
        save(out, "old")
        assert beside(out) == ["out"]
        lines = count()

        def interrupt(stop=stop, lines=lines):
            if next(lines) == stop:
                raise KeyboardInterrupt

        try:
            at_each_line(lambda: save(out, "new"), interrupt)
            break
        except KeyboardInterrupt:
            found.add(tuple(versions_in(out)))
    assert found == {("old",), ("new",)}


@pytest.mark.parametrize("overlap", range(len(FILES)))
def test_a_save_in_the_middle_of_a_read_makes_it_begin_again(out, overlap):
    save(out, "old")
    reads = count()

    def read(folder):
        found = set()
        for name in FILES:
            if next(reads) == overlap:
                save(out, "new")
            found.add((folder / name).read_text())
        if len(found) > 1 and overlap == 1:
            raise hr.HeadraceError("The files do not match.")
        return found

    assert read_whole(out, read) == {"new"}


def test_a_reader_that_keeps_losing_makes_the_saver_wait(out, monkeypatch):
    save(out, "0")
    saves, progress = [], threading.Semaphore(0)
    monkeypatch.setattr(folders.time, "sleep", lambda seconds: progress.release())

    def save_next(version):
        save(out, version)
        progress.release()

    def read(folder):
        first = (folder / "a").read_text()
        saves.append(threading.Thread(target=save_next, args=[str(len(saves) + 1)]))
        saves[-1].start()
        progress.acquire()  # The save has finished, or is waiting.
        return {first} | versions_in(folder)

    assert read_whole(out, read) == {"2"}
    for thread in saves:
        thread.join()
    assert (versions_in(out), beside(out)) == ({"3"}, ["out"])


def test_a_second_saver_waits_and_leaves_the_first_ones_files_alone(out, monkeypatch):
    is_waiting = threading.Event()
    monkeypatch.setattr(lock.time, "sleep", lambda seconds: is_waiting.set())
    second = threading.Thread(target=save, args=[out, "second"])
    with committer(out) as first:
        fill(first.staging, "first")
        second.start()
        assert is_waiting.wait(60)
        first.commit()
        assert versions_in(out) == {"first"}
    second.join()
    assert (versions_in(out), beside(out)) == ({"second"}, ["out"])


def test_all_is_flushed_before_the_swap_and_the_swap_before_any_deletion(out, monkeypatch):
    save(out, "old")
    events, remove = [], shutil.rmtree

    def note(event):
        events.append((event, *read_whole(out, versions_in)))

    monkeypatch.setattr(os, "fsync", lambda descriptor: note(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(shutil, "rmtree", lambda path: (note("delete"), remove(path)))
    save(out, "new")
    assert {(path.stat().st_ino, "old") for path in (out, *out.rglob("*"))} <= set(events)
    assert events.index((out.parent.stat().st_ino, "new")) < events.index(("delete", "new"))


def test_new_parents_are_flushed_too(tmp_path, monkeypatch):
    flushed = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.add(os.fstat(descriptor).st_ino))
    save(tmp_path / "runs/today/out", "new")
    assert flushed == {path.stat().st_ino for path in (tmp_path, *tmp_path.rglob("*"))}


def test_what_the_first_release_left_is_recovered_and_swept(out, caplog):
    fill(out.with_name(".out.replaced-0123abcd"), "old")
    fill(out.with_name(".out.unfinished-89abcdef"), "half")
    fill(out.with_name(".out2.unfinished-89abcdef"), "another's")
    assert read_whole(out, versions_in) == {"old"}
    assert ".out.replaced-0123abcd" in caplog.text
    with pytest.raises(hr.HeadraceError, match="No space left"), committer(out):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert (versions_in(out), beside(out)) == ({"old"}, [".out2.unfinished-89abcdef", "out"])


def test_reading_writes_nothing(out):
    save(out, "old")

    def state():
        return {path: path.stat().st_ctime_ns for path in (out.parent, *out.parent.rglob("*"))}

    before = state()
    assert read_whole(out, versions_in) == {"old"}
    assert state() == before


def test_a_file_system_without_locks_is_written_too(out, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    save(out, "old")
    save(out, "new")
    assert (read_whole(out, versions_in), beside(out)) == ({"new"}, ["out"])


def test_a_forked_child_leaves_the_save_to_its_parent(out, monkeypatch):
    with committer(out) as saving:
        fill(saving.staging, "new")
        with monkeypatch.context() as child:
            child.setattr(os, "getpid", lambda: -1)
            saving.__exit__(SystemExit, SystemExit(), None)
        assert ".out.headrace-lock" in beside(out)
        saving.commit()
    assert versions_in(out) == {"new"}


def test_a_path_at_which_no_folder_could_be_is_refused(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    for path in (tmp_path / "loop", tmp_path / ("x" * 300)):
        for use in (lambda path: save(path, "new"), lambda path: read_whole(path, versions_in)):
            with pytest.raises(hr.HeadraceError, match=f"Cannot open {path}"):
                use(path)


@pytest.mark.skipif(os.geteuid() == 0, reason="root may delete from any folder")
def test_an_old_version_with_a_read_only_folder_is_removed_too(out):
    save(out, "old")
    (out / "inner").chmod(0o555)
    save(out, "new")
    assert (versions_in(out), beside(out)) == ({"new"}, ["out"])
