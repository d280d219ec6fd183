"""Sums samples into flame graphs and lists of hot lines."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from gpuwatch.analysis import words
from gpuwatch.analysis.diagnosis import FlameNode, HostLine, HostTime
from gpuwatch.analysis.recorded.process import Process
from gpuwatch.analysis.timing.activities import Activity
from gpuwatch.analysis.timing.samples import Samples
from gpuwatch.recording.facts import Frame

_THINNEST, _DEEPEST, _LISTED = 0.002, 60, 8
_PLUMBING = re.compile(r"(call_impl(\.<locals>\.inner)?|^inner|decorate_context|^_run_(module_as_main|code))$")


@dataclass
class _Node:
    user: bool = False
    by_cause: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    children: dict[str, _Node] = field(default_factory=dict)


def flame(samples: Samples, weights: dict[str, np.ndarray], label: str) -> FlameNode | None:
    """`weights` has each sample's seconds, by cause."""
    process, root = samples.process, _Node()
    for cause, seconds in weights.items():
        for stack, total in samples.by_stack(seconds).items():
            node = root
            node.by_cause[cause] += total
            frames = [
                frame for frame in process.stacks.frames(stack) if frame.user or not _PLUMBING.search(frame.function)
            ]
            for frame in frames[:_DEEPEST]:
                node = node.children.setdefault(_label(process, frame), _Node(frame.user))
                node.by_cause[cause] += total
    return _freeze(label, root, _THINNEST * sum(root.by_cause.values())) if root.by_cause else None


def _label(process: Process, frame: Frame) -> str:
    in_library = re.sub(r".*(-packages|python[\d.]+)[/\\]", "", frame.file)
    return f"{frame.function} ({process.code.short_path(frame.file) if frame.user else in_library}:{frame.line})"


def _freeze(label: str, node: _Node, thinnest: float) -> FlameNode:
    children = [
        _freeze(name, child, thinnest)
        for name, child in node.children.items()
        if sum(child.by_cause.values()) >= thinnest
    ]
    cause = max(node.by_cause, key=node.by_cause.__getitem__)
    return FlameNode(
        label, sum(node.by_cause.values()), cause, node.user, sorted(children, key=lambda child: -child.seconds)
    )


def modules_during(samples: Samples, weights: np.ndarray) -> list[HostLine]:
    process, total = samples.process, float(samples.seconds[samples.steady].sum())
    hot = samples.hot_modules(weights)[:_LISTED]
    return [
        HostLine(f"{process.modules.name(module)} ({process.modules.kind(module)})", seconds / total)
        for module, seconds in hot
    ]


def host_time(samples: Samples) -> HostTime | None:
    if not samples.long_enough:
        return None
    process, steady = samples.process, samples.seconds * samples.steady
    collecting = np.minimum(samples.collecting, steady)
    weights = {each.label: (steady - collecting) * (samples.activity == each) for each in Activity}
    weights[Activity.GARBAGE_COLLECTION.label] = collecting
    totals = {label: float(seconds.sum(dtype=np.float64)) for label, seconds in weights.items() if seconds.any()}
    total, graph = sum(totals.values()), flame(samples, weights, "steady training")
    frames, lines = {stack: process.stacks.user_frame(stack) for stack in samples.by_stack(steady)}, []
    for frame, seconds in samples.hot_lines(steady)[:_LISTED]:
        stacks = [stack for stack, each in frames.items() if each and each.place == frame.place]
        activity = Activity(int(np.bincount(samples.activity, steady * np.isin(samples.stack, stacks)).argmax()))
        label = f"{process.code.location_of(frame)} {words.code(process.code.line_of(frame), 70)}"
        lines.append(HostLine(label, seconds / total, activity.label))
    activities = {label: seconds / total for label, seconds in sorted(totals.items(), key=lambda pair: -pair[1])}
    return HostTime(activities=activities, lines=lines, flame=graph) if graph else None
