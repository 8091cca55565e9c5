from pathlib import Path

import pytest

from finetune.utils import host_memory
from finetune.utils.host_memory import free_host_bytes

MIB = 2**20
VERSIONS = {
    1: ("4:cpu,memory:{}", "cgroup cgroup rw,cpu,memory", str(2**63 - 4096)),
    2: ("0::{}", "cgroup2 cgroup2 rw", "max"),
}


def mount(monkeypatch, version, cgroup, root, groups):
    """Lay out cgroups. `groups` has each folder's limit, usage and page cache, in MiB."""
    line, kind, unlimited = VERSIONS[version]
    monkeypatch.setattr(host_memory, "PROC", Path())
    Path("cgroup").write_text(f"5:pids:/elsewhere\n{line.format(cgroup)}\n")
    Path("mountinfo").write_text(
        "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n"
        f"2 1 0:2 {root} {Path('fs').absolute()} rw shared:9 - {kind}\n"
    )
    names = ["memory.limit_in_bytes", "memory.usage_in_bytes"], ["memory.max", "memory.current"]
    prefix = "total_" if version == 1 else ""
    for name, (limit, usage, cache) in groups.items():
        (folder := Path("fs", name)).mkdir(parents=True, exist_ok=True)
        (folder / names[version - 1][0]).write_text(f"{limit * MIB if limit else unlimited}\n")
        (folder / names[version - 1][1]).write_text(f"{usage * MIB}\n")
        stat = (f"{prefix}{age}_file {cache * MIB // 2}\n" for age in ("active", "inactive"))
        (folder / "memory.stat").write_text("".join(stat))


@pytest.mark.parametrize("version", VERSIONS)
def test_the_limit_of_a_slurm_job_counts_with_all_that_its_tasks_use(monkeypatch, version):
    groups = {"slurm": (900, 200, 0), "slurm/job": (100, 90, 20), "slurm/job/task": (None, 5, 0)}
    mount(monkeypatch, version, "/slurm/job/task", "/", groups | {"slurm/other": (1, 1, 0)})
    assert free_host_bytes() == 30 * MIB


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(("cgroup", "root"), [("/", "/"), ("/docker/a", "/docker/a"), ("/a", "/b")])
def test_the_limit_of_a_container_counts(monkeypatch, version, cgroup, root):
    mount(monkeypatch, version, cgroup, root, {"": (64, 24, 0)})
    assert free_host_bytes() == 40 * MIB


def test_without_a_limit_the_hosts_free_memory_counts(monkeypatch):
    mount(monkeypatch, 2, "/user", "/", {"user": (None, 5, 0)})
    assert (host_memory.cgroup_free_bytes(), free_host_bytes() > 100 * MIB) == (None, True)
