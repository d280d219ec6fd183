"""A generated recording of a job that was killed while the host's memory was full."""

import pytest

import gpuwatch
from gpuwatch.recording import facts
from gpuwatch.recording.writer import Writer


@pytest.mark.parametrize(("kills", "says"), [(1, " when the host ran out of memory."), (0, "SIGKILL.")])
def test_the_out_of_memory_killer_is_named_only_on_its_own_count(tmp_path, kills, says):
    writer = Writer(tmp_path, facts.ProcessInfo(run_id="r", role="launcher", host="h", pid=1, started=0))
    memory = [(0, 900, 16_000, 7), (50, 15_900, 16_000, 7), (51, 900, 16_000, 7 + kills)]
    writer.write(51, [facts.Ended(time=51, exit_code=-9)], {"host_memory": memory})
    (finding,) = gpuwatch.load(tmp_path).findings
    assert (finding.title.endswith(says), "15.5 GiB (99%)" in finding.evidence[0]) == (True, True)
