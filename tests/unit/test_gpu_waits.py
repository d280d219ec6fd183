"""The time that GPUs stood still in collectives, split into waiting and traffic."""

import pytest

from gpuwatch.analysis.diagnose import diagnose
from gpuwatch.analysis.recorded.job import Job
from gpuwatch.recording import facts
from support.builder import BACKWARD, Builder


def two_ranks(seconds, timed=(1, 1)):
    """Steps of 1 s with a full queue. Rank r stands still for `seconds[r]` of each, and times one in `timed[r]`."""
    recordings = []
    for rank in range(2):
        built = Builder(rank=rank, world=2).train(42)
        built.add(facts.TimedCollective(id=0, operation="gradients", group="0", ranks="0-1"))
        for step in range(2 + timed[rank], 43, timed[rank]):
            built.row("collective_times", step, 0, step, seconds[rank], timed[rank], built.stack(BACKWARD))
        recordings.append(built.build())
    return diagnose(Job(recordings, live=False))


@pytest.mark.parametrize("timed", [(1, 1), (2, 4)], ids=["all", "some"])
def test_the_shortest_time_is_traffic_and_the_rest_is_waiting(timed):
    diagnosis = two_ranks((0.625, 0.125), timed)
    waiting, late = (gpu.idle_by_cause for gpu in diagnosis.devices)
    assert waiting == pytest.approx({"waiting-on-peers": 0.5, "communication-bound": 0.125}, abs=0.02)
    assert late == pytest.approx({"communication-bound": 0.125}, abs=0.02)
    (finding,) = diagnosis.findings
    assert (finding.id, finding.measurements["late_rank"], finding.measurements["late_on_gpu"]) == ("straggler", 1, 1)


@pytest.mark.parametrize(("seconds", "found"), [(0.125, []), (0.5, ["communication-bound"])])
def test_ranks_that_arrive_together_have_only_traffic(seconds, found):
    diagnosis = two_ranks((seconds, seconds))
    assert [gpu.busy_share for gpu in diagnosis.devices] == pytest.approx([1 - seconds] * 2, abs=0.01)
    assert [(finding.id, finding.location.line) for finding in diagnosis.findings] == [(id, 5) for id in found]
