"""The limits that Slurm, Docker and Kubernetes put on a process, in either version of Linux's cgroups."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


class Memory(NamedTuple):
    limits: list[tuple[int, int]]  # bytes in use and allowed, for each cgroup that has a limit
    kills: int | None  # by the out-of-memory killer


def cpu_quota(root: Path = ROOT, membership: Path = MEMBERSHIP) -> float | None:
    """Returns the lowest limit, in cores."""
    quotas = []
    for folder in _folders(root, membership, "cpu"):
        version_1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        limit = (_read(folder / "cpu.max") or version_1).split()
        if limit and limit[0].isdigit():
            quotas.append(int(limit[0]) / int(limit[1]))
    return min(quotas, default=None)


def memory(root: Path = ROOT, membership: Path = MEMBERSHIP) -> Memory:
    limits, kills = [], None
    for folder in _folders(root, membership, "memory"):
        if kills is None:
            kills = read_counters(folder / "memory.events", folder / "memory.oom_control").get("oom_kill")
        limit = _read(folder / "memory.max", folder / "memory.limit_in_bytes")
        if limit.isdigit() and (used := _read(folder / "memory.current", folder / "memory.usage_in_bytes")):
            # Linux drops cached files before it kills anything.
            counters = read_counters(folder / "memory.stat")
            cached = sum(counters.get(f"total_{key}", counters.get(key, 0)) for key in ("active_file", "inactive_file"))
            limits.append((int(used) - cached, int(limit)))
    return Memory(limits, kills)


def read_counters(*paths: Path) -> dict[str, int]:
    """Reads a file with a name and a number on each line."""
    return {name: int(number) for name, number in map(str.split, _read(*paths).splitlines())}


def _folders(root: Path, membership: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup, and then each one above it."""
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            yield from (root / controllers / level.relative_to("/") for level in (Path(group), *Path(group).parents))


def _read(*paths: Path) -> str:
    """Reads the first file that exists."""
    for path in paths:
        try:
            return path.read_text().strip()
        except OSError:
            continue
    return ""
