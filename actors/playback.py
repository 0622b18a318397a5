"""The one loop that plays given actions, and the one comparison of what they gave.

Videos, exports, `verify`, `branch`, the probe and the audit all use both.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from rollcast.data.layout import ABSOLUTE_TOLERANCE, PIXEL_NOISE, Layout, same_reward
from rollcast.data.records import Array, ReplayJob
from rollcast.envs.batch import EnvBatch, EpisodeEnd
from rollcast.errors import brief
from rollcast.runtime.watchdog import watchdog

Cause = Literal["change", "rounding", "unclear", "unrepeatable"]
LAST_BITS = 1e-6  # a relative difference of a few roundings of a float32
RESOLUTION = 1e-7  # what a fingerprint may hide
SUDDEN_GROWTH, GROWTH_PER_STEP = 1000, 10  # more than noise grows by in one step, and in each further one
SMALL = 1e-3
LONGEST_GAP = 8
RESET = -1  # as a step: that of an episode's first observation
LEAST_DENSE_STEPS = 4
RENDERER_LEVELS = 8  # of 255, over a block of an image. MuJoCo's antialiasing alone makes 4
LEAST_CHANGED_REWARD = 1e-4  # relative. A smaller difference may come from bits that a fingerprint lacks


# Whether a replay that differs shows rounding noise or a change of behaviour. Noise starts in the last bits and grows
# step by step. A change makes values that agreed differ clearly at once. Between two fingerprints, either can happen
# unseen.


class Measurement(NamedTuple):
    """How far a value that depends on the state was from the stored one, relative to the size of such values."""

    step: int
    error: float


def judge(earlier: Sequence[Measurement], first: Measurement) -> tuple[Cause, str]:
    """`first` is the first that counts as different. Gives the likely cause, and the evidence for it."""
    before = [each for each in earlier if each.step < first.step]
    last_step = before[-1].step if before else -1
    gap = first.step - last_step
    largest = max((each.error for each in before), default=0.0)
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


@dataclass(frozen=True)
class Difference:
    """How a replay differs from its episode."""

    episode: int
    step: int  # the first at which a difference is seen
    what: str  # reward, observation, ending, success, error or spaces
    size: float | None  # of a reward's difference, or the largest in a fingerprint
    detail: str
    cause: Cause
    evidence: str
    stored: dict[str, float | None]  # the sum of the rewards, if it is finite, and the length
    replayed: dict[str, float | None]
    relative_size: float = 0.0  # 0 where it has no size, as for an ending


class _Finding(NamedTuple):
    """One value that is not the stored one."""

    step: int
    what: str
    detail: str
    size: float | None = None
    relative_size: float = 0.0
    is_faint: bool = False  # only images differ, and by no more than those of two renderers


@dataclass
class Playback:
    """What some actions gave in one slot, or what a stored episode says that they give."""

    layout: Layout
    # The steps to take fingerprints at, with whether each is weighted; and the same for all others, or None for none.
    wanted: Mapping[int, bool] = field(default_factory=dict)
    others: bool | None = None
    rewards: list[float] = field(default_factory=list)
    fingerprints: dict[int, Array] = field(default_factory=dict)  # by step
    has_ended: bool = False
    terminated: bool | None = None  # None where that is not known
    error: Exception | None = None
    success: bool | None = None

    @classmethod
    def stored(cls, job: ReplayJob, layout: Layout) -> "Playback":
        found = job.trace.fingerprints_by_step() if job.checks_observations else {}
        wanted = {step: each.is_weighted for step, each in found.items()}
        fingerprints = {step: each.values for step, each in found.items()}
        rewards = job.trace.rewards.astype(np.float64).tolist()
        return cls(layout, wanted, None, rewards, fingerprints, True, job.terminated, None, job.success)

    def partner(self, every_step: bool = False) -> "Playback":
        """An empty one that takes the fingerprints which this one has."""
        return Playback(self.layout, self.wanted, True if every_step else None, success=self.success)

    def first_steps(self, count: int) -> "Playback":
        if count >= len(self.rewards) + bool(self.error):
            return self
        fingerprints = {step: each for step, each in self.fingerprints.items() if step < count}
        return Playback(self.layout, self.wanted, self.others, self.rewards[:count], fingerprints)

    def add(self, batch: EnvBatch, slot: int, reward: float, end: EpisodeEnd | None) -> None:
        """The slot has taken a step."""
        if end and end.error:
            self.error = end.error
            return
        self.take_fingerprint(batch, slot, len(self.rewards))
        self.rewards.append(reward)
        if end:
            self.has_ended, self.terminated = True, end.terminated

    def take_fingerprint(self, batch: EnvBatch, slot: int, step: int) -> None:
        if (is_weighted := self.wanted.get(step, self.others)) is not None:
            self.fingerprints[step] = self.layout.fingerprints(batch.observations[slot : slot + 1], is_weighted)[0]

    def agrees_at(self, other: "Playback", step: int) -> bool:
        if step != RESET and not same_reward(self.rewards[step], other.rewards[step]):
            return False
        own, theirs = self.fingerprints.get(step), other.fingerprints.get(step)
        return own is None or theirs is None or self.layout.alike(own, theirs)

    def keeps_to(self, expected: "Playback") -> bool:
        """For a playback that is under way: whether its latest step, and its end if that has come, are as expected."""
        if self.has_ended or self.error or len(self.rewards) >= len(expected.rewards):
            return self.repeats(expected)
        return self.agrees_at(expected, len(self.rewards) - 1)

    def repeats(self, other: "Playback") -> bool:
        own, theirs = (
            (len(each.rewards), RESET in each.fingerprints, each.has_ended, not each.error, bool(each.success))
            for each in (self, other)
        )
        ends_alike = self.terminated == other.terminated or None in (self.terminated, other.terminated)
        return own == theirs and ends_alike and all(self.agrees_at(other, step) for step in range(RESET, own[0]))

    def drifts_from_last_bits(self, other: "Playback") -> bool:
        """Whether the first observation that is not exactly the other's is off by no more than rounding."""
        pairs = zip(self.fingerprints.items(), other.fingerprints.values(), strict=False)
        errors = (_compare(self.layout, step, own, theirs)[0].error for (step, own), theirs in pairs)
        return 0 < next(filter(None, errors), 0) <= LAST_BITS


def play_actions(batch: EnvBatch, playbacks: Mapping[int, Playback], actions: Iterable[Array]) -> Iterator[list[int]]:
    """Steps the playbacks' slots, which have been reset. After each step, gives those whose episode goes on."""
    slots = list(playbacks)
    active = np.isin(np.arange(batch.group.width), slots)
    for action in actions:
        watchdog.beats += 1
        rewards, ends = batch.step(active, action)
        ended = {end.slot: end for end in ends}
        for slot in slots:
            playbacks[slot].add(batch, slot, rewards.item(slot), ended.get(slot))
        if ended:
            slots = [slot for slot in slots if slot not in ended]
            active[list(ended)] = False
        yield slots
        if not slots:
            return


def find_difference(job: ReplayJob, result: Playback) -> Difference | None:
    """Where a replay, which may be under way, first differs from its episode, and what the likely cause is."""
    expected = Playback.stored(job, result.layout)
    if result.repeats(expected):
        return None
    rewards, fingerprints = np.array(expected.rewards), expected.fingerprints
    by_observation = [
        _compare(result.layout, step, fingerprints[step], each)
        for step, each in result.fingerprints.items()
        if step in fingerprints
    ]
    by_reward = list(_compare_rewards(rewards, result.rewards))
    findings = [finding for _, finding in [*by_observation, *by_reward] if finding] + list(
        _compare_ends(expected, result)
    )
    if not findings:
        return None
    first = min(findings, key=lambda finding: (finding.is_faint, finding.step))
    # A reward that takes few values would agree whatever the state is.
    is_dense = len(np.unique(rewards)) >= max(LEAST_DENSE_STEPS, len(rewards) / 2)
    observed = [measurement for measurement, _ in by_observation]
    measured = sorted(observed + [measurement for measurement, _ in by_reward if is_dense])
    cause, evidence = _explain(first, observed, measured, is_dense)
    stored, replayed = _totals(rewards.tolist()), _totals(result.rewards)
    found = job.episode, first.step, first.what, first.size, first.detail, cause, evidence, stored, replayed
    return Difference(*found, first.relative_size)


def _totals(rewards: list[float]) -> dict[str, float | None]:
    total = float(sum(rewards))
    return {"reward_sum": total if math.isfinite(total) else None, "length": len(rewards)}


def _explain(
    first: _Finding, observed: list[Measurement], measured: list[Measurement], is_dense: bool
) -> tuple[Cause, str]:
    if first.what in ("error", "spaces"):
        return "change", "The stored actions no longer play as they did."
    if first.is_faint:
        return "unclear", "Only images differ, and by a few levels, as those of another renderer do."
    later = [each for each in observed if each.step >= first.step]
    is_noise = first.what == "reward" and first.relative_size < LEAST_CHANGED_REWARD
    if first.what != "observation" and later and not later[0].error and not is_noise:
        return (
            "change",
            f"The observation at step {later[0].step} is the stored one, so the rule for the {first.what} differs.",
        )
    if first.what == "observation" or (first.what == "reward" and (is_dense or is_noise)):
        return judge(measured, Measurement(first.step, first.relative_size))
    if any(each.step == first.step - 1 and not each.error for each in measured):
        return "change", f"Up to step {first.step - 1} it agrees exactly, and then the {first.what} differs."
    return (
        "unclear",
        f"The {first.what} can flip on the slightest difference, and nothing stored shows the state before.",
    )


def _compare(layout: Layout, step: int, stored: Array, replayed: Array) -> tuple[Measurement, _Finding | None]:
    if stored.shape != replayed.shape:
        return Measurement(step, math.inf), _Finding(step, "spaces", "the observation has another shape")
    with np.errstate(all="ignore"):
        gaps = np.nan_to_num(abs(stored.astype(np.float64) - replayed), nan=math.inf, posinf=math.inf)
    is_equal = (stored == replayed) | (np.isnan(stored) & np.isnan(replayed))
    gaps[is_equal | (layout.camera_places & (gaps <= PIXEL_NOISE))] = 0
    size = float(gaps.max())
    scales = _scales(layout, np.maximum(abs(stored), abs(replayed)))
    measurement = Measurement(step, min(1.0, float((gaps / scales).max())))
    if layout.alike(replayed, stored):
        return measurement, None
    subject = "a mean over a part of the observation" if layout.has_large_leaves else "the observation"
    detail = f"{subject} differs by up to {size:.3g}" if math.isfinite(size) else "the observation is not finite"
    finding = _Finding(step, "observation", detail, size if math.isfinite(size) else None, measurement.error)
    if size <= RENDERER_LEVELS and layout.alike(np.where(layout.camera_places, stored, replayed), stored):
        return Measurement(step, 0), finding._replace(is_faint=True)
    return measurement, finding


def _scales(layout: Layout, magnitudes: Array) -> Array:
    """Each value's own size, or the typical one's if it is near 0. Images have a typical size of their own."""
    scales: Array = np.nan_to_num(magnitudes, posinf=0).astype(np.float64)
    for places in (layout.camera_places, ~layout.camera_places):
        present = scales[places & (scales > ABSOLUTE_TOLERANCE)]
        scales[places] = np.maximum(scales[places], np.quantile(present, 0.5, method="lower") if len(present) else 1)
    return scales


def _compare_rewards(stored: Array, replayed: list[float]) -> Iterator[tuple[Measurement, _Finding | None]]:
    """Up to the first that differs. The scale is the typical reward's too, since one reward may be near 0."""
    typical = float(np.median(abs(stored)))
    for step, (before, now) in enumerate(zip(stored.tolist(), replayed, strict=False)):
        size = abs(now - before)
        error = (size and size / max(abs(before), abs(now), typical)) if math.isfinite(size) else 1.0
        if same_reward(now, before):
            yield Measurement(step, error), None
            continue
        detail = f"the reward is {now:.7g}, and was {before:.7g}"
        yield Measurement(step, error), _Finding(step, "reward", detail, size if math.isfinite(size) else None, error)
        return


def _compare_ends(expected: Playback, result: Playback) -> Iterator[_Finding]:
    length, stored_length = len(result.rewards), len(expected.rewards)
    if result.error:
        yield _Finding(length, "error", f"it stops with an error ({brief(result.error).splitlines()[-1]})")
    elif not result.has_ended:
        if length >= stored_length:
            yield _Finding(length - 1, "ending", f"it goes on after its {length:,} steps")
    elif length < stored_length:
        yield _Finding(length - 1, "ending", f"it ends after {length:,} of its {stored_length:,} steps")
    elif expected.terminated not in (None, result.terminated):
        yield _Finding(length - 1, "ending", f"it is now {'terminated' if result.terminated else 'truncated'}")
    elif bool(expected.success) != bool(result.success):
        yield _Finding(length - 1, "success", f"it {'now' if result.success else 'no longer'} succeeds")
