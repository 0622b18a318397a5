"""An actor's first look at a group, before any episode is recorded: at its environment, and then at its policies."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import VectorEnv

from rollcast.actors.actions import build_policy
from rollcast.actors.messages import ActorConfig
from rollcast.actors.playback import Playback
from rollcast.actors.probes.environment import FEW_EPISODES, REPEATED, UNSEEDED, EnvProbe
from rollcast.actors.probes.findings import PolicyProbeResult, ProbeResult
from rollcast.actors.probes.images import NOT_REPLAYABLE, probe_observing, probe_rendering, time_frame
from rollcast.actors.probes.policy import check_reads_no_copy, probe_policy
from rollcast.actors.probes.short_episodes import Sample, ShortEpisodes, raise_bad_input, two_slots
from rollcast.data.agents import agents_in, agents_matching, matches
from rollcast.data.arrays import plain_values
from rollcast.data.groups import EnvTraits, prompt_in
from rollcast.data.layout import Layout
from rollcast.data.variation import shown_value, shown_values
from rollcast.digests import built_data, digest
from rollcast.envs.batch import EnvBatch
from rollcast.envs.external.batch import ExternalEnvBatch
from rollcast.envs.external.process import interpreters_kept
from rollcast.envs.group_spec import GroupSpec
from rollcast.envs.gymnasium_batch import GymnasiumBatch
from rollcast.envs.kinds import open_batch
from rollcast.envs.single_batch import SingleEnvBatch
from rollcast.envs.vector_batch import VectorEnvBatch
from rollcast.errors import InputError
from rollcast.options.settings import Settings
from rollcast.policies.interface import Policy
from rollcast.policies.kinds import users_part
from rollcast.standalone.objects import layers

ENDS = (0.001, 0.999)  # of a range. Its very ends are never played, and an environment may refuse them
QUICK_STEPS, LONG_STEPS = 10, 300
WHOLE_NUMBERS = "\nA range gives floats. If a key needs whole numbers, give a list, as in KEY=5,10,20."
LARGE_SEED, SMALL_SEED = 2**31 + 12345, 54321
RESETS = 3
VECTOR_ENV_WIDTH = 64
VECTOR_REWARD = (
    "step() gave a reward of {size} numbers, and a vector environment gives one for each slot. Combine them in step(), "
    "or wrap a gymnasium.Env as gymnasium.wrappers.TransformReward(env, sum) in a function that builds it."
)
NO_SEEDS = "episodes have no seeds of their own"
NOT_RESEEDED = (
    "{who} draws on {names}, which your own code shares when workers=0. Rollcast leaves it unseeded, so episodes will "
    "not repeat from their seeds. Use workers=1 or more, or rollcast.run."
)


class _Trial(NamedTuple):
    """One episode with fixed random actions."""

    episode: Playback
    last_info: str


def find_ignored_keys(spec: GroupSpec) -> tuple[str, ...]:
    """Raises InputError for a value that the environment refuses, or that changes its spaces."""
    variation, ignored = spec.group.variation, []
    for key in variation.by_key:
        count = len(variation.lists.get(key, ()))
        positions = [(place + 0.5) / count for place in (0, count // 2, count - 1)] if count else ENDS
        values = [variation.value(key, position) for position in dict.fromkeys(positions)]
        if all(_play_alike(spec, key, values, steps) for steps in (QUICK_STEPS, LONG_STEPS)):
            ignored.append(key)
    return tuple(ignored)


def _play_alike(spec: GroupSpec, key: str, values: list[object], steps: int) -> bool:
    first, *others = (_play(spec, key, value, steps) for value in values)
    return not first.episode.error and all(
        other.last_info == first.last_info and other.episode.repeats(first.episode) for other in others
    )


def _play(spec: GroupSpec, key: str, value: object, steps: int) -> _Trial:
    fixed = two_slots(spec.with_values_of(0, {key: value}))
    where = f"With {key}={shown_value(value)} from --vary"
    try:
        with contextlib.closing(open_batch(replace(fixed, spaces=None))) as batch, batch.global_generators.watching():
            episode = ShortEpisodes(batch, steps).play(1)
    except InputError as error:
        hint = WHOLE_NUMBERS if key in spec.group.variation.ranges else ""
        raise InputError(f"{where}: {error}{hint}") from None
    assert spec.spaces
    observed, expected = batch.observation_layout, Layout(spec.spaces[0])
    if (observed.shape, observed.dtype) != (expected.shape, expected.dtype) or batch.spaces[1] != spec.spaces[1]:
        raise InputError(
            f"{where}, the spaces are {batch.spaces}, and with other values {spec.spaces}. Varied episodes share one "
            "policy, so they need the same actions and shape of observations. Give such values as --cases."
        )
    return _Trial(episode, repr(list(plain_values(batch.infos[0], ""))))


def check_agent_options(spec: GroupSpec, agents: Sequence[str], settings: Settings) -> None:
    env = spec.group.env
    patterns = spec.policy.for_agents if spec.policy else {}
    if not agents:
        if patterns or spec.group.team:
            flag = "--policy-for" if patterns else "--team"
            raise InputError(f"{flag} is for PettingZoo environments, and {env} has one agent. Leave it out.")
        return
    if not spec.policy:
        raise InputError(f"{env} has several agents, and make_vec supports only one. Use a Rollout.")
    agents_matching(patterns, agents, "--policy-for")
    used = {next((pattern for pattern in patterns if matches(agent, pattern)), None) for agent in agents}
    for pattern in patterns.keys() - used:
        raise InputError(
            f"All agents that match {pattern} have a policy from an earlier --policy-for. Put {pattern} first."
        )
    for flag, is_given in (("--observe", spec.group.observe), ("--latency", settings.policy.latency)):
        if is_given:
            raise InputError(f"{flag} is for environments with one agent, and {env} has several. Leave it out.")


def probe_vector_env(batch: VectorEnvBatch) -> EnvTraits:
    """Finds the range of seeds, the global generators in use, and whether all actors would play the same episodes."""
    generators = batch.global_generators
    with generators.watching() as drawn:
        try:
            first = _starts(batch, LARGE_SEED)
        except Exception:
            batch.close()
            batch.group = batch.group.with_traits(seed_bits=31)
            try:
                first = _starts(batch, LARGE_SEED)
            except Exception:
                return replace(batch.group.traits, seed_bits=32)  # the run's own episodes will tell
    has_prompt = bool(prompt_in(batch.policy_infos[0]))
    with generators.watching():
        batch.step(
            np.arange(batch.group.width) == 0, batch.action_layout.blank(batch.group.width)
        )  # an error here is left for the run
    traits = replace(batch.group.traits, global_generators=tuple(drawn), reward_size=batch.reward_size)
    traits = replace(traits, tensor_device=batch.tensor_device, has_prompt=has_prompt)
    if drawn or all(start == first[0] for start in first):
        return traits
    batch.close()
    with generators.watching(), contextlib.suppress(Exception):
        if _starts(batch, SMALL_SEED) == first:
            return replace(traits, caveat="copies")
    return traits


def _starts(batch: VectorEnvBatch, seed: int) -> list[bytes]:
    """The first observations after a seeded reset, and after a few more with no seed."""
    return [
        np.ascontiguousarray(batch.observation_layout.fingerprints(batch.reset_all(seed))).tobytes()
        for _ in range(RESETS)
    ]


class Prober:
    """Runs the stages of a probe, which share one environment. Each is a call of its own, so a crash spoils only one.

    `similar` is what was found for another environment of the same family. With it, the checks that need more copies
    or frames are left out, except for vector environments.
    """

    def __init__(self, config: ActorConfig) -> None:
        self._config, self._videos = config, config.settings.videos
        self._batch: EnvBatch | None = None
        self._samples: list[Sample] = []

    def close(self) -> None:
        if self._batch:
            self._batch.close()
        self._batch, self._samples = None, []

    def _take_env(self) -> Any:
        """Closes the current batch. If it holds a Gymnasium environment, that is kept for the next batch."""
        env = self._batch.release(0) if isinstance(self._batch, GymnasiumBatch) else None
        if self._batch:
            self._batch.close()
        return env

    def _open(self, spec: GroupSpec, render: bool = False, env: object = None) -> EnvBatch:
        if self._batch:
            self._batch.close()
        self._batch = open_batch(spec, render)
        if isinstance(self._batch, GymnasiumBatch) and env is not None:
            self._batch.envs[0] = env
        return self._batch

    def _open_first(self, spec: GroupSpec) -> EnvBatch:
        try:
            return self._open(spec.with_values_of(0))
        except InputError as error:
            if not spec.group.variation.varies_arguments:
                raise
            problem = str(error).replace("Check --env-arg.", "Check --vary and --env-arg.")
            if spec.group.variation.ranges:
                problem += WHOLE_NUMBERS
            raise InputError(f"With {shown_values(spec.group.variation.values_at(0))} from --vary: {problem}") from None

    def measure_env(self, spec: GroupSpec, similar: EnvTraits | None) -> ProbeResult:
        """Builds one copy, and reads its spaces and its step limit."""
        self.close()
        asked_width, group = self._config.settings.actors.envs_per_worker, spec.group
        similar = None if similar and similar.is_vector_env else similar
        traits = replace(similar, caveat="", seeds_global_generators=False) if similar else group.traits
        traits = replace(
            traits, width=asked_width or VECTOR_ENV_WIDTH, fresh=traits.fresh or self._videos.capture == "fresh"
        )
        batch = self._open_first(spec.with_group(traits=traits))
        if isinstance(env := batch.env(0), VectorEnv):
            if not spec.policy:
                raise InputError(f"{group.env} is a vector environment already. Give make_vec a single one.")
            traits = replace(traits, width=env.num_envs, is_vector_env=True, step_limit=group.max_steps)
        else:
            # The width comes from facts alone, never from a timing: episodes depend on it.
            size = batch.observation_layout.row_bytes
            width = asked_width or (batch.default_width if size <= 2**18 else 8 if size <= 2**20 else 4)
            has_one_slot = similar and similar.width == 1
            traits = replace(traits, width=1 if has_one_slot else width, step_limit=batch.step_limit())
        traits = replace(traits, is_jax_env=batch.group.traits.is_jax_env, agents=agents_in(batch.spaces[0]))
        traits = replace(traits, switches_cases=batch.switches_cases and not traits.is_vector_env)
        if traits.is_jax_env and not spec.policy:
            raise InputError(f"{group.env} is a JAX environment, which make_vec does not support. Use a Rollout.")
        if traits.is_jax_env and group.varied:
            open_batch(spec.with_group(traits=traits))  # which refuses the keys that it cannot vary
        check_agent_options(spec, traits.agents, self._config.settings)
        can_seed = batch.seeds_each_slot and not traits.is_vector_env
        if not can_seed and self._videos.capture in ("reuse", "fresh"):
            raise InputError(f"{group.env} cannot seed single episodes, so they cannot be replayed. Drop --capture.")
        if not can_seed and group.varied:
            raise InputError(f"{group.env} cannot give single episodes their own values for --vary. Use --cases.")
        if self._config.settings.env.in_order and traits.is_vector_env:
            raise InputError(f"{group.env} steps a whole batch, so it cannot play --in-order. Give a single one.")
        if (
            self._config.settings.env.in_order
            and getattr(batch, "built_by_index", False) | group.variation.varies_arguments
        ):
            raise InputError(
                "--in-order plays one copy, and here each episode has arguments of its own. Give those values to "
                "reset as options, or leave --in-order out."
            )
        if spec.policy and not (can_seed and group.seeded):
            traits = replace(traits, replay_problem=NO_SEEDS)
        found = ProbeResult(traits, batch.spaces, can_seed and group.seeded, batch.build_seconds, traits.replay_problem)
        return replace(found, versions=batch.package_versions())

    def probe_env(self, spec: GroupSpec, measured: ProbeResult, similar: EnvTraits | None) -> ProbeResult:
        """Finds out how the environment must be seeded, whether it replays, and whether it renders."""
        found = self._probe_fixed_env(spec.with_values_of(0), measured, similar)
        if spec.group.variation.varies_arguments:  # each episode gets a new copy, so none has a history
            found = found.with_traits(order="")
        elif self._config.settings.env.in_order and not found.traits.order:
            found = found.with_traits(order="asked")
        if not spec.group.varied or similar:
            return found
        if self._batch:
            self._batch.close()  # the simulator may allow only one copy
        spec = replace(spec.with_group(traits=found.traits), spaces=found.spaces)
        return found.with_traits(ignored_keys=find_ignored_keys(spec))

    def _probe_fixed_env(self, spec: GroupSpec, measured: ProbeResult, similar: EnvTraits | None) -> ProbeResult:
        found = self._probe_episodes(spec, measured, similar)
        if any(prompt_in(sample.info) for sample in self._samples):
            found = found.with_traits(has_prompt=True)
        if not spec.group.observe:
            return found
        spec = replace(spec.with_group(traits=found.traits), spaces=found.spaces)
        batch = self._open(spec if found.traits.is_vector_env else two_slots(spec), env=self._take_env())
        return probe_observing(found, ShortEpisodes(batch), thorough=not similar)

    def _probe_episodes(self, spec: GroupSpec, measured: ProbeResult, similar: EnvTraits | None) -> ProbeResult:
        spec = replace(spec.with_group(traits=measured.traits, seeded=measured.seeded), spaces=measured.spaces)
        similar = None if measured.traits.is_vector_env or (similar and similar.is_vector_env) else similar
        if similar and (similar.fresh or similar.caveat in NOT_REPLAYABLE or similar.order):
            return measured.with_traits(caveat=similar.caveat)
        if measured.traits.is_vector_env:
            batch = self._open(spec, env=self._take_env())
            assert isinstance(batch, VectorEnvBatch)
            with contextlib.closing(batch):
                found = replace(measured, traits=probe_vector_env(batch))
            return self._time_frame(spec, found)
        if isinstance(self._batch, SingleEnvBatch):
            return self._probe_single_env(spec, measured, thorough=not similar)
        return self._probe_other_batch(spec, measured)

    def _probe_other_batch(self, spec: GroupSpec, measured: ProbeResult) -> ProbeResult:
        """For any kind of batch: whether its seeds give distinct episodes that repeat, side by side as well."""
        if not measured.seeded:
            return self._time_frame(spec, measured)
        episodes = ShortEpisodes(self._open(two_slots(spec)))
        seeds = list(range(1, FEW_EPISODES + 1))
        with episodes.batch.global_generators.watching():
            played = episodes.play_series(seeds)
            raise_bad_input(played)
            repeats = episodes.same(episodes.play_together({1: seeds[0], 0: seeds[1]}), played[:2])
        self._samples = episodes.samples
        if not repeats:
            found = measured.without_replay(UNSEEDED).with_traits(caveat="unrepeatable")
            return self._time_frame(spec, found.with_note(f"In {spec.group.env}, {UNSEEDED}."))
        found = measured.with_traits(caveat="alike" if episodes.all_alike(played) else "")
        found = replace(found, reason=REPEATED.format(steps=episodes.steps))
        return self._probe_rendering(spec, found, seeds[0], played[0], episodes.steps)

    def _probe_single_env(self, spec: GroupSpec, measured: ProbeResult, thorough: bool) -> ProbeResult:
        actors, caller_acts = self._config.settings.actors, not spec.policy
        constructor_draws = isinstance(self._batch, GymnasiumBatch) and self._batch.constructor_draws
        probe = EnvProbe(spec, self._take_env(), thorough)
        problem = ""
        notes = list[str]()
        self._batch, probe.batch.constructor_draws = probe.batch, constructor_draws
        in_order = self._config.settings.env.in_order
        may_rebuild = not (caller_acts or in_order) and self._videos.capture != "reuse"
        probe.check_seeding(may_reseed=not caller_acts, may_rebuild=may_rebuild)
        self._samples = list(probe.episodes.samples)
        reward_size = probe.batch.reward_size
        if caller_acts and reward_size > 1:
            raise InputError(VECTOR_REWARD.format(size=reward_size))
        if thorough and not caller_acts:
            if probe.traits.width > 1 and (problem := probe.try_second_copy(may_rebuild)):
                notes.append(f"In {spec.group.env}, {problem}.")
            if constructor_draws and not (probe.traits.fresh or probe.traits.caveat or probe.traits.order):
                probe.check_constructor_draws()
        if caller_acts:
            probe.leave_order_to_the_caller()
        else:
            probe.check_order(in_order)
        probe.warnings += _unseeded_draws(probe, spec)
        if probe.traits.caveat == "copies" or (probe.traits.caveat == "unrepeatable" and spec.group.seeded):
            notes.append(f"In {spec.group.env}, {probe.reason}.")
        if caller_acts and self._videos.capture == "auto" and self._videos.wants_episode_videos:
            probe.check_replay_without_seeds()
            if probe.traits.replay_problem:
                notes.append(f"In {spec.group.env}, {probe.reason}.")
        if len(layers(probe.batch.env(0))) > 1 or isinstance(probe.batch, ExternalEnvBatch):
            probe.measure_frame_skip()
        traits = replace(probe.traits, one_slot=probe.traits.one_slot or bool(problem), reward_size=reward_size)
        # Such an environment has always had one slot by default, and a network's last bits depend on that.
        draws_from_own_seed = traits.seeds_global_generators and traits.steps_draw_globally
        if problem or (draws_from_own_seed and not actors.envs_per_worker):
            traits = replace(traits, width=1)
        reason = probe.reason if measured.seeded or caller_acts else NO_SEEDS
        found = replace(measured, traits=replace(traits, env_warnings=()), reason=reason, notes=tuple(notes))
        for warning in probe.warnings:
            found = found.with_warning(warning)
        if thorough and traits.order:
            found = self._time_frame(spec, found)
        elif thorough:
            found = self._probe_rendering(spec, found, probe.seeds[0], probe.traces[0], probe.episodes.steps)
        if caller_acts and traits.caveat != "copies":  # the caller decides whether episodes have seeds
            return found.with_traits(caveat="")
        return found

    def _time_frame(self, spec: GroupSpec, found: ProbeResult) -> ProbeResult:
        """For episodes that cannot be played twice: only whether the environment renders at all."""
        if not self._videos.wants_videos:
            return found
        batch = self._open(spec.with_group(traits=found.traits), render=True)
        with batch.global_generators.watching():
            return time_frame(found, batch, 0, self._config.camera)

    def _probe_rendering(
        self, spec: GroupSpec, found: ProbeResult, seed: int, expected: Playback, steps: int
    ) -> ProbeResult:
        """`expected` is the seed's episode, of at most `steps` steps, in a copy that was not built to render."""
        if not self._videos.wants_videos:
            return found
        episodes = ShortEpisodes(self._open(two_slots(spec.with_group(traits=found.traits)), render=True), steps)
        return probe_rendering(found, episodes, self._config, seed, expected)

    def probe_policy(
        self, spec: GroupSpec, policy_for: Callable[[EnvBatch], Policy], holds_env: bool = False
    ) -> PolicyProbeResult:
        """`holds_env` says that, in the caller's process, the policy holds the very environment that was given."""
        # Another case gives it a seed of its own. The policy is told the real name, since it may choose by that.
        other_case = {"case": f"trial of {spec.group.case}", "fields": {"name": spec.group.case, **spec.group.fields}}
        trial = spec.with_values_of(0).with_group(first_seed=None, in_order=False, **other_case)
        batch = self._open(trial, env=self._take_env())
        assert spec.policy
        build = functools.partial(build_policy, spec.policy, batch)
        policy = policy_for(batch)
        # Only a class can load weights that the caller has not seen. The arrays that playing changes are its state.
        loaded = users_part(policy) if spec.policy.is_users_class() else None
        before = built_data(loaded).items()
        found = probe_policy(policy, build, batch, self._samples, self._config)
        if holds_env and found.repeats:
            check_reads_no_copy(policy, batch, self._samples)
        if weights := sorted(before & built_data(loaded).items()):
            found = replace(found, built_weights=digest(weights))
        if found.global_generators and not spec.may_reseed:
            warning = NOT_RESEEDED.format(who="The policy", names=", ".join(found.global_generators))
            return replace(found, warnings=(*found.warnings, warning))
        return found


def probe_here(spec: GroupSpec, config: ActorConfig) -> ProbeResult:
    """Probes an environment in this process, for a command that has no actors."""
    with interpreters_kept(), contextlib.closing(Prober(config)) as prober:
        return prober.probe_env(spec, prober.measure_env(spec, None), None)


def _unseeded_draws(probe: EnvProbe, spec: GroupSpec) -> list[str]:
    traits = probe.traits
    if traits.global_generators and traits.caveat and not spec.may_reseed:
        return [NOT_RESEEDED.format(who=spec.group.env, names=", ".join(traits.global_generators))]
    return []
