"""Whatever habits an environment and a policy have, a run gives a plain loop's episodes, or is refused for cause."""

import collections
import inspect
import tempfile
import zlib

import gymnasium as gym
import habits
import numpy as np
import pytest
from helpers import rows, run
from hypothesis import given, settings
from hypothesis import strategies as st
from minigrid.wrappers import PositionBonus
from toys import Counter

import rollcast

EPISODES = 40
OPTIONS = {
    "envs_per_worker": st.sampled_from([1, 3, 16]),
    "max_steps": st.sampled_from([7, 14, 30]),
    "in_order": st.just(True),
    "best": st.just(1),
}
RUNS = st.tuples(
    st.lists(st.sampled_from(habits.ENV_HABITS), max_size=3, unique=True),
    st.sampled_from(habits.POLICY_HABITS),
    st.fixed_dictionaries({"seed": st.integers(0, 99)}, optional=OPTIONS),
    st.booleans(),
)


def causes_to_refuse(env_habits, make_policy, is_resumed):
    """What a refusal of this run may say."""
    has_errors = "crashes" in env_habits or make_policy is habits.crashes
    causes = {
        "does not fit the type": "gives fractions as integers" in env_habits,
        "action 3 does not fit": make_policy is habits.leaves_the_space,
        "--in-order": "curriculum" in env_habits,
        "cannot be brought back": is_resumed and (has_errors or make_policy is habits.counts_in_a_closure),
    }
    return [words for words, applies in causes.items() if applies]


def check(env_habits, make_policy, options, is_resumed):
    env_args = {"habits": env_habits, "config": {"wind": 0.0625}}
    options = options | {"env_args": env_args, "out": tempfile.mkdtemp(dir=".")}
    try:
        for episodes in (EPISODES // 2, EPISODES)[not is_resumed :]:
            summary = run(habits.make_slide, make_policy(), episodes=episodes, resume=True, **options)
    except rollcast.InputError as refusal:
        assert any(words in str(refusal) for words in causes_to_refuse(env_habits, make_policy, is_resumed)), refusal
        return
    found = [(row["return"], row["length"], row["success"]) for row in rows(summary)]
    seeds = [row["seed"] for row in rows(summary)]
    loops = [habits.plain_loop(env_args, make_policy(), seeds, options.get("max_steps"))]
    if "leaks" in env_habits and not options.get("in_order"):
        loops.append(habits.plain_loop(env_args, make_policy(), seeds, options.get("max_steps"), in_new_envs=True))
    assert found in loops
    assert summary.success_rate == sum(bool(success) for _, _, success in found) / EPISODES


@settings(max_examples=60)
@given(RUNS)
def test_a_run_is_a_plain_loop_or_is_refused(each):
    check(*each)


@pytest.mark.slow
@settings(max_examples=6)
@given(RUNS)
def test_on_ray_too(each):
    env_habits, make_policy, options, is_resumed = each
    check(env_habits, make_policy, options | {"workers": 2}, is_resumed)


def returns_of_a_loop(env, policy, summary):
    found = []
    for row in rows(summary):
        observation, info = env.reset(seed=row["seed"])
        getattr(policy, "reset", tuple)()
        total, is_over = 0.0, False
        while not is_over:
            action = (
                policy(observation, info) if "info" in inspect.signature(policy).parameters else policy(observation)
            )
            observation, reward, *ends, info = env.step(action)
            total, is_over = total + float(reward), any(ends)
        found.append(total)
    return found


def assert_as_in_a_loop(make_env, make_policy, **options):
    summary = run(make_env, make_policy(), episodes=20, **options)
    assert [row["return"] for row in rows(summary)] == pytest.approx(
        returns_of_a_loop(make_env(), make_policy(), summary)
    )
    return summary


Place = collections.namedtuple("Place", "key step")
CELLS = gym.spaces.Discrete(2**16)
FORMS = {
    "ints": (gym.spaces.Tuple([CELLS] * 2), lambda key, t: (key, t), lambda seen: zlib.crc32(str(seen).encode()) % 3),
    "tuple": (gym.spaces.MultiDiscrete([2**16] * 2), lambda key, t: (key, t), lambda seen: hash(seen) % 3),
    "named": (gym.spaces.Tuple([CELLS] * 2), Place, lambda seen: (seen.key + seen.step) % 3),
    "order": (
        gym.spaces.Dict(a=CELLS, b=CELLS),
        lambda key, t: {"b": key, "a": t},
        lambda seen: next(iter(seen.values())) % 3,
    ),
    "extra": (gym.spaces.Dict(a=CELLS), lambda key, t: {"a": t, "more": key}, lambda seen: seen["more"] % 3),
}


def observing(space, observe):
    return type(
        "Observing", (Counter,), {"observation_space": space, "observe": lambda env: observe(env.key % 999, env.t)}
    )


@pytest.mark.parametrize("form", FORMS)
def test_a_function_gets_observations_in_the_environments_own_form(form):
    space, observe, policy = FORMS[form]
    assert_as_in_a_loop(observing(space, observe), lambda: policy)


def test_a_function_that_needs_an_array_gets_one_for_a_list():
    env = observing(gym.spaces.Box(0, 999, (2,)), lambda key, t: [key, t])
    summary = run(env, lambda seen: int(seen.sum()) % 3, episodes=20)
    assert [row["return"] for row in rows(summary)] == pytest.approx(
        returns_of_a_loop(env(), lambda seen: sum(seen) % 3, summary)
    )


def test_a_tuple_action_reaches_the_environment_as_a_tuple_unless_that_fails():
    class Board(Counter):
        action_space = gym.spaces.MultiDiscrete([3, 3])

        def reward(self, action):
            return np.arange(9.0).reshape(3, 3)[action].sum()

    summary = assert_as_in_a_loop(Board, lambda: lambda seen: (int(seen[2]) % 3, 1), best=1)
    assert len(summary.videos) == 1
    Board.reward = lambda env, action: action.sum()
    assert run(Board, lambda _: (2, 1), episodes=1, max_steps=1)["return"]["mean"] == 3


class Filtering:
    """Its running mean outlives reset()."""

    def __init__(self):
        self.count, self.mean = 0, np.zeros(3)

    def reset(self):
        pass

    def __call__(self, observation):
        self.count += 1
        self.mean += (observation - self.mean) / self.count
        return (observation - self.mean)[2:].astype(np.float32)


def test_in_order_a_policy_keeps_what_its_reset_leaves():
    assert_as_in_a_loop(lambda: gym.make("Pendulum-v1", max_episode_steps=20), Filtering, in_order=True)


def test_in_order_a_policy_that_only_draws_still_resumes():
    class Drawing:
        def __init__(self):
            self.rng, self.last = np.random.default_rng(), None

        def __call__(self, observation):
            self.last = self.rng.integers(3)
            return self.last

    for episodes in (3, 6):
        assert run(Counter, Drawing(), episodes=episodes, in_order=True, out="a", resume=True).episodes == episodes


def test_a_count_in_a_librarys_wrapper_is_played_in_order():
    def make():
        return PositionBonus(gym.make("MiniGrid-Fetch-5x5-N2-v0", max_steps=15))

    assert_as_in_a_loop(make, lambda: lambda seen: int(seen["image"].sum()) % 3)


def test_slots_do_not_share_a_buffer_in_info():
    class Masked(Counter):
        mask = np.zeros(3)

        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)[0], self.info()

        def info(self):
            self.mask[:] = np.arange(3) == (self.key + self.t) % 3
            return {"action_mask": self.mask}

    assert_as_in_a_loop(Masked, lambda: lambda observation, info: int(info["action_mask"].argmax()))


def test_a_policy_that_reads_the_state_of_the_environment_that_it_holds_is_refused():
    env = gym.make("CartPole-v1")
    env.reset(seed=0)

    class Looking:
        def __init__(self, env):
            self.env = env

        def __call__(self, observation):
            return int(self.env.unwrapped.state[2] > 0)

    for policy in (Looking(env), lambda _: int(env.unwrapped.state[2] > 0)):
        with pytest.raises(rollcast.InputError, match="would read one that stands still"):
            run(env, policy, episodes=2)
    assert_as_in_a_loop(lambda: gym.make("CartPole-v1"), lambda: lambda seen: int(seen[2] > env.unwrapped.tau))
    assert run(env, lambda seen: int(seen[2] > env.unwrapped.tau), episodes=2).episodes == 2


def test_slots_do_not_share_a_list_that_is_their_observation():
    class Refilling(Counter):
        buffer = [0.0] * 3

        def observe(self):
            self.buffer[:] = super().observe().tolist()
            return self.buffer

    assert_as_in_a_loop(Refilling, lambda: lambda seen: int(sum(seen)) % 3)


def test_a_constant_in_info_costs_no_slot_and_an_odd_container_is_cast():
    class Odd(Counter):
        mask = np.ones(3)

        def observe(self):
            return memoryview(super().observe())

        def info(self):
            return {"action_mask": self.mask}

    summary = assert_as_in_a_loop(Odd, lambda: lambda seen: int(seen[2]) % 3)
    assert len({row["slot"] for row in rows(summary)}) == 16
