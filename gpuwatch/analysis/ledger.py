"""Each GPU's account: its time split into busy and idle, and the idle part by cause."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpuwatch.analysis import model
from gpuwatch.analysis.activities import LAUNCHING, Activity, runs_the_model
from gpuwatch.analysis.board import Board
from gpuwatch.analysis.cores import Cores
from gpuwatch.analysis.idleness import bit
from gpuwatch.analysis.phases import PHASE_NAMES, Phase, Phases, lasting_recompiles
from gpuwatch.analysis.samples import Samples
from gpuwatch.recording.facts import CPU, LaunchBlocking
from gpuwatch.recording.format import ANOMALY_DETECTION

OTHER_GPU = "other-gpu"  # idle while another GPU of the same process works: a matter of placement, not of the host
CAUSE_OF = {
    Activity.OTHER_PYTHON: "host-work",
    Activity.DATA_LOADING: "input-starved",
    Activity.SAVING: "checkpoint-stall",
    Activity.COMPILING: "recompiling",
    Activity.GARBAGE_COLLECTION: "gc-pause",
    Activity.COPYING: "slow-copy",
    Activity.READING_VALUES: "host-sync",
    Activity.COMMUNICATION: "communication-bound",
    **dict.fromkeys(LAUNCHING, "launch-bound"),
}
CAUSES = (
    model.UNEXPLAINED,
    model.WAITING_ON_PEERS,
    OTHER_GPU,
    "worker-respawn",
    "cpu-limited",
    "debug-mode",
    *dict.fromkeys(CAUSE_OF.values()),
)
_LONGER_THAN_LAUNCHING = 0.002  # seconds for each pass through the model
_CODE = {cause: number for number, cause in enumerate(CAUSES)}


@dataclass(eq=False)
class Account:
    """A GPU whose queue was probed. Each array has a value for each of the samples' probes."""

    board: Board
    samples: Samples
    idle: np.ndarray  # seconds, for the reason in `cause`
    cause: np.ndarray
    # Seconds whose reason is known from timers and not from the probe's stack.
    collecting: np.ndarray
    waiting: np.ndarray

    def seconds_in(self, cause: str) -> np.ndarray:
        timed = {"gc-pause": self.collecting, model.WAITING_ON_PEERS: self.waiting}
        return timed[cause] if cause in timed else self.idle * (self.cause == _CODE[cause])

    @property
    def all_idle(self) -> np.ndarray:
        return self.idle + self.collecting + self.waiting

    @cached_property
    def causes(self) -> list[str]:
        """Those that occur."""
        present = {CAUSES[code] for code in np.flatnonzero(np.bincount(self.cause, self.idle)).tolist()}
        present |= {cause for cause in ("gc-pause", model.WAITING_ON_PEERS) if self.seconds_in(cause).any()}
        return sorted(present)

    @cached_property
    def shares(self) -> dict[str, float]:
        """Of steady time, BUSY among them."""
        steady = self.samples.steady
        total = float(self.samples.seconds[steady].sum(dtype=np.float64))
        idle = {cause: float(self.seconds_in(cause)[steady].sum(dtype=np.float64)) / total for cause in self.causes}
        return {model.BUSY: max(1 - sum(idle.values()), 0.0)} | {cause: share for cause, share in idle.items() if share}


def open_account(board: Board, samples: Samples, idle: np.ndarray, waiting: np.ndarray | None, cores: Cores) -> Account:
    program, activity = samples.program, samples.activity
    cause = np.array([_CODE[CAUSE_OF[each]] for each in Activity], np.int8)[activity]

    def relabel(rows: np.ndarray, new: str) -> None:
        cause[rows] = _CODE[new]

    loading, launching = activity == Activity.DATA_LOADING, np.isin(activity, LAUNCHING)
    if program.steps_on_cpu:
        relabel(activity == Activity.OPTIMIZER, "host-work")
    relabel((activity == Activity.FORWARD) & _is_not_the_model(samples, idle), "host-work")
    relabel(_leaves_a_call_that_recompiles(samples), "recompiling")
    relabel(_prepares_a_save(samples), "checkpoint-stall")
    if cores.limited:
        relabel(loading | ((activity == Activity.OTHER_PYTHON) & (cores.threads > cores.available)), "cpu-limited")
    relabel(loading & samples.awaiting_new_workers, "worker-respawn")
    relabel(launching & (launches_block(samples) | (samples.table["flags"] & ANOMALY_DETECTION > 0)), "debug-mode")
    relabel(samples.stack < 0, model.UNEXPLAINED)
    relabel(_another_gpu_works(samples, board), OTHER_GPU)
    # A rank that waits in NCCL reads busy, so the wait comes out of busy and idle time alike.
    waiting = np.zeros_like(idle) if waiting is None else np.minimum(waiting, samples.seconds)
    idle = idle * (1 - waiting / np.maximum(samples.seconds, 1e-9))
    # The garbage of a save or a compile is part of its cost.
    collecting = np.minimum(samples.collecting, idle) * ~np.isin(activity, (Activity.SAVING, Activity.COMPILING))
    return Account(board, samples, idle - collecting, cause, collecting, waiting)


def launches_block(samples: Samples) -> bool:
    if at_cuda_start := samples.program.log.last(LaunchBlocking):
        return at_cuda_start.on
    return samples.program.process.environment.get("CUDA_LAUNCH_BLOCKING", "0") not in ("", "0")


def _is_not_the_model(samples: Samples, idle: np.ndarray) -> np.ndarray:
    """Tensor operations can be host work too: a metric or an augmentation on the CPU, say.

    A stack does not show their device. But a module's is known, and a line outside the model that only launches a few
    kernels takes microseconds.
    """
    program, steps = samples.program, samples.phases.steps
    if steps is None or not program.calls:  # a model that is written without modules has only such lines
        return np.zeros(len(idle), bool)
    on_gpu = {call.site.module for call in program.calls if call.site.device >= 0}
    on_cpu = {call.site.module for call in program.calls if call.site.device == CPU} - on_gpu
    in_loop = idle * samples.in_loop
    outside = [stack for stack in samples.by_stack(in_loop) if not runs_the_model(program.stack(stack))]
    lines = samples.hot_lines(in_loop * np.isin(samples.stack, outside))
    passes = max(events.in_view for events in (steps, *program.events_of("forward", "no-grad")))
    slow = {frame.place for frame, seconds in lines if seconds / passes >= _LONGER_THAN_LAUNCHING}
    stacks = [stack for stack in outside if (frame := program.user_frame(stack)) and frame.place in slow]
    return np.isin(samples.stack, stacks) | np.isin(samples.table["module"], list(on_cpu))


def _leaves_a_call_that_recompiles(samples: Samples) -> np.ndarray:
    """The compiler's own Python holds the GIL, so a probe often gets it only as the compiled call returns."""
    program = samples.program
    calls = {program.user_part(each.stack) for each in lasting_recompiles(program, samples.phases.steps)}
    return np.isin(samples.stack, list(calls))


def _prepares_a_save(samples: Samples) -> np.ndarray:
    """Copies to the host, in a call of the user's that also saves and that is not the loop itself."""
    program = samples.program

    def functions(stack: int) -> list[tuple[str, str]]:
        return [(frame.file, frame.function) for frame in program.user_frames(stack)]

    saving = {each for stack in samples.by_stack(samples.activity == Activity.SAVING) for each in functions(stack)}
    saving -= {each for events in program.events for each in functions(events.series.stack)}
    copies = np.isin(samples.activity, (Activity.COPYING, Activity.READING_VALUES))
    return copies & np.isin(samples.stack, [s for s in samples.by_stack(copies) if saving.intersection(functions(s))])


def _another_gpu_works(samples: Samples, board: Board) -> np.ndarray:
    own = board.seen_by[samples.program]
    others = [index for index in samples.program.work_by_device if index >= 0 and index != own]
    return np.any([bit(samples, "asked", i) & ~bit(samples, "empty", i) for i in others] or [False], axis=0)


def shares_by_nvml(board: Board, phases: Phases) -> dict[str, float] | None:
    """For a GPU whose queue was not probed: of steady time, or of the whole run if that had none."""
    covered, busy = board.busy_between(phases.edges)
    steady = phases.kinds == Phase.STEADY
    rows = steady if covered[steady].sum() else phases.kinds != Phase.HUNG
    if not covered[rows].sum():
        return None
    share = min(float(busy[rows].sum() / covered[rows].sum()), 1.0)
    return {model.BUSY: share, model.UNEXPLAINED: 1 - share}


def with_hang(shares: dict[str, float], phases: Phases) -> dict[str, float]:
    """A hang is part of training, and its GPUs compute nothing, whatever NVML reads while they wait in NCCL."""
    hung = phases.seconds(Phase.HUNG)
    if not hung:
        return shares
    part = hung / (hung + phases.seconds(Phase.STEADY))
    return {entry: share * (1 - part) for entry, share in shares.items()} | {model.HANG: part}


def whole_run(shares: dict[str, float], phases: Phases) -> dict[str, float]:
    """Spreads shares of steady time over the part of the run that was judged, beside the other phases."""
    total, steady = float(phases.edges[-1]) - phases.seconds(Phase.EARLIER), phases.seconds(Phase.STEADY)
    if not steady:
        return shares
    others = {name: phases.seconds(phase) / total for phase, name in PHASE_NAMES.items() if phase != Phase.EARLIER}
    ledger = {entry: share * steady / total for entry, share in shares.items()} | others
    return {entry: share for entry, share in ledger.items() if share or entry == model.BUSY}
