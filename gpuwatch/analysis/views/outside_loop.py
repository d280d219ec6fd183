"""Where the time went before the first steps and after the last one."""

from gpuwatch.analysis import words
from gpuwatch.analysis.diagnosis import HostLine, PhaseTime
from gpuwatch.analysis.timing.phases import PHASE_NAMES, Phase
from gpuwatch.analysis.timing.samples import Samples

_LISTED, _WORTH_LISTING = 5, 0.05


def outside_loop(samples: Samples) -> list[PhaseTime]:
    code, phases = samples.process.code, []
    for phase in (Phase.START_UP, Phase.WIND_DOWN):
        seconds = samples.phases.seconds(phase)
        lines = [
            HostLine(f"{code.location_of(frame)} {words.code(code.line_of(frame), 70)}", min(spent / seconds, 1.0))
            for frame, spent in samples.hot_lines(samples.seconds * (samples.phase == phase))[:_LISTED]
            if spent >= _WORTH_LISTING * seconds > 0
        ]
        phases += [PhaseTime(PHASE_NAMES[phase], seconds, lines)] if lines else []
    return phases
