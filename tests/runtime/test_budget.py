from types import SimpleNamespace

import psutil
import pytest
import torch

from headrace.runtime import memory
from headrace.runtime.cgroups import cgroup_cores, cgroup_room
from headrace.runtime.memory import Budget, budget_for


def fake_process(root, groups, mount, files):
    texts = {"cgroup": groups, "mountinfo": f"1 0 8:1 / / rw - ext4 /dev/a rw\n2 1 0:2 {mount}\n", **files}
    for name, text in texts.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def version_2(folder, limit, used, high="max"):
    files = {"max": limit, "high": high, "current": used, "stat": "anon 1\nactive_file 30\ninactive_file 70"}
    return {f"{folder}/memory.{name}": f"{text}\n" for name, text in files.items()}


@pytest.mark.parametrize(
    ("own", "parent", "room"),
    [
        ((1000, 500), ("max", 900), 600),
        ((1000, 500), (1100, 900), 300),
        ((1000, 500, 700), ("max", 900), 300),
        (("max", 500), ("max", 900), None),
    ],
)
def test_cgroup_version_2(tmp_path, own, parent, room):
    files = version_2("fs/pod/job", *own) | version_2("fs/pod", *parent)
    mount = f"/ {tmp_path}/fs rw shared:4 - cgroup2 cgroup2 rw"
    assert cgroup_room(fake_process(tmp_path, "0::/pod/job\n", mount, files)) == room


@pytest.mark.parametrize(("limit", "room"), [(1000, 600), (9223372036854771712, None)])
def test_cgroup_version_1_in_a_container(tmp_path, limit, room):
    files = {"limit_in_bytes": str(limit), "usage_in_bytes": "500", "stat": "total_inactive_file 100"}
    files = {f"fs/memory.{name}": text for name, text in files.items()}
    mount = f"/docker/abc {tmp_path}/fs rw - cgroup cgroup rw,memory"
    assert cgroup_room(fake_process(tmp_path, "5:cpu:/x\n4:memory:/docker/abc\n", mount, files)) == room


def test_a_system_without_cgroups(tmp_path):
    assert cgroup_room(tmp_path) is cgroup_cores(tmp_path) is None


@pytest.mark.parametrize(("own", "parent", "cores"), [(250, "max", 3), (800, 50, 1), ("max", "max", None)])
def test_the_cpu_quota_of_cgroup_version_2(tmp_path, own, parent, cores):
    files = {"fs/pod/job/cpu.max": f"{own} 100\n", "fs/pod/cpu.max": f"{parent} 100\n"}
    mount = f"/ {tmp_path}/fs rw - cgroup2 cgroup2 rw"
    assert cgroup_cores(fake_process(tmp_path, "0::/pod/job\n", mount, files)) == cores


@pytest.mark.parametrize(("quota", "cores"), [(400, 4), (-1, None)])
def test_the_cpu_quota_of_cgroup_version_1(tmp_path, quota, cores):
    files = {"fs/cpu.cfs_quota_us": f"{quota}\n", "fs/cpu.cfs_period_us": "100\n"}
    mount = f"/docker/abc {tmp_path}/fs rw - cgroup cgroup rw,cpu,cpuacct"
    groups = "5:cpu,cpuacct:/docker/abc\n4:cpuset:/x\n"
    assert cgroup_cores(fake_process(tmp_path, groups, mount, files)) == cores


@pytest.mark.parametrize(("allowed", "host"), [(None, 1500), (20_000, 1500), (2000, 300)])
def test_ranks_share_the_least_of_what_the_host_and_the_cgroup_allow(monkeypatch, allowed, host):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10_000))
    monkeypatch.setattr(memory, "cgroup_room", lambda: allowed)
    assert budget_for(torch.device("cpu"), None) == Budget(host, host)


@pytest.mark.parametrize(("gpus", "index", "share"), [(4, 3, 6000), (2, 1, 3000), (1, 0, 1500), (4, 0, 1500)])
def test_ranks_on_one_gpu_share_it(monkeypatch, gpus, index, share):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (10_000, 80_000))
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda device: 0)
    assert budget_for(torch.device("cuda", index), None).device == share
