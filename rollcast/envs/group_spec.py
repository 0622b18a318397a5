"""A group of episodes together with the code that plays it."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from rollcast import usercode
from rollcast.data.groups import Group, uses_index
from rollcast.data.layout import Spaces
from rollcast.envs.source import EnvSource
from rollcast.policies.source import PolicySource
from rollcast.policies.weights import Weights


@dataclass(frozen=True)
class GroupSpec:
    """Everything that an actor needs in order to play or replay a group's episodes."""

    group: Group
    env: EnvSource
    policy: PolicySource | None = None  # a replay needs none, nor does a caller who chooses the actions
    weights: Weights | None = None  # an individual's own, in place of the run's
    spaces: Spaces | None = None  # once they are known, no environment is built just to read them
    may_reseed: bool = True  # false if the actor shares the global generators with the caller's running code
    episodes: int = 0  # to be played; 0 for a group that has no set count
    full_width: int = 0  # the group's own width, in a spec that has been narrowed for a probe or a replay

    @functools.cached_property
    def env_key(self) -> str:
        """Equal only for groups whose environments are built from the same code and the same values."""
        group = self.group
        return usercode.value_key(
            self.env.key,
            *group.env_args,
            *group.env_args.values(),
            group.wrappers,
            group.max_steps,
            group.varied,
            tuple(group.team),
        )

    @property
    def scene_key(self) -> str:
        """Equal for groups whose environments are also reset alike."""
        return usercode.value_key(self.env_key, self.group.options)

    @functools.cached_property
    def is_built_by_index(self) -> bool:
        """Whether each episode needs an environment with arguments of its own."""
        return uses_index(self.group.env_args) or self.group.variation.varies_arguments or bool(self.env.by_slot)

    @functools.cached_property
    def env_family(self) -> str:
        """Equal for groups whose environments differ at most in the values of their arguments."""
        return repr((self.env.key, sorted(self.group.env_args), [name for name, _ in self.group.wrappers]))

    def with_group(self, **changes: Any) -> "GroupSpec":
        return replace(self, group=replace(self.group, **changes))

    def with_values_of(self, index: int, changed: Mapping[str, object] = {}) -> "GroupSpec":
        """Every episode gets the varied values of one, except for those in `changed`."""
        return replace(self, group=self.group.with_fixed_values({**self.group.variation.values_at(index), **changed}))

    def narrowed(self, width: int) -> "GroupSpec":
        """For a batch of a few slots, each with a seed of its own."""
        narrow = self.with_group(seeded=True).with_traits(width=width)
        return replace(narrow, full_width=self.full_width or self.group.width)

    def with_traits(self, **traits: object) -> "GroupSpec":
        return replace(self, group=self.group.with_traits(**traits))
