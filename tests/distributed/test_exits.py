import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("ending", "status", "output"),
    [
        ("pass", 0, "left"),
        ("sys.exit()", 0, "left"),
        ("sys.exit(0)", 0, "left"),
        ("threading.Thread(target=sys.exit, args=[1]).start()", 0, "left"),
        ("sys.exit(3)", 3, ""),
        ("sys.exit('why')", 1, ""),
        ("1 / 0", 1, ""),
    ],
)
def test_a_rank_leaves_the_group_only_after_success(ending, status, output):
    program = "import sys, threading; from headrace.distributed.exits import leave_after_success\n"
    program += f"leave_after_success(lambda: print('left'))\n{ending}"
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stdout.strip()) == (status, output)
