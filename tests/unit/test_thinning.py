"""Which times of a fast series of events are kept."""

from hypothesis import given, settings
from hypothesis import strategies as st

from gpuwatch.capture.core.event_counters import thin

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@SEEDED
@given(st.integers(0, 998))
def test_thinning_keeps_both_ends_of_a_stall(stall):
    times = [index / 1000 + (index > stall) for index in range(1000)]
    kept = thin(times, 20)
    assert len(kept) <= 20
    assert {0, stall, stall + 1, 999} <= set(kept)
