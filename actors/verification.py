"""Replays an episode's actions to their end, and measures how far the result is from the stored episode."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rollcast.actors.batches.interface import EnvBatch, EpisodeEnd
from rollcast.actors.scoring import EpisodeScorer, ScoringConfig
from rollcast.core.divergence import LAST_BITS, Cause, Measurement, judge
from rollcast.core.errors import brief
from rollcast.core.layout import ABSOLUTE_TOLERANCE, PIXEL_NOISE, RELATIVE_TOLERANCE, Layout, same_reward
from rollcast.core.records import Array, ReplayJob

LEAST_DENSE_STEPS = 4
RENDERER_LEVELS = 8  # of 255, over a block of an image. MuJoCo's antialiasing alone makes 4
LEAST_CHANGED_REWARD = 1e-4  # relative. A smaller difference may come from bits that a fingerprint lacks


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
class ReplayResult:
    """What one replay gave."""

    layout: Layout
    rewards: list[float] = field(default_factory=list)
    fingerprints: dict[int, Array] = field(default_factory=dict)  # by step
    end: EpisodeEnd | None = None
    success: bool | None = None

    def repeats(self, other: "ReplayResult") -> bool:
        return (
            (len(self.rewards), self.success) == (len(other.rewards), other.success)
            and np.allclose(self.rewards, other.rewards, RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE, equal_nan=True)
            and all(map(self.layout.alike, self.fingerprints.values(), other.fingerprints.values()))
        )

    def drifts_from_last_bits(self, other: "ReplayResult") -> bool:
        """Whether the first observation that is not exactly the other's is off by no more than rounding."""
        pairs = zip(self.fingerprints.items(), other.fingerprints.values(), strict=False)
        errors = (_compare(self.layout, step, own, theirs)[0].error for (step, own), theirs in pairs)
        return 0 < next(filter(None, errors), 0) <= LAST_BITS


def observe_replay(
    batch: EnvBatch,
    job: ReplayJob,
    steps: Iterator[tuple[float, EpisodeEnd | None]],
    scoring: ScoringConfig,
    every_step: bool = False,
) -> ReplayResult:
    """Success is read only where `info` decides it. Without `every_step`, only stored fingerprints get a partner."""
    result, wanted = ReplayResult(batch.observation_layout), job.trace.fingerprints_by_step()
    scorer = EpisodeScorer(ScoringConfig(success_rule=scoring.success_rule), batch)
    for step, (reward, result.end) in enumerate(steps):
        if result.end and result.end.error:
            return result
        result.rewards.append(reward)
        scorer.after_step((0,))
        if every_step or step in wanted:
            is_weighted = step not in wanted or wanted[step].is_weighted
            result.fingerprints[step] = result.layout.fingerprints(batch.observations, is_weighted)[0]
    scorer.end([0], [job.episode])
    result.success = scorer.success_of(job.episode) if scoring.success_rule.keys else job.success
    return result


def find_difference(job: ReplayJob, result: ReplayResult) -> Difference | None:
    rewards, fingerprints = job.trace.rewards.astype(np.float64), job.trace.fingerprints_by_step()
    by_observation = [
        _compare(result.layout, step, fingerprints[step].values, each)
        for step, each in result.fingerprints.items()
        if step in fingerprints
    ]
    by_reward = list(_compare_rewards(rewards, result.rewards))
    findings = [finding for _, finding in [*by_observation, *by_reward] if finding] + list(_compare_ends(job, result))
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
    size, scales = float(gaps.max()), _scales(layout, np.maximum(abs(stored), abs(replayed)))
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


def _compare_ends(job: ReplayJob, result: ReplayResult) -> Iterator[_Finding]:
    end, length, stored_length = result.end, len(result.rewards), len(job.trace.rewards)
    if end and end.error:
        yield _Finding(length, "error", f"it stops with an error ({brief(end.error).splitlines()[-1]})")
    elif not end:
        yield _Finding(length - 1, "ending", f"it goes on after its {length:,} steps")
    elif length < stored_length:
        yield _Finding(length - 1, "ending", f"it ends after {length:,} of its {stored_length:,} steps")
    elif job.terminated not in (None, end.terminated):
        yield _Finding(length - 1, "ending", f"it is now {'terminated' if end.terminated else 'truncated'}")
    elif bool(job.success) != bool(result.success):
        yield _Finding(length - 1, "success", f"it {'now' if result.success else 'no longer'} succeeds")
