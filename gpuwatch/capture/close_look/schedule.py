"""Switches the close look on while a GPU is often idle, and off again when it is kept busy."""

import sys
from types import FrameType

from gpuwatch.capture.close_look.operands import OperandReader
from gpuwatch.capture.close_look.other_threads import OtherThreads
from gpuwatch.capture.close_look.transfers import Transfers
from gpuwatch.capture.core.clock import now
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.recording import sources

_OFTEN_IDLE, _SAMPLES_AVERAGED = 0.03, 50
_SHORT_SWITCH_INTERVAL, _QUIET_THREADS_SECONDS = 0.0002, 3.0
# Counting transfers slows each of them a little. So it is on for the first seconds of idle time, and then rarely.
_FIRST_COUNTING_SECONDS, _COUNTING_SHARE, _SHORTEST_COUNT = 10.0, 0.05, 2.0


class CloseLook:
    def __init__(self, recorder: Recorder) -> None:
        self._has_begun_training = False
        self.transfers = recorder.guard(sources.TRANSFERS, Transfers)(recorder)
        self._switch_counting = self.transfers and recorder.guard(sources.TRANSFERS, self.transfers.switch)
        self._operands = OperandReader(recorder)
        self._read_operands = recorder.guard(sources.OPERANDS, self._operands.read)
        self._read_threads = recorder.guard(sources.THREADS, OtherThreads(recorder).read)
        self._idle_share, self._last_sample, self._threads_busy_at = 0.0, now(), 0.0
        self._counting, self._seconds_to_count = False, _FIRST_COUNTING_SECONDS
        self._usual_interval: float | None = None
        self._short_interval = 0.0
        recorder.on_close(lambda: self._shorten_switch_interval(False))

    def this_thread_trains(self) -> None:
        self._has_begun_training = True
        self._operands.is_traced = sys.getprofile() is not None or sys.gettrace() is not None

    def sampled(
        self, time: float, idle: bool, stack: int, frame: FrameType | None, thread: int, others: dict[int, FrameType]
    ) -> None:
        """`frame` is the stack's innermost, `thread` is the training thread, and `others` has the other threads."""
        elapsed, self._last_sample = time - self._last_sample, time
        if not self._has_begun_training:
            return
        self._idle_share += (idle - self._idle_share) / _SAMPLES_AVERAGED
        looking = idle or self._idle_share > _OFTEN_IDLE
        if self._read_threads(time, thread, others, looking and frame not in others.values()):
            self._threads_busy_at = time
        if looking and frame:
            self._read_operands(stack, frame)
        often_idle = self._idle_share > _OFTEN_IDLE
        self._shorten_switch_interval(often_idle and time - self._threads_busy_at > _QUIET_THREADS_SECONDS)
        earned = elapsed * (_COUNTING_SHARE - self._counting)
        self._seconds_to_count = min(self._seconds_to_count + earned, _FIRST_COUNTING_SECONDS)
        counting = often_idle and self._seconds_to_count > (0 if self._counting else _SHORTEST_COUNT)
        if counting != self._counting and self._switch_counting:
            self._counting = counting
            self._switch_counting(counting)

    def _shorten_switch_interval(self, shorten: bool) -> None:
        """A thread gives up the GIL only after 5 ms, or where it calls torch. So samples would land on those calls.

        With a short interval they land where the time goes. It stays as it is while the script's own threads compete.
        """
        if shorten and self._usual_interval is None:
            self._usual_interval = sys.getswitchinterval()
            sys.setswitchinterval(min(_SHORT_SWITCH_INTERVAL, self._usual_interval))
            self._short_interval = sys.getswitchinterval()
        elif not shorten and self._usual_interval is not None:
            if sys.getswitchinterval() == self._short_interval:  # or else the script has set its own
                sys.setswitchinterval(self._usual_interval + 1e-9)  # Python rounds down to whole microseconds
            self._usual_interval = None
