"""Whether a replay that differs shows rounding noise or a change of behaviour.

Noise starts in the last bits and grows step by step. A change makes values that agreed differ clearly at once. Between
two fingerprints, either can happen unseen.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

Cause = Literal["change", "rounding", "unclear", "unrepeatable"]

LAST_BITS = 1e-6  # a relative difference of a few roundings of a float32
RESOLUTION = 1e-7  # what a fingerprint may hide
SUDDEN_GROWTH, GROWTH_PER_STEP = 1000, 10  # more than noise grows by in one step, and in each further one
SMALL = 1e-3
LONGEST_GAP = 8


class Measurement(NamedTuple):
    """How far a value that depends on the state was from the stored one, relative to the size of such values."""

    step: int
    error: float


def judge(earlier: Sequence[Measurement], first: Measurement) -> tuple[Cause, str]:
    """`first` is the first that counts as different. Gives the likely cause, and the evidence for it."""
    before = [each for each in earlier if each.step < first.step]
    last_step = before[-1].step if before else -1
    gap, largest = first.step - last_step, max((each.error for each in before), default=0.0)
    agreed = f"Up to step {last_step} it agrees {f'within {largest:.0e}' if largest else 'exactly'}" if before else ""
    if gap <= LONGEST_GAP and first.error >= max(largest, RESOLUTION) * SUDDEN_GROWTH * GROWTH_PER_STEP ** (gap - 1):
        lead = f"{agreed}, and at step {first.step} it" if before else f"At step {first.step} it already"
        return "change", f"{lead} is off by {first.error:.0e} of its size: too sudden for rounding."
    start = next(each for each in [*before, first] if each.error or each is first)
    is_gradual = first.error <= max(largest, LAST_BITS) * GROWTH_PER_STEP if gap == 1 else first.error < SMALL
    if start.error <= LAST_BITS and is_gradual:
        growth = "" if start is first else f", and grows to {first.error:.0e} by step {first.step}"
        return "rounding", f"It starts in the last bits, at {start.error:.0e} of its size at step {start.step}{growth}."
    unseen = "Nothing stored shows how it began." if gap > 1 else "That fits a small change, and noise in float32."
    lead = f"{agreed}, and at step {first.step} it" if before else f"At step {first.step} it"
    return "unclear", f"{lead} is off by {first.error:.0e} of its size. {unseen}"
