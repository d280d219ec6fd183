"""The ledger splits each GPU's time into busy and idle, and the idle time by cause."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpuwatch.analysis import causes
from gpuwatch.analysis.gpus.gpu import Gpu
from gpuwatch.analysis.timing.activities import GIL_HELD, LAUNCHING, Activity
from gpuwatch.analysis.timing.attribution import Attribution
from gpuwatch.analysis.timing.cpu_budget import Cores
from gpuwatch.analysis.timing.other_threads import BUSY_CORES, OtherThreads
from gpuwatch.analysis.timing.phases import lasting_recompiles
from gpuwatch.analysis.timing.rank_waits import Waits
from gpuwatch.analysis.timing.samples import Samples
from gpuwatch.device_mask import is_launch_blocking
from gpuwatch.recording.facts import LaunchBlocking
from gpuwatch.recording.format import ANOMALY_DETECTION

CAUSES = list(causes.IDLE_CAUSES)
_WORTH_NAMING = 0.25


@dataclass(eq=False)
class Ledger:
    """The ledger of a GPU whose queue was sampled. Each array has a value for each sample."""

    gpu: Gpu
    samples: Samples
    idle: np.ndarray  # seconds, for the reason in `cause`
    cause: np.ndarray
    timed: dict[str, np.ndarray]  # further seconds, whose cause is known from timers and not from the sample's stack

    def seconds_in(self, cause: str) -> np.ndarray:
        return self.idle * (self.cause == causes.CODES[cause]) + self.timed.get(cause, 0)

    @property
    def all_idle(self) -> np.ndarray:
        return sum(self.timed.values(), self.idle)

    @property
    def loop_busy_share(self) -> float:
        """Evaluation is part of the loop."""
        rows = self.samples.in_loop
        return max(1 - float(self.all_idle[rows].sum(dtype=float) / self.samples.seconds[rows].sum(dtype=float)), 0.0)

    def idle_in_loop(self, other_gpu: str) -> dict[str, np.ndarray]:
        """By cause. `other_gpu` is the entry for the time in which only another GPU had work."""
        idle: dict[str, np.ndarray] = {}
        for cause in self.present_causes:
            entry = other_gpu if cause == causes.OTHER_GPU else cause
            idle[entry] = idle.get(entry, 0) + self.seconds_in(cause) * self.samples.in_loop
        return idle

    @cached_property
    def present_causes(self) -> list[str]:
        present = {CAUSES[code] for code in np.flatnonzero(np.bincount(self.cause, self.idle)).tolist()}
        present |= {cause for cause, seconds in self.timed.items() if seconds.any()}
        return sorted(present)

    @cached_property
    def shares(self) -> dict[str, float]:
        """Each cause's share of steady training, including BUSY."""
        steady = self.samples.steady
        total = float(self.samples.seconds[steady].sum(dtype=np.float64))
        idle = {
            cause: float(self.seconds_in(cause)[steady].sum(dtype=np.float64)) / total for cause in self.present_causes
        }
        return {causes.BUSY: max(1 - sum(idle.values()), 0.0)} | {
            cause: share for cause, share in idle.items() if share
        }


def make_ledger(gpu: Gpu, samples: Samples, idle: np.ndarray, waits: Waits, cores: Cores) -> Ledger:
    process, activity = samples.process, samples.activity
    cause = np.array([causes.CODES[causes.CAUSE_OF[each]] for each in Activity], np.int8)[activity]

    def relabel(rows: np.ndarray, new: str) -> None:
        cause[rows] = causes.CODES[new]

    loading, launching = activity == Activity.DATA_LOADING, np.isin(activity, LAUNCHING)
    if process.events.has_cpu_optimizer:
        relabel(activity == Activity.OPTIMIZER, causes.HOST_WORK)
    attribution = Attribution(samples, idle)
    if samples.operands:  # a launch releases the GIL at once, so a sample that had to wait is no proof of launching
        relabel(launching & (samples.late > GIL_HELD), causes.UNEXPLAINED)
    relabel(attribution.host_work, causes.HOST_WORK)
    relabel(attribution.between_uncounted_reads(), causes.HOST_SYNC)
    rows, transfer = attribution.after_many_transfers()
    relabel(rows, causes.HOST_SYNC if transfer and transfer.activity == Activity.READING_VALUES else causes.SLOW_COPY)
    # Garbage collection during a save or a compilation counts as part of that.
    collecting = np.minimum(samples.collecting, idle) * ~np.isin(activity, (Activity.SAVING, Activity.COMPILING))
    relabel(collecting > idle / 2, causes.GC_PAUSE)
    relabel(_leaves_a_call_that_recompiles(samples), causes.RECOMPILING)
    relabel(_prepares_a_save(samples), causes.CHECKPOINT_STALL)
    _blame_other_threads(samples.threads, idle * samples.in_loop, cause)
    cause = attribution.one_cause_for_each_statement(cause)
    if cores.limited:
        relabel(loading | ((activity == Activity.OTHER_PYTHON) & (cores.threads > cores.available)), causes.CPU_LIMITED)
    relabel(loading & samples.awaiting_new_workers, causes.WORKER_RESPAWN)
    relabel(launching & (launches_block(samples) | (samples.table["flags"] & ANOMALY_DETECTION > 0)), causes.DEBUG_MODE)
    relabel(samples.stack < 0, causes.UNEXPLAINED)
    relabel(_another_gpu_works(samples, gpu), causes.OTHER_GPU)
    # A GPU that waits in NCCL looks busy, so the wait is taken from its busy time first.
    nothing = np.zeros_like(idle)
    waiting = np.minimum(waits.waiting.get(process, nothing), samples.seconds)
    idle = np.minimum(idle, samples.seconds - waiting)
    traffic = np.clip(waits.traffic.get(process, nothing), 0, samples.seconds - waiting - idle)
    collecting = np.minimum(collecting, idle)
    timed = {causes.GC_PAUSE: collecting, causes.WAITING_ON_PEERS: waiting, causes.COMMUNICATION_BOUND: traffic}
    return Ledger(gpu, samples, idle - collecting, cause, timed)


def launches_block(samples: Samples) -> bool:
    if at_cuda_start := samples.process.facts.last(LaunchBlocking):
        return at_cuda_start.on
    return is_launch_blocking(samples.process.info.environment)


def _blame_other_threads(threads: OtherThreads, idle: np.ndarray, cause: np.ndarray) -> None:
    """A thread that prepares batches in Python makes the loop wait for them and also for the GIL. That is one cause."""
    awaited = threads.awaited & (threads.cores >= BUSY_CORES)
    if idle[threads.holds_gil].sum() >= _WORTH_NAMING * idle[threads.holds_gil | awaited].sum():
        cause[threads.holds_gil | (awaited & threads.holds_gil.any())] = causes.CODES[causes.GIL_CONTENTION]
    else:
        cause[threads.holds_gil] = np.bincount(cause[awaited], idle[awaited]).argmax()
    cause[threads.saves] = causes.CODES[causes.CHECKPOINT_STALL]


def _leaves_a_call_that_recompiles(samples: Samples) -> np.ndarray:
    """The compiler's own Python holds the GIL, so a sample often gets it only as the compiled call returns."""
    process = samples.process
    calls = {process.stacks.user_part(each.stack) for each in lasting_recompiles(process, samples.phases.steps)}
    return np.isin(samples.stack, list(calls))


def _prepares_a_save(samples: Samples) -> np.ndarray:
    """Finds copies to the host inside a user's function that also saves, unless it contains the training loop."""
    process = samples.process

    def functions(stack: int) -> list[tuple[str, str]]:
        return [(frame.file, frame.function) for frame in process.stacks.user_frames(stack)]

    saving = {each for stack in samples.by_stack(samples.activity == Activity.SAVING) for each in functions(stack)}
    saving -= {each for events in process.events for each in functions(events.series.stack)}
    copies = np.isin(samples.activity, (Activity.COPYING, Activity.READING_VALUES))
    return copies & np.isin(samples.stack, [s for s in samples.by_stack(copies) if saving.intersection(functions(s))])


def _another_gpu_works(samples: Samples, gpu: Gpu) -> np.ndarray:
    own = gpu.seen_by[samples.process]
    others = [index for index in samples.process.calls.work_by_device if index >= 0 and index != own]
    return np.any([samples.queue_checked(i) & ~samples.queue_empty(i) for i in others] or [False], axis=0)
