"""Faults planted in Rollcast's own handling of observations, arguments and policy state, to see what the audit catches.

Each is switched on after the probe, and stays on through the audit, as a real one would.
"""

import contextlib
import functools
import tempfile
from unittest import mock

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from helpers import ledger, run

import rollcast
from rollcast.actors.actions import PolicyRunner
from rollcast.actors.actor import Actor
from rollcast.envs.single_batch import SingleEnvBatch
from rollcast.policies.function import EpisodeFunctions


class Cart(gym.Env):
    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,), np.float64), spaces.Box(-9, 9, (1,), np.float64)

    def __init__(self, config):
        self.wind = config.pop("wind", 0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.t = np.array([1000 + self.np_random.normal() + (options or {}).get("offset", 0), 0]), 0
        return self.state.copy(), {}

    def step(self, action):
        self.t, self.state[1] = self.t + 1, self.state[1] + 0.1 * (action[0] + self.wind)
        self.state[0] += 0.1 * self.state[1]
        return self.state.copy(), -abs(self.state[0] - 1000), False, self.t == 20, {}


class Pid:
    def __init__(self):
        self.integral, self.last = 0.0, None

    def __call__(self, observation):
        error, change = 1000 - observation[0], 0 if self.last is None else self.last[0] - observation[0]
        self.integral, self.last = self.integral + error, observation
        return np.array([error + 0.1 * self.integral + 5 * change])


def around(kind, name, replacement):
    """`replacement` gets the original method first."""
    original = getattr(kind, name)
    patched = functools.wraps(original)(lambda *args, **keywords: replacement(original, *args, **keywords))
    return mock.patch.object(kind, name, patched)


def neighbours_observation(call, self, observations):
    return call(self, np.roll(observations, 1, axis=0))


def last_observation_after_a_reset(reset, self, slot, *args):
    before, was_used = self.observations[slot].copy(), self.given_observations[slot] is not None
    reset(self, slot, *args)
    if was_used:
        self.observations[slot] = before


def half_precision(call, self, observations):
    return call(self, observations.astype(np.float16).astype(observations.dtype))


def live_buffer(call, self, observations):
    return call(self, self._batch.observations)


def options_only_once(reset, self, slot, seed, options, *args):
    reset(self, slot, seed, None if self.given_observations[slot] is not None else options, *args)


def first_seed_again(reset, self, slot, seed, *args):
    reset(self, slot, vars(self).setdefault("first_seeds", {}).setdefault(slot, seed), *args)


def state_carried_over(begin, self, slot, seed):
    if slot not in self._copies:
        begin(self, slot, seed)


def one_copy_for_all_slots(call, self, slot, *args, **keywords):
    return call(self, 0, *args, **keywords)


def copied_from_a_used_one(begin, self, slot, seed):
    if slot in self._copies:
        self._copy_from(self._copies[slot])
    begin(self, slot, seed)


FAULTS = {
    "a slot's policy sees its neighbour's observation": lambda: around(PolicyRunner, "_call", neighbours_observation),
    "an episode starts from the last one's observation": lambda: around(
        SingleEnvBatch, "reset_with", last_observation_after_a_reset
    ),
    "observations are cast to half precision": lambda: around(PolicyRunner, "_call", half_precision),
    "the policy gets the live buffer, not a copy": lambda: around(PolicyRunner, "_call", live_buffer),
    "all copies get one dict of arguments": lambda: mock.patch("rollcast.envs.source.with_switches_guarded", shared),
    "only a copy's first reset gets the options": lambda: around(SingleEnvBatch, "reset_with", options_only_once),
    "a used copy gets its first seed again": lambda: around(SingleEnvBatch, "reset_with", first_seed_again),
    "a policy's state is carried to the next episode": lambda: around(EpisodeFunctions, "_begin", state_carried_over),
    "all slots call one copy of the policy": lambda: around(EpisodeFunctions, "call", one_copy_for_all_slots),
    "new copies of the policy come from a used one": lambda: around(EpisodeFunctions, "_begin", copied_from_a_used_one),
}
_first_arguments = {}


def shared(args, known):
    return _first_arguments.setdefault("args", args)


def play(plant=contextlib.nullcontext, **options):
    _first_arguments.clear()
    with contextlib.ExitStack() as stack:
        planted = []

        def sample(original, *args):
            planted[:] = planted or [stack.enter_context(plant())]
            return original(*args)

        stack.enter_context(around(Actor, "sample", sample))
        cases = [{"name": "windy", "env_args": {"config": {"wind": 0.5}}, "options": {"offset": 2}}]
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        return ledger(run(Cart, Pid(), cases=cases, episodes=64, envs_per_worker=4, out=folder, **options))


def is_caught(name):
    assert play(FAULTS[name], no_audit=True) != play(), "the fault must change the results"
    try:
        play(FAULTS[name])
    except rollcast.InputError as refusal:
        assert "The audit played" in str(refusal)
        return True
    return False
