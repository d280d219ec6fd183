"""Chrome trace events, for Perfetto. Each group of GPUs is a process; the run's phases and findings are one more."""

import json
import math
from collections.abc import Iterator
from typing import Any

from gpuwatch.analysis.diagnosis import Diagnosis, Group, Span
from gpuwatch.report import wording

Event = dict[str, Any]

_RUN = 1  # the first process id; Perfetto keeps 0 for the kernel's idle task


def render_trace(diagnosis: Diagnosis) -> str:
    events = list(_run_events(diagnosis))
    for pid, group in enumerate(diagnosis.groups, start=_RUN + 1):
        events += _group_events(pid, group, diagnosis)
    about = {"command": diagnosis.command, "headline": diagnosis.headline, "virtual": diagnosis.virtual}
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms", "otherData": about}) + "\n"


def _run_events(diagnosis: Diagnosis) -> Iterator[Event]:
    yield _name("process", _RUN, 0, wording.DRY_RUN if diagnosis.virtual else "Run")
    yield _name("thread", _RUN, 1, "phases")
    for start, end, phase in diagnosis.timeline.phases:
        yield _slice(_RUN, 1, "phase", phase, (start, end))
    # Slices on one thread must nest, and the spans of findings overlap freely.
    for tid, finding in enumerate(diagnosis.findings, start=2):
        if finding.span:
            yield _name("thread", _RUN, tid, finding.id)
            location = str(finding.location) if finding.location else None
            details = {"title": finding.title, "severity": finding.severity, "location": location}
            yield _slice(_RUN, tid, "finding", finding.id, finding.span) | {"args": details}


def _group_events(pid: int, group: Group, diagnosis: Diagnosis) -> Iterator[Event]:
    track = group.track
    yield _name("process", pid, 0, f"{group.title} (virtual)" if diagnosis.virtual else group.title)
    counters = [
        ("utilization", "percent", track.utilization),
        ("lowest utilization", "percent", track.utilization_low),
        ("memory", "MiB", track.memory),
        ("module calls", "observed", track.module_calls),
        *((f"idle: {cause}", "share", shares) for cause, shares in track.idle.items()),
    ]
    for name, unit, values in counters:
        for time, value in zip(diagnosis.timeline.times, values or [], strict=False):
            if value is not None and math.isfinite(value):
                yield {"ph": "C", "pid": pid, "name": name, "ts": _microseconds(time), "args": {unit: value}}
    if track.stalls:
        yield _name("thread", pid, 1, "longest stalls")
    for start, end, cause in track.stalls:
        yield _slice(pid, 1, "stall", cause, (start, end))


def _name(kind: str, pid: int, tid: int, name: str) -> Event:
    return {"ph": "M", "pid": pid, "tid": tid, "name": f"{kind}_name", "args": {"name": name}}


def _slice(pid: int, tid: int, category: str, name: str, span: Span) -> Event:
    start, end = map(_microseconds, span)
    return {"ph": "X", "pid": pid, "tid": tid, "cat": category, "name": name, "ts": start, "dur": end - start}


def _microseconds(seconds: float) -> int:
    return round(seconds * 1e6)
