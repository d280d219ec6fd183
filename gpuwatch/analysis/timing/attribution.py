"""Corrects the causes that single stacks suggest, by what all the samples of a line or a call show together."""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from gpuwatch.analysis import causes
from gpuwatch.analysis.recorded.stacks import module_of
from gpuwatch.analysis.timing.activities import LAUNCHING, Activity, classify, is_torch, runs_the_model
from gpuwatch.analysis.timing.samples import Samples
from gpuwatch.analysis.timing.transfers import CountedTransfer
from gpuwatch.recording.facts import CPU
from gpuwatch.recording.format import AFTER_TRANSFER

_HEAVY_SHARE, _FEWEST_SAMPLES = 0.03, 5  # a line with less of the loop's time is part of the cost of launching
_HARDLY_LAUNCHES, _PROVES_LAUNCHING = 0.1, 0.2
_LONGER_THAN_LAUNCHING = 0.002  # seconds for each pass through the model
_MANY_AT_ONE_PLACE, _MANY_IN_ALL, _BLOCKED_SHARE = 4, 10, 0.15  # transfers for each pass through the model
_IDLE_AT_READS, _MAIN_CAUSE = 0.12, 0.4
_CAN_MERGE = [causes.HOST_WORK, causes.HOST_SYNC, causes.SLOW_COPY, causes.GC_PAUSE, causes.LAUNCH_BOUND]


class Attribution:
    """`idle` has the idle seconds of each sample. The methods return a value for each sample."""

    def __init__(self, samples: Samples, idle: np.ndarray) -> None:
        self._samples, self._process, self._idle = samples, samples.process, idle * samples.in_loop
        self._seconds = samples.by_stack(self._idle)
        self._frames = {stack: self._process.stacks.frames(stack) for stack in self._seconds}
        self._in_model = samples.where(stack for stack, frames in self._frames.items() if runs_the_model(frames))
        self._launching = np.isin(samples.activity, LAUNCHING)
        self._statement = self._number_statements()
        self.host_work = self._heavy_host_lines() if samples.operands else self._slow_lines_outside_the_model()
        on_gpu = {call.site.module for call in self._process.calls if call.site.device >= 0}
        on_cpu = {call.site.module for call in self._process.calls if call.site.device == CPU} - on_gpu
        self.host_work |= (samples.activity == Activity.FORWARD) & np.isin(samples.table["module"], list(on_cpu))
        self._light = (self._launching | (samples.activity == Activity.OTHER_PYTHON)) & ~self.host_work

    def _heavy_host_lines(self) -> np.ndarray:
        """Finds lines that take much time and hardly launch anything, in or outside the model.

        What remains counts as launching only if enough of it was seen to work on a GPU's tensors.
        """
        samples, operands = self._samples, self._samples.operands
        candidates = (self._launching | (samples.activity == Activity.OTHER_PYTHON)) & (self._idle > 0)
        seconds, counts = samples.by_stack(self._idle * candidates), samples.by_stack(candidates)
        launches = {stack for stack in seconds if self._launches(stack)}
        totals: dict[Hashable, np.ndarray] = defaultdict(lambda: np.zeros(3))
        lines = {}
        for stack, total in seconds.items():
            # torch's own Python is part of launching, unless it works on the CPU's tensors.
            on_cpu = stack in operands and operands[stack].device == "cpu"
            lines[stack] = {f.place for f in self._frames[stack] if f.user or on_cpu or not is_torch(module_of(f))}
            for line in lines[stack]:
                totals[line] += total, total * (stack in launches), counts[stack]
        least = _HEAVY_SHARE * samples.seconds[samples.in_loop].sum()
        heavy = {
            line
            for line, (total, launching, count) in totals.items()
            if total >= least and count >= _FEWEST_SAMPLES and launching < _HARDLY_LAUNCHES * total
        }
        rows = candidates & samples.where(stack for stack in seconds if not heavy.isdisjoint(lines[stack]))
        rest, proven = self._launching & ~rows, samples.where(launches)
        has_proof = self._idle[rest & proven].sum() >= _PROVES_LAUNCHING * self._idle[rest].sum()
        return rows if has_proof else rows | (rest & ~proven)

    def _launches(self, stack: int) -> bool:
        frames, operands = self._frames[stack], self._samples.operands.get(stack)
        # Autograd's engine, compiled code and a graph's replay launch from C++, where no variable can be seen.
        from_cpp = ("torch.autograd", "torch._inductor", "torch._functorch", "torch.cuda.graphs", "torch.jit")
        if frames and module_of(frames[-1]).startswith(from_cpp):
            return True
        # A stack whose variables could not be read is judged by its text.
        return operands.device == "gpu" if operands else classify(frames)[0] in LAUNCHING

    def _slow_lines_outside_the_model(self) -> np.ndarray:
        """For a recording without a close look. A line that only launches a few kernels takes microseconds."""
        samples = self._samples
        if samples.phases.steps is None or not self._process.calls:  # a model without modules has only such lines
            return np.zeros(len(self._idle), bool)
        lines = samples.hot_lines(self._idle * ~self._in_model)
        slow = {frame.place for frame, seconds in lines if seconds / samples.passes >= _LONGER_THAN_LAUNCHING}
        stacks = (stack for stack in self._frames if (f := self._process.stacks.user_frame(stack)) and f.place in slow)
        return samples.where(stacks) & ~self._in_model & (samples.activity == Activity.FORWARD)

    def after_many_transfers(self) -> tuple[np.ndarray, CountedTransfer | None]:
        """Each blocking transfer empties the queue, so the GPU is also idle while the next kernels are launched."""
        samples = self._samples
        blocking = [each for each in samples.transfers if each.blocks]
        per_pass = [samples.per_pass(each.count) for each in blocking]
        light = self._light
        counted = self._idle * light * samples.counting_transfers
        are_many = bool(blocking) and (per_pass[0] >= _MANY_AT_ONE_PLACE or sum(per_pass) >= _MANY_IN_ALL)
        if not are_many or sum(each.seconds for each in blocking) < _BLOCKED_SHARE * counted.sum():
            return np.zeros(len(light), bool), None
        groups = np.where(self._in_model, samples.activity, len(Activity) + self._statement)
        just_after = np.bincount(groups, counted * (samples.table["flags"] & AFTER_TRANSFER > 0))
        return light & (just_after > np.bincount(groups, counted) / 2)[groups], blocking[0]

    def between_uncounted_reads(self) -> np.ndarray:
        """Indexing with a mask and functions such as torch.unique read from the GPU too, but cannot be counted.

        Each read leaves the GPU idle for only a moment. So if those moments add up, there are many reads.
        """
        samples, rows = self._samples, np.zeros(len(self._idle), bool)
        reading = (samples.activity == Activity.READING_VALUES) & samples.where(
            samples.operands.keys() - samples.counted_stacks
        )
        for part in (self._in_model, ~self._in_model):
            nearby = (
                self._light & part & (samples.activity != Activity.BACKWARD) & (samples.activity != Activity.OPTIMIZER)
            )
            launching, blocked = self._idle[nearby].sum(), samples.seconds[reading & part & samples.in_loop].sum()
            if (
                self._idle[reading & part].sum() > _IDLE_AT_READS * launching
                and blocked > 2 * _BLOCKED_SHARE * launching
            ):
                rows |= nearby
        return rows

    def one_cause_for_each_statement(self, cause: np.ndarray) -> np.ndarray:
        """A statement of the loop may copy, compute and collect garbage. Its fix removes all of that together."""
        codes, launch_bound = [causes.CODES[each] for each in _CAN_MERGE], causes.CODES[causes.LAUNCH_BOUND]
        rows = np.isin(cause, codes) & (self._statement > 0) & ~(self._in_model & (cause == launch_bound))
        seconds = np.array([np.bincount(self._statement, self._idle * (rows & (cause == code))) for code in codes])
        main = np.array(codes, np.int8)[seconds.argmax(axis=0)][self._statement]
        rows &= (seconds.max(axis=0) > _MAIN_CAUSE * seconds.sum(axis=0))[self._statement]
        # Only the light Python between launches may join them.
        rows &= (main != launch_bound) | ((cause == causes.CODES[causes.HOST_WORK]) & ~self.host_work)
        return np.where(rows, main, cause)

    def _number_statements(self) -> np.ndarray:
        """A sample's statement is its outermost line that neither calls the model nor steps the optimizer.

        Inside the model, it is the innermost line of a forward(), or a whole hook. It is 0 where there is no such line.
        """
        numbers: dict[Hashable, int] = {None: 0}
        working = self._samples.loops.working_lines
        steps = {(f.file, f.function) for frames in self._frames.values() for f in frames if f.place in working}
        by_stack = np.zeros(int(self._samples.stack.max(initial=0)) + 2, np.int32)
        for stack, frames in self._frames.items():
            lines = [frame for frame in frames if frame.user and frame.place not in working]
            line: Hashable = lines[0].place if lines else None
            if lines and runs_the_model(frames):
                hook = lines[-1].file, lines[-1].function
                line = lines[-1].place if hook in steps or hook[1].endswith("forward") else hook
            by_stack[stack] = numbers.setdefault(line, len(numbers))
        return by_stack[self._samples.stack]
