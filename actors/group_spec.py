"""A group of episodes together with the code that plays it."""

from dataclasses import dataclass, replace
from typing import Any

from rollcast.core.jobs import Group
from rollcast.core.layout import Spaces
from rollcast.envs.source import EnvSource
from rollcast.policies.source import PolicySource
from rollcast.policies.weights import Weights


@dataclass(frozen=True)
class GroupSpec:
    """Everything that an actor needs in order to play or replay a group's episodes."""

    group: Group
    env: EnvSource
    policy: PolicySource | None = None  # replay needs none, nor does a caller who chooses the actions
    weights: Weights | None = None  # an individual's own, in place of the run's
    spaces: Spaces | None = None  # once they are known, no environment is built just to read them
    may_reseed: bool = True  # false if the actor shares the global generators with the caller's running code

    def with_group(self, **changes: Any) -> "GroupSpec":
        return replace(self, group=replace(self.group, **changes))
