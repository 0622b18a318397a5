import dataclasses
import functools
import sys
from pathlib import Path

import gymnasium as gym
import gymnax
import numpy as np
import pytest
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv
from helpers import TOYS, ledger, rows, run
from mpe2 import simple_spread_v4
from toys import Counter

import rollcast


@pytest.mark.slow
def test_every_way_of_naming_gives_the_same_episodes():
    gym.register("OnlyHere-v0", Counter)
    Path("registers.py").write_text("import gymnasium, toys\ngymnasium.register('Imported-v0', toys.Counter)")
    expected = ledger(run(Counter, episodes=9))
    names = ["toys:Counter", f"{TOYS}:Counter", "OnlyHere-v0", "registers:Imported-v0"]
    for env in [*names, Counter(), lambda: Counter(), functools.partial(Counter, length=None)]:
        summary = run(env, episodes=9, workers=1, best=1)
        assert ledger(summary) == expected
        assert len(summary.videos) == 1


def test_a_missing_extra_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(rollcast.InputError, match=r'pip install ".\[atari\]"'):
        run("ALE/Pong-v5")


class Configured(Counter):
    def __init__(self, config, table=None, hard: bool = False, mode="no"):
        super().__init__(length=config["sizes"].pop() + 10 * hard)
        self.facts = {"table": id(table), "mode": mode}

    def info(self):
        return self.facts


def test_each_copy_gets_its_own_dicts_and_lists_and_large_arrays_stay_shared():
    args = {"config": {"sizes": [3, 4]}, "table": np.zeros(10**6)}
    for env, given in ((Configured, args), (functools.partial(Configured, **args), {})):
        found = rows(run(env, episodes=40, env_args=given, record="table"))
        assert {(row["length"], row["info"]["table"]) for row in found} == {(4, id(args["table"]))}
    assert args["config"] == {"sizes": [3, 4]}


@pytest.mark.parametrize(("text", "length"), [("no", 1), ("Off", 1), ("FALSCH", 1), ("yes", 11), ("WAHR", 11)])
def test_text_for_a_switch_is_read_as_one_and_other_text_stays_text(text, length):
    args = {"config": {"sizes": [1]}, "hard": text, "mode": text}
    (row,) = rows(run(Configured, episodes=1, env_args=args, record="mode"))
    assert (row["length"], row["info"]["mode"]) == (length, text)


def test_text_that_says_neither_is_refused_for_a_switch():
    with pytest.raises(rollcast.InputError, match="hard is a switch, and 'maybe' cannot be read"):
        run(Configured, env_args={"config": {"sizes": [1]}, "hard": "maybe"})


def test_a_column_that_is_named_as_an_argument_must_be_read_by_the_policy():
    def reading(observation, case):
        return case["length"] % 3

    with pytest.raises(rollcast.InputError, match=r"name the column env_args\.length"):
        run(Counter, cases=[{"length": 4}])
    assert run(Counter, reading, cases=[{"length": 4}], episodes=2).episodes == 2


@pytest.mark.parametrize("max_steps", [50, 300])  # the id's own limit is 200
@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("MountainCar-v0", {"wrappers": "gymnasium.wrappers:FlattenObservation"}),
        (lambda: gym.wrappers.FlattenObservation(gym.make("MountainCar-v0")), {}),
        ("gymnasium.vector:MountainCar-v0", {}),
        ("envpool:MountainCar-v0", {}),
    ],
)
def test_max_steps_holds_under_wrappers_and_in_engines(env, options, max_steps):
    summary = run(env, episodes=2, envs_per_worker=2, max_steps=max_steps, **options)
    assert {(row["length"], row["truncated"]) for row in rows(summary)} == {(max_steps, True)}


def test_max_steps_beyond_the_limit_of_an_engine_that_is_built_already_is_refused():
    for env in (lambda: gym.make_vec("CartPole-v1", 2), lambda: gymnax.make("CartPole-v1")):
        with pytest.raises(rollcast.InputError, match=r"after 500 steps.*a limit of 600"):
            run(env, episodes=2, max_steps=600)


def test_an_episode_is_truncated_at_a_horizon_where_done_means_only_success():
    class LikeLibero(Counter):
        def __init__(self):
            super().__init__(length=99)
            self.horizon, self.ignore_done = 7, False

        def step(self, action):
            assert self.t < self.horizon, "executing action in terminated episode"
            observation, reward, *_ = super().step(action)
            self.timestep = self.t
            return observation, reward, False, {}

    assert {(row["length"], row["truncated"]) for row in rows(run(LikeLibero, episodes=3))} == {(7, True)}


def test_a_factorys_dict_that_the_constructor_changes_is_each_copys_own():
    class Doubling(Counter):
        def __init__(self, config):
            config["length"] *= 2
            super().__init__(length=config["length"] + config.pop("more", 0))

    config = {"length": 2, "more": 1}
    assert {row["length"] for row in rows(run(lambda: Doubling(config), episodes=20))} == {5}
    assert config == {"length": 2, "more": 1}


class Switched(Counter):
    def __init__(self, norm=False, **more):
        super().__init__(length=1)
        self.norm, self.more = norm, more

    def reset(self, *, seed=None, options=None):
        self.more = self.more | (options or {})
        return super().reset(seed=seed)

    def reward(self, action):
        is_hard = self.more.get("hard") or self.more.get("config", {}).get("hard")
        return 10 * bool(is_hard) + (self.norm == "layer") + (self.more.get("country") == "no")


@pytest.mark.parametrize(
    "case", [{"options": {"hard": "FALSCH"}}, {"env_args": {"hard": "no"}}, {"env_args": {"config": {"hard": "off"}}}]
)
def test_where_no_signature_shows_a_switch_text_is_refused_once_it_is_used_as_one(case):
    with pytest.raises(rollcast.InputError, match="is used as a switch"):
        run(Switched, cases=[case], episodes=2)


def test_text_that_is_used_as_text_stays_text_there():
    summary = run(Switched, env_args={"norm": "layer"}, cases=[{"options": {"country": "no"}}], episodes=2)
    assert summary["return"]["mean"] == 2


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_what_was_set_in_a_built_simulator_is_played(workers):
    env = gym.make("HalfCheetah-v5", max_episode_steps=20)
    cheetah = env.unwrapped
    cheetah.model.opt.gravity[2], cheetah.model.opt.timestep = -1, 0.005
    cheetah.model.dof_damping[:] *= 2
    cheetah._forward_reward_weight = 3
    (row,) = rows(run(env, lambda _: np.ones(6, np.float32), episodes=1, workers=workers))
    env.reset(seed=row["seed"])
    assert row["return"] == pytest.approx(sum(env.step(np.ones(6, np.float32))[1] for _ in range(20)))


@pytest.mark.parametrize("name", ["LunarLander-v3", "ale_py:ALE/Pong-v5"])
def test_a_simulator_that_has_been_played_is_copied(name):
    env, options = gym.make(name), {"episodes": 2, "max_steps": 30, "envs_per_worker": 1}
    env.reset(seed=0)
    env.step(0)
    assert ledger(run(env, **options)) == ledger(run(name, **options))


def test_a_files_annotations_are_as_it_wrote_them():
    Path("typed.py").write_text(
        "import toys\nclass Config:\n    length: int\n"
        "def make():\n    return toys.Counter(length=Config.__annotations__['length']('4'))"
    )
    assert run("typed.py:make", episodes=1).steps == 4


def test_what_was_set_in_a_built_pettingzoo_environment_is_played():
    env = simple_spread_v4.parallel_env()
    env.unwrapped.max_cycles = 5
    assert run(env, episodes=1).steps == 5


def plain_return(env, seed, action):
    env.reset(seed=seed)
    return sum(env.step(action)[1] for _ in range(env.spec.max_episode_steps))


@pytest.mark.parametrize(("holder", "field", "value"), [("world", "gravity", (0, -2)), ("fd_edge", "friction", 0.0)])
def test_what_was_set_in_a_box2d_world_is_played(holder, field, value):
    env, action = gym.make("BipedalWalker-v3", max_episode_steps=40), np.ones(4, np.float32)
    setattr(getattr(env.unwrapped, holder), field, value)
    (row,) = rows(run(env, lambda _: action, episodes=1))
    assert row["return"] == pytest.approx(plain_return(env, row["seed"], action))


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_what_was_set_in_a_simulators_own_objects_is_played(workers):
    env = simple_spread_v4.parallel_env(max_cycles=8)
    env.reset(seed=5)
    env.unwrapped.world.dt, env.unwrapped.world.agents[1].accel = 0.3, 9.0
    (row,) = rows(run(env, lambda _: 1, episodes=1, workers=workers))
    env.reset(seed=row["seed"])
    rewards = [env.step(dict.fromkeys(env.agents, 1))[1] for _ in range(8)]
    assert row["return"] == pytest.approx(sum(sum(each.values()) for each in rewards))


def test_a_built_simulator_with_a_wrapped_method_is_refused_and_its_factory_is_played():
    def make():
        env = gym.make("HalfCheetah-v5")
        cost = env.unwrapped.control_cost
        env.unwrapped.control_cost = lambda action: 2 * cost(action)
        return env

    with pytest.raises(rollcast.InputError, match=r"control_cost`\. Give a function that builds"):
        run(make(), episodes=1, workers=1)
    assert run(make, episodes=1, max_steps=3).steps == 3


@dataclasses.dataclass(frozen=True)
class Level:
    bonus: float


LEVELS = [Level(1), Level(2)]


class Rebuilt(Counter, gym.utils.EzPickle):
    def __init__(self):
        Counter.__init__(self, length=3)
        gym.utils.EzPickle.__init__(self)
        self.level, self.extra, self.scale, self.goals = LEVELS[0], None, lambda reward: reward, [Level(0)]

    def reset(self, *, seed=None, options=None):
        self.goals, self.count_goals = [Level(1)] * 2, lambda: len(self.goals)
        return super().reset(seed=seed)

    def step(self, action):
        observation, _, *rest = super().step(action)
        bonus = sum(each.bonus for each in (self.level, self.extra) if each)
        return observation, self.scale(bonus + self.count_goals()), *rest


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"level": LEVELS[1]},
        {"level": None},
        {"extra": Level(5)},
        {"scale": lambda reward: -reward},
        {"scale": functools.partial(pow, 3)},
    ],
)
def test_the_objects_that_were_set_in_a_used_simulator_are_played_and_stay_as_they_are(change):
    env = Rebuilt()
    env.reset(seed=0)
    vars(env).update(change)
    expected = sum(env.step(0)[1] for _ in range(3))
    assert [row["return"] for row in rows(run(env, episodes=2))] == [expected] * 2
    assert [level.bonus for level in LEVELS] == [1, 2]


class Scorer:
    """It cannot be copied, since it holds a view of the simulator's memory."""

    def __init__(self, data):
        self.position, self.settings = data.qpos[:2], {"level": LEVELS[0], "rng": np.random.default_rng(0), "weight": 1}


class ScoredHopper(HopperEnv):
    def __init__(self):
        super().__init__()
        gym.utils.EzPickle.__init__(self)
        self.scorer = Scorer(self.data)

    def step(self, action):
        observation, _, *rest = super().step(action)
        settings = self.scorer.settings
        return observation, settings["weight"] * self.scorer.position[1] + settings["level"].bonus, *rest


def test_what_was_set_in_a_helper_that_reads_the_simulator_is_played():
    env, action = ScoredHopper(), np.ones(3, np.float32)
    env.scorer.settings |= {"level": LEVELS[1], "weight": 3}
    (row,) = rows(run(env, lambda _: action, episodes=1, max_steps=5))
    env.reset(seed=row["seed"])
    assert row["return"] == pytest.approx(sum(env.step(action)[1] for _ in range(5)))
    assert LEVELS[0].bonus == 1
