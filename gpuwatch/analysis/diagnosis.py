"""What the analysis concludes. Reports format these objects and judge nothing.

Shares run from 0 to 1. Times are seconds since the run began. What was not measured is None.
"""

from __future__ import annotations

from pathlib import PureWindowsPath
from typing import Literal

from msgspec import Struct, field

Severity = Literal["critical", "warning", "info"]
Span = tuple[float, float]


class Location(Struct, frozen=True):
    """A line of the user's code. `excerpt` holds it and its neighbours as (number, text), if they were recorded."""

    file: str
    line: int
    function: str = ""
    excerpt: tuple[tuple[int, str], ...] = ()

    @property
    def place(self) -> tuple[str, int]:
        return self.file, self.line

    def __str__(self) -> str:
        """Short enough for a sentence: a file outside the run's directory is shown by its name only."""
        path = PureWindowsPath(self.file)  # which reads either kind of slash
        return f"{path.name if path.root else self.file}:{self.line}"


class Finding(Struct, kw_only=True):
    """One root cause. In its texts, code is written between backticks."""

    id: str = ""  # the registry fills it in
    severity: Severity
    devices: list[str]  # GpuSummary.id of each GPU that it leaves idle
    title: str
    evidence: list[str]
    fix: str
    location: Location | None
    share: float | None = None  # of those GPUs' time that it costs
    speedup: float | None = None  # an estimate of what the fix gains: 2.4 means steps 2.4 times as fast
    speedup_is_ceiling: bool = False  # no fix is likely to remove all of the cost
    in_evaluation: bool = False  # the cost lies there, so the gain is of the whole loop and not of its steps
    diff: str | None = None  # the fix as a unified diff of the user's files
    span: Span | None = None  # when it was seen
    modules: list[str] = []  # ModuleRow.path of the modules involved
    explains_crash: bool = False
    corrupts_training: bool = False
    measurements: dict[str, float] = {}  # the numbers behind the sentences
    roles: dict[str, str] = {}  # by GPU, where its part in the fault differs from the title


class HostLine(Struct):
    """A line or module, and the share of steady time that the host spent in it."""

    label: str
    share: float
    activity: str = ""


class FlameNode(Struct):
    """A frame of a flame graph. `seconds` includes the children's."""

    label: str
    seconds: float
    cause: str  # the ledger entry or activity with most of this time
    user: bool
    children: list[FlameNode] = []


class GpuSummary(Struct, kw_only=True):
    id: str  # the label, prefixed with "host/" in a run on several hosts
    label: str  # "cuda:1", or "card:3" for a GPU that has no CUDA index in this run
    title: str  # "GPU 1"
    host: str
    uuid: str | None
    name: str
    cuda_index: int | None = None
    card_index: int | None  # nvidia-smi's number for it
    ranks: list[int] = []
    state: Literal["working", "idle", "hidden", "unknown"]  # the last if what ran on it was not recorded
    held_by_others: bool = False  # programs outside this run
    module_calls: int = 0
    memory_total: int | None = None
    memory_peak: int | None = None  # bytes by NVML; in a dry run, a lower bound from the tensors
    power_mean: float | None = None  # watts
    clock_mean: float | None = None  # MHz
    busy_share: float | None = None  # of steady training
    loop_busy_share: float | None = None  # of steady training and evaluation together
    idle_by_cause: dict[str, float] | None = None  # with busy_share, adds up to 1
    ledger: dict[str, float] | None = None  # the whole run; adds up to 1
    status: str = ""  # a few words: "busy 91%", "idle 100%", "no work", "hidden"
    sentence: str = ""  # why
    finding: str | None = None  # the id of the finding that explains its idle time
    sentence_is_title: bool = False  # of that finding


class Track(Struct, kw_only=True):
    """A group's part of the timeline. Each list has a value for each of Timeline.times."""

    utilization: list[float | None] | None = None  # mean, in percent
    utilization_low: list[float | None] | None = None  # lowest reading, so that a short stall survives thinning
    memory: list[float | None] | None = None  # MiB
    module_calls: list[int] | None = None  # observed; sampled after the first steps
    idle: dict[str, list[float]] = {}  # share of each bin, by cause
    stalls: list[tuple[float, float, str]] = []  # the longest idle stretches: start, end, cause


class Group(Struct, kw_only=True):
    """GPUs with similar results, shown as one row. In a small run each GPU is a group of its own."""

    title: str  # "GPU 1", "GPUs 1-7", "510 GPUs (ranks 0-2, 4-511)"
    members: list[str]  # GpuSummary.id
    typical: GpuSummary  # the member whose status, sentence and ledger represent the group
    outlier: bool = False
    track: Track = field(default_factory=Track)
    idle_flame: FlameNode | None = None
    idle_modules: list[HostLine] = []  # the modules that the host was in while this GPU waited


class Timeline(Struct, kw_only=True):
    times: list[float] = []  # the middle of each bin
    phases: list[tuple[float, float, str]] = []  # start, end, and START_UP, EVALUATION, WIND_DOWN or HANG


class Cell(Struct):
    calls: int
    outside_wrapper: int  # how many of them ran outside a wrapper that holds the module
    shape: list[int] | None  # of the input, as first seen on this device: under DataParallel, the shard


class ModuleRow(Struct, kw_only=True):
    """A module, or a run of similar siblings. Rows come in tree order."""

    path: str  # unique: "DataParallel.module.down.0"
    name: str  # "0", or "0-11" for folded siblings
    kind: str  # the class
    depth: int
    repeats: int = 1
    wrapper: str | None = None  # for a wrapper: "called 20 times", "never called"
    cells: dict[str, Cell] = {}  # by column
    location: Location | None = None  # the user's calling line


class ModuleMap(Struct, kw_only=True):
    columns: list[str] = []  # "CPU" and Group.title
    rows: list[ModuleRow] = []
    omitted: int = 0  # rows left out of a very large map
    note: str = ""  # how the calls were observed


class HostTime(Struct, kw_only=True):
    """Where the training thread's time went. It says nothing about a GPU."""

    activities: dict[str, float]  # "forward", "backward", "optimizer", "data loading", ...; adds up to 1
    lines: list[HostLine]
    flame: FlameNode


class PhaseTime(Struct):
    """Start-up or the wind-down, with the lines that took most of it. Their shares are of this phase."""

    phase: str
    seconds: float
    lines: list[HostLine]


class Pace(Struct, kw_only=True):
    """Steady throughput."""

    unit: str  # "optimizer step", "forward pass", "batch", "graph replay" or "marked step"
    steps: int
    seconds: float
    step_seconds: float
    step_seconds_error: float | None  # half of a 95% interval
    evaluation_seconds: float = 0.0  # in addition to those steps
    forwards_per_step: float | None = None  # over 1 with gradient accumulation
    rows_per_step: float | None = None  # samples, summed over the ranks


class RankRow(Struct, kw_only=True):
    """Ranks that are in the same state, on the same line."""

    title: str  # "rank 3", "ranks 0-2, 4-7"
    state: str  # "finished", "running", "crashed", "stopped", "missing"
    steps: int | None = None
    waiting_share: float | None = None  # of steady time spent waiting for other ranks
    activity: str = ""  # what it was last seen doing
    location: Location | None = None


class Crash(Struct, kw_only=True):
    kind: str
    message: str
    location: Location | None
    rank: int | None = None
    signal: int | None = None  # then `kind` is its name
    exit_code: int | None = None


class Host(Struct, kw_only=True):
    name: str
    facts: dict[str, str]  # "Driver": "580.65", "torch": "2.13.0+cpu", "CUDA_VISIBLE_DEVICES": "0,1", ...


class Diagnosis(Struct, kw_only=True):
    command: str
    started: float  # seconds since the epoch
    seconds: float
    judged_from: float = 0.0  # of a long run, only the end is judged
    outcome: Literal["finished", "running", "crashed", "stopped"]
    exit_code: int | None = None
    virtual: bool
    hung: bool = False
    headline: str  # the answer in a sentence
    headline_quotes: Literal["finding", "unjudged", None] = None  # the first of those
    notes: list[str] = []  # what qualifies it: a dry run, too short to judge timing, missing ranks
    unjudged: list[str] = []  # why a lack of findings proves nothing about this run; each is a sentence
    findings: list[Finding] = []
    ignored: list[str] = []  # ids that --ignore took out
    devices: list[GpuSummary] = []
    groups: list[Group] = []
    crash: Crash | None = None
    steps: int = 0  # how far the run got
    pace: Pace | None = None
    host_time: HostTime | None = None  # only where no GPU's time was measured
    outside_loop: list[PhaseTime] = []
    ranks: list[RankRow] = []
    module_map: ModuleMap = field(default_factory=ModuleMap)
    timeline: Timeline = field(default_factory=Timeline)
    layers: list[tuple[str, int]] = []  # the class and the bytes of each layer with weights, to tell models apart
    hosts: list[Host] = []
    not_measured: list[str] = []  # each says what and why


class BusyChange(Struct):
    title: str
    before: float | None
    after: float | None


class Comparison(Struct, kw_only=True):
    before: Diagnosis
    after: Diagnosis
    headline: str
    fixed: list[Finding]
    remaining: list[Finding]
    new: list[Finding]
    unchecked: list[Finding] = []  # of the first run, which the second had no way to show
    busy: list[BusyChange]
    speedup: float | None  # achieved, in throughput; None if it was not measured or the runs are not comparable
    speedup_range: tuple[float, float] | None  # 95% interval
    predicted_speedup: float | None  # from the findings that were fixed
    not_comparable: list[str]  # each a reason
