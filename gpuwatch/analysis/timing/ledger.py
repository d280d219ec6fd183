"""The ledger splits each GPU's time into busy and idle, and the idle time by cause."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpuwatch.analysis import causes
from gpuwatch.analysis.gpus.gpu import Gpu
from gpuwatch.analysis.timing.activities import LAUNCHING, Activity, runs_the_model
from gpuwatch.analysis.timing.cpu_budget import Cores
from gpuwatch.analysis.timing.phases import lasting_recompiles
from gpuwatch.analysis.timing.samples import Samples
from gpuwatch.device_mask import is_launch_blocking
from gpuwatch.recording.facts import CPU, LaunchBlocking
from gpuwatch.recording.format import ANOMALY_DETECTION

CAUSES = list(causes.IDLE_CAUSES)
_LONGER_THAN_LAUNCHING = 0.002  # seconds for each pass through the model
_CODE = {cause: number for number, cause in enumerate(CAUSES)}


@dataclass(eq=False)
class Ledger:
    """The ledger of a GPU whose queue was sampled. Each array has a value for each sample."""

    gpu: Gpu
    samples: Samples
    idle: np.ndarray  # seconds, for the reason in `cause`
    cause: np.ndarray
    # Seconds whose reason is known from timers and not from the sample's stack.
    collecting: np.ndarray
    waiting: np.ndarray

    def seconds_in(self, cause: str) -> np.ndarray:
        timed = {causes.GC_PAUSE: self.collecting, causes.WAITING_ON_PEERS: self.waiting}
        return timed[cause] if cause in timed else self.idle * (self.cause == _CODE[cause])

    @property
    def all_idle(self) -> np.ndarray:
        return self.idle + self.collecting + self.waiting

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
        present |= {cause for cause in (causes.GC_PAUSE, causes.WAITING_ON_PEERS) if self.seconds_in(cause).any()}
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


def make_ledger(gpu: Gpu, samples: Samples, idle: np.ndarray, waiting: np.ndarray | None, cores: Cores) -> Ledger:
    process, activity = samples.process, samples.activity
    cause = np.array([_CODE[causes.CAUSE_OF[each]] for each in Activity], np.int8)[activity]

    def relabel(rows: np.ndarray, new: str) -> None:
        cause[rows] = _CODE[new]

    loading, launching = activity == Activity.DATA_LOADING, np.isin(activity, LAUNCHING)
    if process.events.has_cpu_optimizer:
        relabel(activity == Activity.OPTIMIZER, causes.HOST_WORK)
    relabel((activity == Activity.FORWARD) & _is_not_the_model(samples, idle), causes.HOST_WORK)
    relabel(_leaves_a_call_that_recompiles(samples), causes.RECOMPILING)
    relabel(_prepares_a_save(samples), causes.CHECKPOINT_STALL)
    if cores.limited:
        relabel(loading | ((activity == Activity.OTHER_PYTHON) & (cores.threads > cores.available)), causes.CPU_LIMITED)
    relabel(loading & samples.awaiting_new_workers, causes.WORKER_RESPAWN)
    relabel(launching & (launches_block(samples) | (samples.table["flags"] & ANOMALY_DETECTION > 0)), causes.DEBUG_MODE)
    relabel(samples.stack < 0, causes.UNEXPLAINED)
    relabel(_another_gpu_works(samples, gpu), causes.OTHER_GPU)
    # A GPU that waits in NCCL looks busy, so the wait is subtracted from both busy and idle time.
    waiting = np.zeros_like(idle) if waiting is None else np.minimum(waiting, samples.seconds)
    idle = idle * (1 - waiting / np.maximum(samples.seconds, 1e-9))
    # Garbage collection during a save or a compilation counts as part of that.
    collecting = np.minimum(samples.collecting, idle) * ~np.isin(activity, (Activity.SAVING, Activity.COMPILING))
    return Ledger(gpu, samples, idle - collecting, cause, collecting, waiting)


def launches_block(samples: Samples) -> bool:
    if at_cuda_start := samples.process.facts.last(LaunchBlocking):
        return at_cuda_start.on
    return is_launch_blocking(samples.process.info.environment)


def _is_not_the_model(samples: Samples, idle: np.ndarray) -> np.ndarray:
    """Tensor operations can be host work too: a metric or an augmentation on the CPU, say.

    A stack does not show their device. But a module's is known, and a line outside the model that only launches a few
    kernels takes microseconds.
    """
    process, steps = samples.process, samples.phases.steps
    if steps is None or not process.calls:  # a model that is written without modules has only such lines
        return np.zeros(len(idle), bool)
    on_gpu = {call.site.module for call in process.calls if call.site.device >= 0}
    on_cpu = {call.site.module for call in process.calls if call.site.device == CPU} - on_gpu
    in_loop = idle * samples.in_loop
    outside = [stack for stack in samples.by_stack(in_loop) if not runs_the_model(process.stacks.frames(stack))]
    lines = samples.hot_lines(in_loop * np.isin(samples.stack, outside))
    passes = max(events.in_view for events in (steps, *process.events.of("forward", "no-grad")))
    slow = {frame.place for frame, seconds in lines if seconds / passes >= _LONGER_THAN_LAUNCHING}
    stacks = [stack for stack in outside if (frame := process.stacks.user_frame(stack)) and frame.place in slow]
    return np.isin(samples.stack, stacks) | np.isin(samples.table["module"], list(on_cpu))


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
