"""Programs from the tests' fork server behave as those of a new interpreter do."""

import os
import signal
import subprocess

import pytest

from tests.forkserver import forked_python

pytestmark = pytest.mark.slow


def run(program, *arguments, **options):
    command = [forked_python(), "-c", program, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, **options)


def test_a_program_gets_its_own_surroundings_and_ends_as_python_does(tmp_path):
    program = "import atexit, os, sys\n"
    program += "atexit.register(print, os.getcwd(), os.environ['A'], input(), sys.argv); 1 / 0"
    done = run(program, "b c", cwd=tmp_path, env=os.environ | {"A": "a"}, input="in")
    assert (done.returncode, done.stdout) == (1, f"{tmp_path.resolve()} a in ['-c', 'b c']\n")
    assert "ZeroDivisionError" in done.stderr


def test_successive_programs_hash_and_draw_differently():
    program = "import numpy, torch; print(hash('a'), numpy.random.rand(), torch.rand(1, dtype=float).item())"
    hashes, *draws = zip(*(run(program).stdout.split() for _ in range(4)), strict=True)
    assert [len(set(each)) for each in (hashes[:3], *draws)] == [3, 4, 4]


def test_the_servers_outlive_a_pause_of_their_programs():
    run("import os, signal; os.kill(os.getppid(), signal.SIGSTOP); os.kill(os.getppid(), signal.SIGCONT)")
    assert [run("print(1)").stdout for _ in range(3)] == ["1\n"] * 3


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_program(number):
    command = [forked_python(), "-u", "-c", "import time; print(); time.sleep(200); print('alive')"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert (process.stdout.read(), process.wait()) == (b"", -number)
