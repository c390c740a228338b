"""Two simulated machines, which share a cable and the test's folder, but no temporary folder.

Each has its own network, mounts and host name. They live in namespaces that end with the test, and reach
nothing but each other.
"""

import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from tests.distributed.launching import run_python

ADDRESSES, INTERFACE = ("192.0.2.1", "192.0.2.2"), "cable"
NAMESPACES = ["--net", "--mount", "--uts"]
EXECUTE = ["-c", "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])"]


def torchrun_on_two_machines(script, *arguments, private, device):
    """Run one rank on each machine. What either writes in the `private` folders is hidden from the other."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--master-addr={ADDRESSES[0]}"]
    variables = {"GLOO_SOCKET_IFNAME": INTERFACE, "NCCL_SOCKET_IFNAME": INTERFACE, "TMPDIR": private[0]}
    with _two_machines(private) as entrances:
        commands = [
            [*EXECUTE, *enter, *launcher, f"--node-rank={node}", script, *arguments]
            for node, enter in enumerate(entrances)
        ]
        return run_python(*commands, device=device, variables=[variables] * 2)


@contextmanager
def _two_machines(private):
    """For each, the start of a command line that runs there."""
    if not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
        pytest.skip("needs iproute2 and util-linux")
    if subprocess.run(["unshare", *NAMESPACES, "true"], capture_output=True).returncode:
        pytest.skip("namespaces are not permitted")
    with ExitStack() as running:
        # A namespace lasts as long as its `cat`, which ends when its input is closed.
        holder, pipes = ["unshare", *NAMESPACES, "sh", "-c", "echo; exec cat"], subprocess.PIPE
        holders = [
            running.enter_context(subprocess.Popen(holder, stdin=pipes, stdout=pipes)) for _ in ADDRESSES
        ]
        assert all(each.stdout.readline() for each in holders)
        entrances = [["nsenter", f"--target={each.pid}", *NAMESPACES, "--wd"] for each in holders]
        peer = f"peer name {INTERFACE} netns {holders[1].pid}"
        _run(entrances[0], f"ip link add name {INTERFACE} type veth {peer}".split())
        for enter, address in zip(entrances, ADDRESSES, strict=True):
            _run(enter, ["hostname", address])
            _run(enter, ["ip", "address", "add", f"{address}/24", "dev", INTERFACE])
            for interface in ("lo", INTERFACE):
                _run(enter, ["ip", "link", "set", interface, "up"])
            for folder in private:
                folder.mkdir(exist_ok=True)
                _run(enter, ["mount", "-t", "tmpfs", "none", folder])
        yield entrances


def _run(enter, command):
    subprocess.run([*enter, *command], check=True, timeout=30)
