import copy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import collect

import rollcast
from rollcast.data.layout import Layout

SPACES = [
    spaces.Discrete(3, start=-5),
    spaces.MultiDiscrete([2, 5], start=[1, 3]),
    spaces.MultiBinary((2, 2)),
    spaces.Box(-1, 1, ()),
    spaces.Box(0, 1, (2,), bool),
    spaces.Text(6),
    spaces.Tuple([spaces.Discrete(2), spaces.Box(-np.inf, np.inf, (2,))]),
    spaces.Dict(a=spaces.Dict(b=spaces.Text(4), c=spaces.Tuple([spaces.MultiBinary(3)])), d=spaces.Discrete(9)),
]


class Echo(gym.Env):
    def __init__(self, space):
        self.observation_space = self.action_space = copy.deepcopy(space)

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        return action, 1, False, False, {}


class Mirror:
    def __init__(self, observation_space, action_space):
        pass

    def act(self, observations, context):
        return observations


@pytest.mark.parametrize("space", SPACES, ids=str)
@pytest.mark.parametrize(
    "policy", ["random", lambda observation: observation, Mirror], ids=["random", "function", "class"]
)
def test_every_kind_of_space_works(space, policy):
    episodes, rollout = collect(lambda: Echo(space), policy, count=3, max_steps=4)
    assert len(episodes) == 3
    parts = Layout(space).parts
    for episode in episodes:
        replayed = rollcast.open(rollout.folder, env=lambda: Echo(space)).episode(episode.number)
        start = parts(Echo(space).reset(seed=episode.seed)[0])
        columns = map(parts, (episode.observations, episode.actions, replayed.observations))
        for first, seen, done, again in zip(start, *columns, strict=True):
            assert np.array_equal(seen[0], first)
            assert seen[1:].tolist() == done.tolist()
            assert seen.tolist() == again.tolist()


def test_cameras_may_differ_by_pixel_noise_but_states_may_not():
    layout = Layout(spaces.Dict(camera=spaces.Box(0, 255, (32, 32, 3), np.uint8), state=spaces.Box(0, 1, (2,))))
    batch = layout.blank(4)
    batch["/camera"][1, ::5, ::5] = 3
    batch["/camera"][2, :16] = 60
    batch["/state"][3] = 0.001
    marks = layout.fingerprints(batch)
    assert [layout.alike(marks[0], mark) for mark in marks] == [True, True, False, False]


@pytest.mark.parametrize("action", [300, -1])
def test_an_action_that_would_wrap_around_is_refused(action):
    with pytest.raises(rollcast.InputError, match="does not fit"):
        collect(lambda: Echo(spaces.Box(0, 255, (1,), np.uint8)), lambda _: np.array([action]), max_steps=2)


def test_an_empty_action_is_played_and_audited():
    episodes, rollout = collect(lambda: Echo(spaces.Box(-1, 1, (0,))), lambda _: np.zeros(0), count=1, max_steps=2)
    assert episodes[0].actions.shape == (2, 0)
    assert rollout.summary.status == "finished"
