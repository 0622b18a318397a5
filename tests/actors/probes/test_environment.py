"""Environments that ignore their seed, draw on global generators, or allow only one copy."""

import asyncio
import copy
import fcntl
import itertools
import logging
import random
import signal
import struct
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import cli, cli_json, collect, ledger, rows, run
from toys import Counter, by_step

import rollcast
from rollcast.data.groups import episode_seeds


class Coin(gym.Env):
    """Succeeds in half of all episodes, by a draw at its last step. Subclasses say where numbers come from."""

    metadata = {"render_modes": ["rgb_array"]}
    observation_space, action_space = spaces.Box(0, 1, (1,), np.float64), spaces.Discrete(2)
    length, draws_at_reset = 3, True

    def reset(self, *, seed=None, options=None):
        self.t, self.x = 0, self.draw() if self.draws_at_reset else 0.0
        return np.array([self.x]), {}

    def step(self, action):
        self.t += 1
        if self.draws_at_reset or self.t == self.length:
            self.x = self.draw()
        return np.array([self.x]), self.x, self.t == self.length, False, {"is_success": self.x < 0.5}

    def render(self):
        return np.full((16, 16, 3), 20 + 200 * self.x, np.uint8)


class OwnGenerator(Coin):
    def __init__(self, seed=42):
        self.rng = np.random.default_rng(seed)

    def draw(self):
        return self.rng.random()


class NestedGenerators(Coin):
    def __init__(self):
        self.parts = {"noise": [random.Random(1), np.random.RandomState(1), torch.Generator().manual_seed(1)]}

    def draw(self):
        python, numpy, tensors = self.parts["noise"]
        return (python.random() + numpy.rand() + torch.rand(1, generator=tensors).item()) % 1


class LateDraw(OwnGenerator):
    """Its start follows the seed, and its only draw comes later than any probe looks."""

    length, draws_at_reset = 400, False

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        super().reset()
        return self.np_random.random(1), {}


class Native(Coin):
    """Its generator is out of reach, as in a simulator in C."""

    def __init__(self):
        self.state = 12345

    def draw(self):
        self.state = (self.state * 6364136223846793005 + 1442695040888963407) % 2**64
        return (self.state >> 11) / 2**53


class WithSeedMethod(Native):
    def seed(self, seed):
        self.state = seed


class WithSeedArgument(Native):
    def __init__(self, seed=5):
        self.state = seed


class DrawsOnlyWhenBuilt(Coin):
    def __init__(self):
        self.value = np.random.random()

    def draw(self):
        return self.value


class Global(Coin):
    def draw(self):
        return (np.random.random() + random.random() + torch.rand(1).item()) % 1


class LateGlobal(LateDraw):
    def draw(self):
        return np.random.random()


SHARED = np.random.default_rng(0)


class ModuleLevel(Coin):
    def draw(self):
        return SHARED.random()


class InAClosure(LateDraw):
    def __init__(self):
        rng = np.random.default_rng(42)
        self.draw = lambda: rng.random()


class InAnIterator(Coin):
    def __init__(self):
        self.numbers = (rng.random() for rng in itertools.repeat(np.random.default_rng(42)))
        self.draw = lambda: next(self.numbers)
        self.draw()


RESEEDABLE = [
    InAClosure,
    InAnIterator,
    OwnGenerator,
    NestedGenerators,
    LateDraw,
    WithSeedMethod,
    WithSeedArgument,
    DrawsOnlyWhenBuilt,
]


@pytest.mark.parametrize("env", [*RESEEDABLE, Global, LateGlobal, ModuleLevel])
@pytest.mark.slow
def test_episodes_are_distinct_repeat_and_replay(env):
    summary = run(env, episodes=96, best=1)
    assert len({row["return"] for row in rows(summary)}) == 96
    assert summary.success_interval[0] < 0.5 < summary.success_interval[1] and summary.warnings == []
    assert ledger(run(env, episodes=96, envs_per_worker=3)) == ledger(summary)
    assert not {row["return"] for row in rows(summary)} & {row["return"] for row in rows(run(env, episodes=9, seed=1))}
    assert len(summary.videos) == 1
    replayed = rollcast.open(summary.folder, env).episode(50)
    assert replayed.observations[-1] == replayed.rewards[-1]


@pytest.mark.slow
@pytest.mark.parametrize("env", [InAClosure, OwnGenerator, DrawsOnlyWhenBuilt, Global, LateGlobal, ModuleLevel])
def test_episodes_of_environments_that_ignore_their_seed_are_the_same_on_ray(env):
    assert ledger(run(env, episodes=96, workers=2, envs_per_worker=3)) == ledger(run(env, episodes=96))


def plain_return(env):
    env.reset()
    return sum(env.step(0)[1] for _ in range(env.length))


def test_the_seeds_are_those_that_a_plain_loop_would_give():
    env = WithSeedMethod()
    for row in rows(run(WithSeedMethod, episodes=20)):
        env.seed(row["seed"])
        assert row["return"] == plain_return(env)
    for row in rows(run(Global, episodes=20)):
        for seed in (np.random.seed, random.seed, torch.manual_seed):
            seed(row["seed"])
        assert row["return"] == plain_return(Global())


def test_a_constructor_seed_that_follows_the_index_is_left_alone():
    for row in rows(run(OwnGenerator, episodes=20, env_args={"seed": "{index}"})):
        assert row["return"] == plain_return(OwnGenerator(row["index"]))


def test_copies_that_cannot_be_seeded_get_a_warning_and_no_interval_in_training():
    with rollcast.Rollout(Native, "random", workers=0, best=0, out="a") as rollout:
        list(rollout.fragments(30, 4, count=2))
    assert rollout.summary.success_interval is None and set(rollout.summary["return"]["intervals"].values()) == {None}
    assert "side by side" in rollout.summary.warnings[0] and "side by side" in Path("a/index.html").read_text()


def test_a_generator_that_is_out_of_reach_gives_a_plain_loops_series_also_when_resumed():
    summary, env = run(Native, episodes=48, out="a"), Native()
    assert summary.success_interval and summary.warnings == []
    run(Native, episodes=60, out="a", resume=True)
    assert [row["return"] for row in rows("a")] == [plain_return(env) for _ in range(60)]


class OneTask(Coin):
    def __init__(self, seed=1):
        self.value = np.random.default_rng(seed).random()

    def draw(self):
        return self.value


class SeedsItselfAlike(Coin):
    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=7)
        return super().reset()

    def draw(self):
        return self.np_random.random()


def test_one_fixed_draw_played_over_and_over_gets_no_interval():
    for env in (OneTask, SeedsItselfAlike):
        summary = run(env, episodes=20)
        assert summary.success_interval is None and "one fixed seed of its own" in summary.warnings[0]
    assert run(OneTask, episodes=20, env_args={"seed": "{index}"}).success_interval


@pytest.mark.parametrize(("env", "action"), [("FrozenLake-v1", 1), ("Blackjack-v1", 0)])
def test_small_tasks_whose_episodes_coincide_keep_their_intervals(env, action):
    summary = run(env, lambda observation: action, episodes=100)
    assert summary["return"]["intervals"]["mean"] and summary.warnings == []


@pytest.mark.slow
def test_a_vector_environment_of_copies_is_reseeded_or_flagged():
    def vector(env):
        return lambda num_envs: gym.vector.SyncVectorEnv([env] * num_envs)

    summary = run(vector(OwnGenerator), episodes=64, workers=2, envs_per_worker=4)
    assert len({row["return"] for row in rows(summary)}) == 64 and summary.success_interval
    assert run(vector(Native), episodes=8, envs_per_worker=4).success_interval is None
    with rollcast.make_vec(OwnGenerator, 4, workers=0, best=0) as envs:
        envs.reset(seed=0)
        for _ in range(20):
            envs.step(np.zeros(4, int))
    assert envs.summary.episodes and envs.summary.success_interval is None


SEEDED_FILE = """
import random, gymnasium as gym, numpy as np, torch
np.random.seed(0); random.seed(0)
network = torch.nn.Linear(1, 1)  # its weights are drawn as the file is imported

class Env(gym.Env):
    observation_space = action_space = gym.spaces.Box(-99, 99, (1,))
    def reset(self, *, seed=None, options=None):
        return np.random.random(1), {}
    def step(self, action):
        return np.zeros(1), action[0] + random.random(), True, False, {}

def policy(observation):
    return network(torch.as_tensor(observation)) + np.random.normal() + torch.randn(1)
"""


@pytest.mark.slow
def test_a_file_that_seeds_at_its_top_gives_no_two_actors_one_stream():
    Path("mine.py").write_text(SEEDED_FILE)
    arguments = ["run", "mine.py:Env", "--policy=mine.py:policy", "--episodes=64", "--best=0"]
    alone, spread = (cli_json(*arguments, "--workers", workers) for workers in (0, 2))
    assert ledger(alone) == ledger(spread) and len({row["return"] for row in rows(alone)}) == 64
    assert cli("export", spread["folder"], "--to=npz", "--workers=0")
    with rollcast.make_vec("mine.py:Env", 4, workers=2, best=0) as envs:
        assert len(set(envs.reset()[0].ravel())) == 4
        assert (envs.reset(seed=1)[0] == envs.reset(seed=1)[0]).all()


def generator_states():
    return (
        np.random.get_state()[1].tobytes(),
        np.random.get_state()[2],
        random.getstate(),
        str(SHARED.bit_generator.state),
        torch.get_rng_state().tolist(),
    )


def test_run_and_replay_leave_the_callers_generators_as_they_were():
    before = generator_states()
    for env in (Global, ModuleLevel):
        summary = run(env, lambda observation: np.random.randint(2), episodes=20, best=1)
        rollcast.open(summary.folder, env).episode(3)
    assert generator_states() == before


def test_a_rollout_in_this_process_never_reseeds_and_says_so(caplog, capsys):
    class Recording(Coin):
        def draw(self):
            print(value := np.random.random())
            return value

    np.random.seed(5)
    collect(Recording, count=8)
    drawn = list(map(float, capsys.readouterr().out.split()))
    assert drawn and drawn == np.random.RandomState(5).random(len(drawn)).tolist()
    assert caplog.text.count("draws on np.random, which your own code shares when workers=0") == 1
    collect("CartPole-v1", lambda observation: random.randint(0, 1), count=2)
    assert "The policy draws on random, which your own code shares" in caplog.text


@pytest.mark.slow
def test_fragments_from_global_generators_repeat_at_any_number_of_workers():
    def fragments(workers):
        with rollcast.Rollout(Global, workers=workers, envs_per_worker=2, best=0) as rollout:
            return np.array([fragment.rewards for fragment in rollout.fragments(7, 4, count=2)])

    assert (fragments(1) == fragments(2)).all()


def test_a_simulator_with_signed_seeds_keeps_those_that_fit():
    class Signed(Counter):
        def reset(self, *, seed=None, options=None):
            struct.pack("i", seed)
            return super().reset(seed=seed)

    summary, usual = run(Signed, episodes=200, best=1), episode_seeds(0, "", np.arange(200))
    seeds = np.array([row["seed"] for row in rows(summary)])
    assert (summary.errors, len(summary.videos), len(set(seeds))) == (0, 1, 200)
    assert (seeds[usual < 2**31] == usual[usual < 2**31]).all() and (usual >= 2**31).any()


class Counted(Counter):
    built = alive = most_alive = 0

    def __init__(self, render_mode=None, task=0):
        super().__init__(render_mode)
        Counted.built, Counted.alive = Counted.built + 1, Counted.alive + 1
        Counted.most_alive = max(Counted.most_alive, Counted.alive)

    def close(self):
        Counted.alive -= 1


@pytest.fixture
def counted():
    Counted.built = Counted.alive = Counted.most_alive = 0
    yield Counted
    assert Counted.alive == 0


TEN_CASES = [{"name": f"task-{task}", "env_args": {"task": task}} for task in range(10)]


def test_ten_cases_take_one_build_each_to_probe_and_one_for_each_slot_in_use(counted, monkeypatch):
    monkeypatch.setattr("rollcast.rollout.audit.SHARE", 0)  # or a slow run could afford a second audit
    wide = run(Counted, cases=TEN_CASES, episodes=10, no_audit=True)
    assert (counted.built, counted.most_alive) == (10 + 1 + 100, 10)
    counted.built = counted.most_alive = 0
    assert ledger(run(Counted, cases=TEN_CASES, episodes=10, envs_per_worker=1)) == ledger(wide)
    assert (counted.built, counted.most_alive) == (20 + 1, 1)  # and one for the audit


@pytest.mark.parametrize("capture", ["auto", "fresh", "live"])
def test_one_slot_means_one_copy_even_while_videos_are_rendered(counted, capture, monkeypatch):
    monkeypatch.setattr("rollcast.rollout.videos.QUIET_SECONDS", 0)
    monkeypatch.setattr("rollcast.rollout.videos.SHARE", 100)
    options = {"cases": TEN_CASES[:2], "episodes": 40, "best": 2}
    summary = run(Counted, envs_per_worker=1, capture=capture, **options)
    assert counted.most_alive == 1 and len(summary.videos) == 6
    assert ledger(summary) == ledger(run(Counted, **options))


@pytest.mark.parametrize("when", ["built", "reset"])
def test_a_simulator_that_allows_one_copy_falls_back_to_one(when, caplog):
    class Licensed(Counter):
        def __init__(self, render_mode=None):
            super().__init__(render_mode)
            self.licence = Path("licence").open("w")  # noqa: SIM115
            if when == "built":
                fcntl.flock(self.licence, fcntl.LOCK_EX | fcntl.LOCK_NB)

        def reset(self, *, seed=None, options=None):
            fcntl.flock(self.licence, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return super().reset(seed=seed)

        def close(self):
            self.licence.close()

    summary = run(Licensed, episodes=20, best=1)
    assert ledger(summary) == ledger(run(Counter, episodes=20)) and len(summary.videos) == 1
    assert "a second copy cannot be built or reset" in caplog.text


def test_copies_that_share_one_engine_play_one_at_a_time():
    engine = Counter()
    summary = run(lambda: gym.Wrapper(engine), episodes=20, envs_per_worker=4)
    assert ledger(summary) == ledger(run(Counter, episodes=20))


class Heavy(Counter):
    def __init__(self, render_mode=None):
        time.sleep(0.26)
        super().__init__(render_mode)

    def step(self, action):
        time.sleep(0.0004)
        return super().step(action)


def test_one_pause_does_not_shorten_the_probes_episodes(monkeypatch):
    monkeypatch.setattr("rollcast.actors.probes.environment.LONG_SECONDS", 1)

    class Stalling(Counter):
        def step(self, action):
            if self.t == 3 and not Path("stalled").exists():
                Path("stalled").touch()
                time.sleep(1)
            if self.t == 20 and not Path("a").exists():  # the run folder is made after the probe
                Path("probed").touch()
            return super().step(action)

    run(Stalling, episodes=1, env_args={"length": 30}, out="a")
    assert Path("probed").exists()


@pytest.mark.slow
def test_a_heavy_simulator_gets_few_slots_where_no_episode_changes():
    narrow, asked = run(Heavy, by_step, episodes=6), run(Heavy, by_step, episodes=6, envs_per_worker=3)
    assert [len({row["slot"] for row in rows(each)}) for each in (narrow, asked)] == [2, 3]
    assert ledger(narrow) == ledger(asked) == ledger(run(Counter, by_step, episodes=6))


@pytest.mark.slow
def test_slow_builds_show_progress_and_advice():
    Path("slow.py").write_text(
        "import time, gymnasium\ndef make():\n    time.sleep(2.3)\n    return gymnasium.make('CartPole-v1')"
    )
    said = cli("run", "slow.py:make", "--episodes=2", "--best=0", "--workers=0").stderr
    assert "Fewer slots would start sooner" in said and "Building and checking environments: 0 of 1 done" in said
    assert "1 environment built" in said


def test_an_environment_may_install_a_signal_handler_under_run():
    class Robot(Counter):
        def __init__(self, render_mode=None):
            super().__init__(render_mode)
            signal.signal(signal.SIGUSR2, signal.SIG_DFL)

    summary = run(Robot, episodes=4, best=1)
    assert (summary.episodes, len(summary.videos)) == (4, 1)
    assert rollcast.open(summary.folder, Robot).export("npz", workers=0).is_dir()
    with pytest.raises(rollcast.InputError, match="Use workers=1"):
        collect(Robot)
    assert len(collect(Robot, count=2, workers=1)[0]) == 2


def test_run_inside_an_event_loop_lets_the_environment_start_its_own():
    class Asynchronous(Counter):
        def reward(self, action):
            return asyncio.run(asyncio.sleep(0, 1.0))

    async def main():
        return run(Asynchronous, episodes=2)

    assert asyncio.run(main()).errors == 0


@pytest.mark.slow
def test_an_episode_that_never_ends_is_pointed_out(caplog, monkeypatch):
    monkeypatch.setattr("rollcast.rollout.episode_work.ENDLESS_SECONDS", 0)

    def until_warned(observation):
        if "--max-steps" in caplog.text:
            raise KeyboardInterrupt
        return 0

    with pytest.raises(KeyboardInterrupt):
        run("CliffWalking-v1", until_warned, episodes=3, out="a")
    assert "--max-steps" in rollcast.open("a").summary.hint
    assert run("CliffWalking-v1", lambda observation: 0, episodes=3, max_steps=5).steps == 15


def test_the_probe_claims_only_what_it_saw(caplog):
    caplog.set_level(logging.INFO, "rollcast")
    run("FrozenLake-v1", episodes=1, best=1)
    assert "repeat from their seeds, for 10 steps" in caplog.text


def test_a_late_draw_on_the_generator_that_the_policy_uses_is_noticed_too():
    def policy(observation):
        return np.random.randint(2)

    summary = run(LateGlobal, policy, episodes=20, best=1)
    assert ledger(summary) == ledger(run(LateGlobal, episodes=20)) and len(summary.videos) == 1


class LateOutcome(Counter):
    """Its start follows the seed. Subclasses say what its last reward is."""

    def __init__(self, render_mode=None):
        super().__init__(render_mode, length=20)
        self.rng = np.random.default_rng(7)

    def reward(self, action):
        return self.outcome() if self.t == self.length else 0.0


class MapDrawnOnce(LateOutcome):
    map = None

    def outcome(self):
        self.map = self.map or self.rng.random()
        return self.map


class MapFromACopy(LateOutcome):
    def outcome(self):
        return copy.deepcopy(self.rng).random()


@pytest.mark.parametrize("env", [MapDrawnOnce, MapFromACopy])
def test_a_generator_that_only_fixes_the_task_is_left_alone(env):
    summary = run(env, episodes=40)
    assert {row["return"] for row in rows(summary)} == {np.random.default_rng(7).random()} and summary.warnings == []


class TaskList(LateOutcome):
    def __init__(self):
        super().__init__()
        self.tasks = itertools.cycle(range(48))

    def reset(self, **keywords):
        self.task = next(self.tasks)
        return super().reset(**keywords)

    def outcome(self):
        return self.task


class VisibleTaskList(TaskList):
    def observe(self):
        return super().observe() + np.float32([0, 0, self.task])


@pytest.mark.parametrize("env", [TaskList, VisibleTaskList])
def test_a_list_of_tasks_gives_a_plain_loops_mean(env):
    summary = run(env, episodes=48)
    assert summary["return"]["mean"] == 23.5 and summary.warnings == []


def test_state_that_copies_share_is_noticed_where_it_shows_only_at_the_end():
    class SharedList(LateOutcome):
        visited = []

        def step(self, action):
            self.visited[self.t :] = [self.key]
            return super().step(action)

        def outcome(self):
            return self.visited.count(self.key)

    assert run(SharedList, episodes=32)["return"]["min"] == 20


def test_one_draw_of_a_constructor_is_named_and_the_advice_varies_it():
    class Mass(LateOutcome):
        def __init__(self):
            super().__init__()
            self.outcome = np.float64(np.random.random()).item

    assert "one draw that --seed gives" in run(Mass, episodes=8).warnings[0]
    summary = run(Mass, episodes=8, capture="fresh")
    assert len({row["return"] for row in rows(summary)}) == 8 and summary.warnings == []


def test_ten_cases_of_a_task_with_no_randomness_take_twenty_builds(counted):
    class Fixed(Counted):
        def reset(self, *, seed=None, options=None):
            self.key, self.t, self.length = 0, 0, 5
            return self.observe(), {}

    run(Fixed, cases=TEN_CASES, episodes=10, envs_per_worker=1, no_audit=True)
    assert counted.built == 20


@pytest.mark.parametrize("licences", [1, 4])
def test_a_limit_on_copies_is_handled_or_named(counted, licences):
    class Limited(Counted):
        def __init__(self):
            if Counted.alive == licences:
                sys.exit("no licence")
            super().__init__()

    errors = [row["error"] for row in rows(run(Limited, episodes=8)) if row["error"]]
    assert len(errors) == (0 if licences == 1 else 4) and all("--envs-per-worker 4" in text for text in errors)
    assert run(Limited, episodes=8, envs_per_worker=licences).errors == 0


def test_copies_that_each_draw_a_task_of_their_own_give_no_interval_until_each_episode_does():
    class OwnTask(Counter):
        def __init__(self):
            super().__init__()
            self.bias = np.random.default_rng().uniform(0, 1e6)

        def reward(self, action):
            return self.bias

    summary = run(OwnTask, episodes=32)
    assert summary["return"]["intervals"]["mean"] is None and "--capture fresh" in summary.warnings[0]
    assert run(OwnTask, episodes=32, capture="fresh")["return"]["intervals"]["mean"]
