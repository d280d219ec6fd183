"""The limits that a cgroup sets on cores and memory."""

import pytest

from gpuwatch.capture.core import cgroups


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/job/task", {"job/cpu.max": "250000 100000", "job/task/cpu.max": "max 100000"}, 2.5),
        ("0::/", {"cpu.max": "max 100000"}, None),
        (
            "3:cpu,cpuacct:/box",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_the_cgroup_quota(lab, membership, files, cores):
    for name, text in files.items():
        lab.write(text, name, prelude="")
    assert cgroups.cpu_quota(lab.folder, lab.write(membership, "cgroup", prelude="")) == cores


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/task", {"job/memory.max": "1000", "job/memory.current": "900", "job/task/memory.max": "max"}),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": "1000", "memory/job/memory.usage_in_bytes": "900"}),
    ],
    ids=["v2", "v1"],
)
def test_a_cgroups_memory_leaves_out_cached_files(lab, membership, files):
    folder, events = ("job", "events") if membership[0] == "0" else ("memory/job", "oom_control")
    files |= {f"{folder}/memory.stat": "anon 600\ninactive_file 300", f"{folder}/memory.{events}": "oom 3\noom_kill 2"}
    for name, text in files.items():
        lab.write(text, name, prelude="")
    assert cgroups.memory(lab.folder, lab.write(membership, "cgroup", prelude="")) == ([(600, 1000)], 2)
