import pytest

from rollcast.actors.playback import Measurement, judge


@pytest.mark.parametrize(
    ("errors", "cause"),
    [
        ({0: 0, 1: 0, 2: 0.1}, "change"),
        ({0: 0.1}, "change"),
        ({0: 3e-16, 1: 2e-3}, "change"),
        ({step: 1e-15 * 4**step for step in range(18)}, "rounding"),
        ({0: 1e-7, 40: 1e-4}, "rounding"),
        ({0: 5e-15, 1: 7e-5}, "unclear"),  # small, but it did not grow to that
        ({0: 0, 40: 0.1}, "unclear"),
        ({0: 1e-7, 40: 0.1}, "unclear"),
    ],
)
def test_the_cause_follows_from_how_the_difference_began(errors, cause):
    *earlier, first = (Measurement(*each) for each in errors.items())
    found, evidence = judge(earlier, first)
    assert found == cause and f"step {first.step}" in evidence
