"""Decides where the frames of a group's videos come from. Nothing else does."""

from dataclasses import dataclass, replace

from rollcast.core.groups import CaptureMethod, EnvTraits, Group
from rollcast.options.settings import VideoSelection


@dataclass(frozen=True)
class CapturePlan:
    """How a group's videos are made."""

    method: CaptureMethod
    records_live: bool  # episodes are rendered as they play
    records_clips: bool
    may_switch_to_live: bool  # should a replay turn out to differ from its episode


def plan_capture(group: Group, videos: VideoSelection) -> CapturePlan:
    """A group that has a method keeps it: it is resumed, or has switched to live capture."""
    method = group.capture or _choose_method(group.traits, videos)
    can_render = not group.traits.render_problem
    return CapturePlan(
        method,
        records_live=can_render and method == "live" and videos.wants_episode_videos,
        records_clips=can_render and videos.clip_when is not None,
        may_switch_to_live=videos.capture == "auto" and group.seeded and not group.in_order,
    )


def side_by_side(group: Group, videos: VideoSelection) -> Group:
    """A group in order as training plays it: in parallel, and so with episodes that no replay can rebuild."""
    traits = replace(group.traits, replay_problem=group.traits.replay_problem or "an episode depends on earlier ones")
    if traits.order == "policy":
        return replace(group, in_order=False)
    capture = group.capture if traits.order == "statistics" else _choose_method(traits, videos)
    return replace(group, in_order=False, traits=traits, capture=capture)


def _choose_method(traits: EnvTraits, videos: VideoSelection) -> CaptureMethod:
    if videos.capture == "live" or replay_lacks_policy_draws(traits):
        return "live"
    if videos.capture == "auto" and traits.replay_problem:
        return "live"
    return "fresh" if traits.fresh else "reuse"


def replay_lacks_policy_draws(traits: EnvTraits) -> bool:
    """Whether policy and environment take turns at one stream of random numbers, which a replay cannot follow."""
    return traits.policy_shares_stream and traits.steps_draw_globally
