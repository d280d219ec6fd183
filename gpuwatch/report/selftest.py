"""The result of `gpuwatch doctor --test`, as plain text for a bug report. It names no host, user or UUID."""

from collections import Counter

from gpuwatch.analysis.diagnosis import Diagnosis, GpuSummary
from gpuwatch.printable import one_line
from gpuwatch.selftest import Check


def render_selftest(machine: Diagnosis, gpu: GpuSummary | None, checks: list[Check]) -> str:
    failed = sum(not check.passed for check in checks)
    names = Counter(each.name for each in machine.devices)
    facts = {"GPUs": ", ".join(f"{count} x {name}" for name, count in names.items()) or "none"}
    facts |= {"Tested on": f"{gpu.label} ({'in use' if gpu.held_by_others else 'free'})"} if gpu else {}
    facts |= {name: value for host in machine.hosts for name, value in host.facts.items()}
    width = max(len(name) for name in (*facts, *(check.name for check in checks)))
    lines = [
        f"gpuwatch doctor --test: {f'{failed} of {len(checks)} checks failed' if failed else 'all checks passed'}",
        "",
        *(f"{'ok  ' if each.passed else 'FAIL'}  {each.name:{width}}  {each.result}" for each in checks),
        "",
        *(f"{name:{width + 6}}  {value}" for name, value in facts.items()),
        *(f"Not measured: {reason}" for reason in machine.not_measured),
    ]
    return "".join(f"{one_line(line)}\n" for line in lines)
