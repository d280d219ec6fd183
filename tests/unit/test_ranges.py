"""Sets of numbers written as ranges, such as 0-3,8."""

from hypothesis import given, settings
from hypothesis import strategies as st

from gpuwatch.ranges import from_ranges, to_ranges

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@SEEDED
@given(st.sets(st.integers(0, 40)))
def test_ranges_read_back(numbers):
    assert from_ranges(to_ranges(numbers)) == sorted(numbers)
