"""Whether --until-decided can decide a run."""

from collections.abc import Iterable

from rollcast.core.errors import InputError
from rollcast.core.groups import Group
from rollcast.core.variation import Variation
from rollcast.options.settings import Settings
from rollcast.recording.decision import NEEDS_RANGE
from rollcast.rollout.spec import RunSpec

MOST_POLICIES = 1000


def check_can_decide(spec: RunSpec, settings: Settings, episodes: int | None, stored: Iterable[Group]) -> None:
    if episodes is None:
        raise InputError("--until-decided counts episodes. Give the most to play as --episodes, and not --steps.")
    if settings.policy.follow:
        raise InputError("--until-decided needs all its policies from the start. Leave out --follow.")
    if settings.env.seeding == "worker":
        raise InputError("--until-decided needs a seed for each episode. Leave out --seeding worker.")
    if Variation(settings.env.vary).lists:
        raise InputError("--until-decided cannot take the lists of --vary. Give a range, or each value as a case.")
    if len({case.episodes or episodes for case in spec.cases}) > 1:
        raise InputError("--until-decided plays all cases equally often. Give them the same number of episodes.")
    if any(len(spec.cases_of(label)) < len(spec.cases) for label in spec.policies):
        raise InputError(
            "--until-decided plays every policy in every case, but these policies have tasks of their own. "
            "Run one task at a time, and name the policies with --policy."
        )
    if len(spec.policies) > MOST_POLICIES:
        raise InputError(
            f"--until-decided takes up to {MOST_POLICIES:,} policies, not {len(spec.policies):,}. Give fewer."
        )
    if (labels := {group.policy_label for group in stored}) and labels != spec.policies.keys():
        raise InputError(
            f"The run's policies have changed, starting with {min(labels ^ spec.policies.keys())}, and the error "
            "rate of --until-decided is shared among a fixed set. Choose another --out."
        )
    if len(spec.policies) == 1:
        _check_one_policy(settings)
    else:
        _check_several_policies(settings)
    verdict = settings.verdict
    is_by_return = verdict.measure == "return" or (len(spec.policies) == 1 and verdict.min_return is not None)
    if is_by_return and not verdict.return_range:
        raise InputError(NEEDS_RANGE)


def _check_one_policy(settings: Settings) -> None:
    verdict = settings.verdict
    thresholds = {"success": verdict.min_success, "return": verdict.min_return}
    given = {measure for measure, value in thresholds.items() if value is not None}
    if not (given or verdict.interval_width):
        raise InputError(
            "With one policy, --until-decided needs something to decide: give --min-success, --min-return or "
            "--interval-width. "
            "To choose among policies, repeat --policy."
        )
    if len(given | {verdict.measure} - {"auto"}) > 1:
        raise InputError("--until-decided settles either the success rate or the mean return. Ask about only one.")
    limits = verdict.return_range
    if limits and verdict.min_return is not None and not limits[0] <= verdict.min_return <= limits[1]:
        raise InputError(
            "--min-return lies outside --return-range, so there is nothing to decide. Correct one of them."
        )


def _check_several_policies(settings: Settings) -> None:
    if settings.verdict.interval_width:
        raise InputError("--interval-width is for one policy. Several are played until one is better: leave it out.")
