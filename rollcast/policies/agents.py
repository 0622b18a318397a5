"""Plays several agents, each with its policy, as one policy on joint observations."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from rollcast.data.agents import KEPT_INFOS, OTHER_AGENTS, matches
from rollcast.data.layout import ActionLayout, Layout, MisfitError, nest
from rollcast.data.records import Array
from rollcast.errors import InputError
from rollcast.policies.function import FunctionPolicy
from rollcast.policies.interface import Chunk, Context, Decision, HoldsRandomness, RowError, ServedPolicy
from rollcast.policies.kinds import users_part
from rollcast.policies.source import PolicySource
from rollcast.policies.weights import Weights, with_weights
from rollcast.standalone.generators import derived_seed


class _AgentContext(Context):
    """A context with one row for each agent of a set in each slot. The agents of a slot share its random streams."""

    def __init__(self, joint: Context, agents: Sequence[str]) -> None:
        super().__init__(len(joint.active) * len(agents))
        self.joint, self.global_generators = joint, joint.global_generators
        self.agents = list(agents) * len(joint.active)
        self._per_slot = len(agents)

    def switch_stream(self, row: int) -> None:
        self.joint.switch_stream(row // self._per_slot)


class _AgentSet:
    """The agents that share a policy and a pair of spaces. That policy gets them all as one batch."""

    def __init__(self, pattern: str, source: PolicySource, spaces: tuple[Space[Any], Space[Any]], agent: str) -> None:
        self.pattern, self.spaces, self.agents, self.places = pattern, spaces, list[str](), list[int]()
        self.observed, self._acted = Layout(spaces[0]), ActionLayout(spaces[1])
        self._idle_action = self._acted.blank(1)[0]
        try:
            self.policy = with_weights(source.build(*spaces), self.observed, Weights())
        except InputError as error:
            raise InputError(f"For the agent {agent}: {error}") from None
        if isinstance(self.policy, ServedPolicy):
            raise InputError("A policy behind a server cannot play one of several agents. Give its code or its file.")
        self._context: _AgentContext | None = None

    def context_for(self, joint: Context, active: Array) -> Context:
        count = len(self.agents)
        if self._context is None or self._context.joint is not joint:
            self._context = _AgentContext(joint, self.agents)
            self._has_acted = np.zeros((len(joint.active), count), bool)
        context = self._context
        self._has_acted[joint.first] = False
        context.active[:] = (active[:, self.places] & joint.active[:, None]).ravel()
        context.first[:] = context.active & ~self._has_acted.ravel()
        context.infos = [
            {} if agent in info.get(KEPT_INFOS, ()) else info.get(agent, {})
            for info in joint.infos
            for agent in self.agents
        ]
        if isinstance(self.policy, FunctionPolicy):
            given = joint.given_observations
            context.given_observations = [
                each and each["observations"][agent] for each in given for agent in self.agents
            ]
        for row in context.first.nonzero()[0].tolist():
            context.episodes[row], context.cases[row] = joint.episodes[row // count], joint.cases[row // count]
            if row not in context.answered:
                context.rngs.reseed(row, derived_seed(joint.rngs.seeds[row // count], context.agents[row]))
        return context

    def act(self, observations: Mapping[str, object], context: Context) -> tuple[Array, Mapping[str, Any]]:
        leaves = zip(*(self.observed.parts(observations[agent]) for agent in self.agents), strict=True)
        stacked = (np.stack(parts, axis=1).reshape(len(context.active), *parts[0].shape[1:]) for parts in leaves)
        result = self.policy.act(nest(self.spaces[0], stacked), context)
        result, extras = (result.actions, result.extras) if isinstance(result, Decision) else (result, {})
        if isinstance(result, Chunk):
            raise MisfitError(
                "With several agents, a policy must give one action at a time, and no chunk. Return only its first "
                "action."
            )
        try:
            actions = self._acted.pack(result, context.active).copy()
        except MisfitError as error:
            agent, slots = context.agents[(*error.rows, 0)[0]], {row // len(self.agents) for row in error.rows}
            raise type(error)(f"For the agent {agent}: {error}", tuple(slots)) from None
        actions[~context.active] = self._idle_action
        return actions, extras

    def keep_answers(self, actions: Array | None, failed_slot: int) -> None:
        """The step will be asked for again, and a second call would advance a function's state twice."""
        assert self._context
        answered = self._context.answered if actions is None else dict(enumerate(self._acted.split(actions)))
        self._context.answered = {row: each for row, each in answered.items() if row // len(self.agents) != failed_slot}

    def finish_step(self, actions: Array, extras: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Gives the actions and the extras by agent."""
        assert self._context
        self._has_acted |= self._context.active.reshape(self._has_acted.shape)
        rows = {agent: slice(place, None, len(self.agents)) for place, agent in enumerate(self.agents)}
        return (
            {agent: self._acted.tree(actions[own]) for agent, own in rows.items()},
            {f"{agent}/{name}": values[own] for name, values in extras.items() for agent, own in rows.items()},
        )

    def reseed(self, slot: int, seed: int) -> None:
        for place, agent in enumerate(self.agents if self._context else ()):
            assert self._context
            row = slot * len(self.agents) + place
            own_seed = derived_seed(seed, agent)
            self._context.rngs.reseed_in_place(row, own_seed)
            if isinstance(self.policy, HoldsRandomness):
                self.policy.reseed(row, own_seed)


class AgentsPolicy(HoldsRandomness):
    """Plays all agents. Each gets the policy of the first pattern that matches it, or else the run's own."""

    def __init__(self, source: PolicySource, observation_space: Any, action_space: Any) -> None:
        self._sets: list[_AgentSet] = []
        self._has_several_sources = bool(source.for_agents)
        for place, (agent, observed) in enumerate(observation_space["observations"].items()):
            pattern = next((each for each in source.for_agents if matches(agent, each)), OTHER_AGENTS)
            spaces = observed, action_space[agent]
            own = next((each for each in self._sets if (each.pattern, each.spaces) == (pattern, spaces)), None)
            if own is None:
                self._sets.append(own := _AgentSet(pattern, source.for_agents.get(pattern, source), spaces, agent))
            own.agents.append(agent)
            own.places.append(place)
        # Functions come first. Only they fail for one row alone, and only they can be told what they have answered.
        self._sets.sort(key=lambda each: not isinstance(each.policy, FunctionPolicy))
        self.policies: list[Any] = [each.policy for each in self._sets]
        self.users_code = [part for part in map(users_part, self.policies) if part is not None] or None

    @property
    def warnings(self) -> list[str]:
        own = (policy for policy in self.policies if users_part(policy) is not policy)
        return list(dict.fromkeys(warning for policy in own for warning in getattr(policy, "warnings", ())))

    def act(self, observations: Any, context: Context) -> Any:
        answers: list[tuple[Array, Mapping[str, Any]]] = []
        for each in self._sets:
            try:
                answers.append(
                    each.act(observations["observations"], each.context_for(context, observations["active"]))
                )
            except RowError as error:
                slot = error.row // len(each.agents)
                for earlier, (actions, _) in zip(self._sets, answers, strict=False):
                    earlier.keep_answers(actions, slot)
                each.keep_answers(None, slot)
                raise RowError(slot) from error.__cause__
        joint_actions, joint_extras = dict[str, Any](), dict[str, Any]()
        for each, answer in zip(self._sets, answers, strict=True):
            actions_by_agent, extras_by_agent = each.finish_step(*answer)
            joint_actions |= actions_by_agent
            joint_extras |= extras_by_agent
        return Decision(joint_actions, joint_extras) if joint_extras else joint_actions

    def set_weights(self, weights: Any) -> None:
        """With --policy-for, they are a dict by pattern."""
        by_pattern = weights if self._has_several_sources else {OTHER_AGENTS: weights}
        for each in self._sets:
            with_weights(each.policy, each.observed, Weights(values=by_pattern.get(each.pattern)))

    def reseed(self, row: int, seed: int) -> None:
        for each in self._sets:
            each.reseed(row, seed)

    def close(self) -> None:
        for policy in self.policies:
            if hasattr(policy, "close"):
                policy.close()
