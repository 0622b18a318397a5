"""Sources of actions: the caller of `make_vec`, or a policy, which is built and checked here."""

import contextlib
from collections.abc import Collection, Iterable, Mapping, Set
from time import perf_counter
from typing import Any

import numpy as np

from rollcast import usercode
from rollcast.actors.chunks import AskedPolicy, ChunkPlayer, LocalRequests, checked_extras
from rollcast.actors.observer import Images, Observer, policy_spaces
from rollcast.data.groups import FIRST_RULES, Group, fill, prompt_in
from rollcast.data.layout import MisfitError
from rollcast.data.records import Array, Job, Requests
from rollcast.envs.batch import EnvBatch
from rollcast.errors import InputError
from rollcast.media.frames import levels
from rollcast.options.settings import Settings
from rollcast.policies.agents import AgentsPolicy
from rollcast.policies.interface import Chunk, Context, Decision, HoldsRandomness, Policy, ServedPolicy
from rollcast.policies.jax_policy import from_jitted, random_jax_policy
from rollcast.policies.kinds import copied_parts, users_part
from rollcast.policies.sampling import RandomPolicy
from rollcast.policies.source import PolicySource
from rollcast.policies.weights import Weights, with_tensors, with_weights
from rollcast.runtime.watchdog import watchdog
from rollcast.standalone.global_generators import seeded


class ActionSource:
    """Knows which slots have an episode, and what came with their actions. In this base, the caller chooses those."""

    def __init__(self, batch: EnvBatch) -> None:
        self._batch, self.context = batch, Context(batch.group.width)
        # These are memoryviews of the context's arrays, since setting one item of a view takes half as long.
        self.active, self.episodes = self.context.active.data, self.context.episodes.data
        self._blank_observation = batch.observation_layout.blank(1)[0]
        self.plays_chunks = self.may_wait = False
        self.waiting: list[int] = []  # the slots that stand still in this batch step, until their policy replies
        self.extras: Mapping[str, Array] = {}  # they hold until the next Decision
        self.maps: Array | None = None  # (slots, height, width), for a video's overlay
        self.images: Mapping[int, Images] = {}  # by slot: those of --observe, if they were rendered for this step

    def begin(self, jobs: Mapping[int, Job]) -> None:
        for slot, (episode, _, _) in jobs.items():
            self.active[slot], self.episodes[slot] = True, episode

    def end(self, slots: Collection[int]) -> None:
        """These slots have no episode, and their rows keep whatever observations the batch has."""
        for slot in slots:
            self.active[slot] = False

    def pad(self, slot: int) -> None:
        """The slot has no episode, so a policy sees a blank observation there."""
        self._batch.observations[slot] = self._blank_observation
        self.end([slot])

    def choose_actions(self) -> Array:
        """One for each slot. Raises the policy's own errors, and MisfitError for a result that does not fit."""
        raise NotImplementedError("the caller chooses them")

    def set_weights(self, weights: Weights) -> None:
        """Only a policy has any."""

    def requests(self, slots: Iterable[int]) -> dict[int, Requests]:
        """The request counts of the episodes that have just ended, by episode number, where they were counted."""
        return {}

    def take_camera_seconds(self) -> float:
        return 0.0


class PolicyRunner(ActionSource):
    """Keeps the policy's `Context` up to date as episodes begin and end. Row r of the policy's batch is slot r."""

    def __init__(
        self,
        policy: Policy,
        batch: EnvBatch,
        settings: Settings,
        stores_extras: bool = False,
        in_lockstep: bool = False,
    ) -> None:
        """Extras that are stored must keep their shapes. With `in_lockstep`, no slot steps without the others."""
        super().__init__(batch)
        group, traits, overlay = batch.group, batch.group.traits, settings.frames.overlay
        self.policy, self._tensor_device = policy, traits.tensor_device
        self._policy_with_weights = with_tensors(policy, traits.tensor_device)
        if traits.server_metadata is not None and isinstance(policy, ServedPolicy):
            policy.expect_metadata(traits.server_metadata)
        self.weights = Weights()
        self._overlay, self._stores_extras = overlay, stores_extras
        self._reads_prompts = group.takes_prompt_from_info
        self._extra_shapes: dict[str, tuple[int, ...]] | None = None
        self._has_acted = False
        context = self.context
        self._first = context.first.data
        self._all_false = np.zeros(group.width, bool).data
        context.cases = [{"name": group.case, **group.fields}] * group.width
        context.ask_envs = batch.ask_envs
        context.given_observations = batch.given_observations if passes_given_forms(group) else ()
        context.global_generators, context.shares_stream = batch.global_generators, traits.policy_shares_stream
        batch.global_generators.search("policy", users_part(policy))
        batch.global_generators.isolate("env", traits.global_generators)
        batch.global_generators.isolate("policy", traits.policy_generators)
        self._acts_on_batches = users_part(policy) is policy
        self._slots_with_stream = set[int]()
        self._stream_row = 0  # whose stream a batched policy draws on
        self.observer = Observer(batch)
        self._observed = self.observer.layout() if group.observe else batch.observation_layout
        self._latency, self._in_lockstep = settings.policy.latency, in_lockstep
        self._renders_every_step = traits.observes_every_step or settings.output.keep_observations
        self._local_requests = LocalRequests(self._call, self._observed, batch.action_layout, context)
        self._player: ChunkPlayer | None = None  # most policies are simply called at every step, which is faster
        self._uncounted: set[int] = set()  # the slots whose episode began before there was a player
        if isinstance(policy, ServedPolicy):
            for slot in range(group.width):  # the last sampler may have left requests behind
                policy.cancel(slot)
            self._start_player(policy)
            self.may_wait = not in_lockstep
        elif group.observe or self._latency:
            self._start_player(self._local_requests)

    def _start_player(self, policy: AskedPolicy) -> ChunkPlayer:
        self.plays_chunks = True
        self._player = ChunkPlayer(
            policy,
            self._batch,
            self.observer,
            self.context,
            self._latency,
            self._in_lockstep,
            self._renders_every_step,
        )
        return self._player

    def set_weights(self, weights: Weights) -> None:
        if weights is not self.weights:
            if weights.normaliser and (self._batch.group.observe or isinstance(self.policy, ServedPolicy)):
                raise InputError(
                    "Observations cannot be normalised under --observe, or for a served policy. "
                    "Switch normalisation off, and normalise them inside the policy."
                )
            if weights.normaliser:
                self.context.given_observations = ()
            self._policy_with_weights = with_weights(self.policy, self._observed, weights, self._tensor_device)
            if self._player and weights.version != self.weights.version:
                self._player.discard_plans()
            self.weights = weights

    def begin(self, jobs: Mapping[int, Job]) -> None:
        context = self.context
        first, active, episodes, seeds = self._first, self.active, self.episodes, context.rngs.seeds
        for slot, (episode, index, seed) in jobs.items():
            first[slot] = active[slot] = True
            context.cases[slot] = {"name": "", "index": index}
            episodes[slot], seeds[slot] = episode, seed
        context.rngs.forget(jobs)
        if context.answered:
            context.answered = {slot: action for slot, action in context.answered.items() if slot not in jobs}
        if self._player:
            for slot in jobs:
                self._player.begin(slot)
                self._uncounted.discard(slot)
        if context.global_generators.any_isolated:
            self._start_streams(jobs.keys())
        if self._batch.group.case or self._batch.group.is_mixed or self._reads_prompts:
            for slot, (_, index, _) in jobs.items():
                group = self._batch.group_of(slot)
                own = group.in_cycle(index)
                context.cases[slot] = fill({"name": group.case, **group.fields}, own) | {"index": own}

    def _start_streams(self, slots: Set[int]) -> None:
        """Draws for several episodes at once cannot repeat, so seeding them anew for each would only cost time."""
        if self._acts_on_batches and self._active_count() > len(slots):
            if self._slots_with_stream.issuperset(slots):
                return
            slots = slots - self._slots_with_stream
        self._slots_with_stream.update(slots)
        self.context.unseeded_streams.update(slots)

    def _active_count(self) -> int:
        return self.active.tobytes().count(True)

    def reseed(self, slot: int, seed: int) -> None:
        """The slot's episode goes on with new randomness, and its policy is asked again at once."""
        context = self.context
        context.rngs.reseed_in_place(slot, seed)
        context.shares_stream = False
        context.unseeded_streams.add(slot)
        if isinstance(self.policy, HoldsRandomness):
            self.policy.reseed(slot, seed)
        if self._player:
            self._player.discard_plans()

    def end(self, slots: Collection[int]) -> None:
        for slot in slots:
            self.active[slot] = False
        if self._player:
            for slot in slots:
                self._player.end(slot)

    def requests(self, slots: Iterable[int]) -> dict[int, Requests]:
        if not self._player:
            return {}
        counted = (slot for slot in slots if slot not in self._uncounted)
        return {self.episodes[slot]: self._player.plans[slot].requests for slot in counted}

    def take_camera_seconds(self) -> float:
        seconds, self.observer.seconds = self.observer.seconds, 0.0
        return seconds

    def choose_actions(self) -> Array:
        batch, context = self._batch, self.context
        context.infos = batch.policy_infos
        if self._reads_prompts:
            for slot in np.flatnonzero(context.active).tolist():
                context.cases[slot] = {**context.cases[slot], **prompt_in(context.infos[slot])}
        if self._player:
            return self._next_planned(self._player)
        began = perf_counter()
        observations = batch.observations.copy()  # the policy may keep or change them
        result = self._call(self._observed.tree(observations) if self._observed.nested else observations)
        if type(result) is not np.ndarray:
            is_decision = isinstance(result, Decision)
            if isinstance(result.actions if is_decision else result, Chunk):
                self._uncounted = set(np.flatnonzero(~context.first).tolist())
                answers = self._local_requests.read(result, perf_counter() - began)
                (player := self._start_player(self._local_requests)).adopt(answers)
                return self._next_planned(player)
            if is_decision:
                self.extras = self._checked(result.extras)
                result = result.actions
        actions = batch.action_layout.pack(result, context.active)
        self._first[:], self._has_acted = self._all_false, True
        if self._overlay:
            self.maps = _overlay_maps(self.extras, self._overlay)
        return actions

    def _call(self, observations: object) -> Any:
        context = self.context
        if context.global_generators.any_isolated:
            if not self.active[self._stream_row]:
                # Switching takes time, and only an episode that plays alone can repeat its draws.
                keeps_stream = self._has_acted and self._active_count() > 1
                self._stream_row = self._stream_row if keeps_stream else int(context.active.argmax())
            context.switch_stream(self._stream_row)
        return self._policy_with_weights.act(observations, context)

    def _next_planned(self, player: ChunkPlayer) -> Array:
        actions, extras, self.waiting = player.next_step()
        self.images = player.step_images
        if extras:
            self.extras = self._checked(extras)
        self._has_acted = True
        if self._overlay:
            self.maps = _overlay_maps(self.extras, self._overlay)
        return actions

    def _checked(self, extras: Mapping[str, object]) -> dict[str, Array]:
        arrays = checked_extras(extras, self._batch.group.width)
        shapes = {name: values.shape for name, values in arrays.items()}
        if self._extra_shapes is None:  # stored extras cannot begin late, or they would lack their first steps
            self._extra_shapes = {} if self._stores_extras and self._has_acted else shapes
        if shapes != self._extra_shapes and (self._stores_extras or shapes.keys() != self._extra_shapes.keys()):
            changed = {name for name, _ in shapes.items() ^ self._extra_shapes.items()}
            raise MisfitError(
                f"The policy must return the same extras at every step, but {changed} came, went or changed shape."
            )
        return arrays


def passes_given_forms(group: Group) -> bool:
    """Whether a function gets its observations in the environment's own containers and numbers, as in a plain loop."""
    return not (group.traits.policy_needs_cast or group.observe or group.rules == FIRST_RULES)


def _overlay_maps(extras: Mapping[str, Array], name: str) -> Array:
    if name not in extras:
        raise MisfitError(
            f"--overlay needs the policy to return rollcast.Decision(actions, {{{name!r}: maps}}). "
            f"Its extras are: {', '.join(extras) or 'none'}."
        )
    maps = extras[name]
    if maps.ndim == 4 and 1 in maps.shape[1::2]:  # one channel, first or last
        maps = maps.squeeze(1 if maps.shape[1] == 1 else 3)
    if maps.ndim != 3 or maps.dtype.kind not in "biuf" or not maps.size:
        raise MisfitError(f"The overlay {name!r} has shape {maps.shape}. Give numbers, as (slots, height, width).")
    return levels(maps)


def build_policy(source: PolicySource, batch: EnvBatch) -> Policy:
    """Builds it with the global generators seeded, so that random initial weights are the same on every actor."""
    generators = batch.global_generators
    with contextlib.ExitStack() as stack:
        stack.enter_context(watchdog.watching(False))  # a slow start is no hang
        if generators.may_reseed:
            for each in (source, *source.for_agents.values()):
                generators.search("policy", usercode.resolve(each.code))
            stack.enter_context(generators.unchanged())
            stack.enter_context(seeded(batch.group.build_seed or 0, usercode.generator_states(source.code)))
        if batch.group.traits.agents:
            policy: Policy = AgentsPolicy(source, *batch.spaces)
        elif batch.group.traits.is_jax_env and (compilable := _as_jax_policy(source, batch)):
            return compilable
        else:
            policy = source.build(*policy_spaces(batch))
    if batch.group.in_order and batch.group.traits.policy_carries_state:
        for part in copied_parts(policy):
            part.carry_state()
    if isinstance(policy, ServedPolicy):
        policy.first_images = list(batch.group.observe)
    return policy


def _as_jax_policy(source: PolicySource, batch: EnvBatch) -> Policy | None:
    if source.args.value or source.details or batch.group.observe:
        return None
    code = usercode.resolve(source.code)
    return random_jax_policy(batch.spaces[1]) if code is RandomPolicy else from_jitted(code, *batch.spaces)


def close_policy(policy: object) -> None:
    if hasattr(policy, "close"):
        policy.close()
