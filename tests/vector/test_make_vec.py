import asyncio
import contextlib
import itertools
import os
import signal
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers
from helpers import frames, rows, video_frames
from processes import wait_until
from stable_baselines3.common.atari_wrappers import AtariWrapper
from toys import Counter, Unseeded, colour_for

import rollcast


def make(env, size=None, **options):
    return rollcast.make_vec(env, size, **{"workers": 0, "best": 0} | options)


class Nested(Counter):
    observation_space = gym.spaces.Dict(a=gym.spaces.Tuple([Counter.observation_space]), word=gym.spaces.Text(9))

    def observe(self):
        return {"a": (super().observe(),), "word": f"t{self.t}"}

    def info(self):
        return {"t": self.t, "deep": {"pair": np.ones(2)}} | ({"odd": "yes"} if self.t % 2 else {})


def same_steps(ours, theirs, steps, dtype=None):
    """Also gives the return and length of each episode that finished, by slot."""
    assert data_equivalence(ours.reset(seed=7), theirs.reset(seed=7), exact=True)
    theirs.action_space.seed(0)
    mode, finished = theirs.metadata["autoreset_mode"], [[] for _ in range(theirs.num_envs)]
    totals, resetting = np.zeros((2, theirs.num_envs)), False
    for _ in range(steps):
        actions = theirs.action_space.sample() if dtype is None else theirs.action_space.sample().astype(dtype) / 3
        expected = theirs.step(actions)
        assert data_equivalence(ours.step(actions), expected, exact=True)
        ended = expected[2] | expected[3]
        totals += [expected[1], np.logical_not(resetting) * np.ones(theirs.num_envs)]
        for slot in np.flatnonzero(ended):
            finished[slot].append(tuple(totals[:, slot]))
        totals[:, ended], resetting = 0, ended & (mode is AutoresetMode.NEXT_STEP)
        if mode is AutoresetMode.DISABLED and ended.any():
            both = [envs.reset(options={"reset_mask": ended}) for envs in (ours, theirs)]
            assert data_equivalence(*both, exact=True)
    return finished


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(("maker", "workers"), [(Nested, 0), (lambda: gym.make("CartPole-v1"), 2)])
@pytest.mark.slow
def test_it_gives_the_arrays_of_sync_vector_env_and_records_their_episodes(maker, workers, mode):
    with make(maker, 5, workers=workers, autoreset_mode=mode) as envs:
        finished = same_steps(envs, SyncVectorEnv([maker] * 5, autoreset_mode=mode), 150)
    recorded = [[(row["return"], row["length"]) for row in rows(envs.folder) if row["slot"] == n] for n in range(5)]
    assert recorded == finished and all(finished)
    assert envs.summary.episodes == len(Path(envs.folder, "monitor.csv").read_text().splitlines()) - 2


def test_float64_actions_are_passed_on_and_replay():
    with make("HalfCheetah-v5", 2, max_steps=10) as envs:
        same_steps(envs, SyncVectorEnv([lambda: gym.make("HalfCheetah-v5", max_episode_steps=10)] * 2), 25, float)
    assert rollcast.open(envs.folder).episode(3).actions.dtype == np.float64


@pytest.mark.parametrize(("env", "workers"), [(Counter, 2), (Unseeded, 0)])
def test_the_best_videos_show_their_episodes_though_resets_had_no_seeds(env, workers):
    with make(env, 4, workers=workers, best=3, every=2, slot=1) as envs:
        observations, _ = envs.reset()
        keys = {slot: [] for slot in range(4)}
        for _ in range(120):
            for slot, (high, low, step) in enumerate(observations.astype(int).tolist()):
                keys[slot] += [high << 16 | low] * (step == 0)
            observations = envs.step(np.ones(4, int))[0]
    ledger, videos = rows(envs.folder), envs.summary.videos
    best = sorted(ledger, key=lambda row: -row["return"])[:3]
    picked = [row for row in ledger if row["slot"] == 1][::2]
    assert [video["episode"] for video in videos] == [row["episode"] for row in best + picked]
    for video in videos:
        key = keys[video["episode"] % 4][video["episode"] // 4]
        colours = [colour_for(key, step) for step in range(video["length"] + 1)]
        assert np.abs(video_frames(envs.summary, video)[:, 16, 24] - colours).max() <= 5


def test_each_slot_of_a_list_replays_in_its_own_environment():
    with make([lambda n=n: Counter(length=n) for n in (2, 3, 9)], best=1, rank_by="length") as envs:
        envs.reset(seed=0)
        for _ in range(30):
            envs.step([0, 0, 0])
    assert len(video_frames(envs.summary, envs.summary.videos[0])) == 10


@pytest.mark.slow
def test_clips_are_tiled_across_actors_and_flushed_on_close():
    options = {"env_args": {"length": 3}, "clip_when": lambda step: step in (2, 4, 20), "clip_length": 6, "grid": True}
    with make(Counter, 3, workers=2, **options) as envs:
        envs.reset(seed=1)
        for _ in range(22):
            envs.step([0, 0, 0])
    assert envs.summary.clips == ["videos/clips/step-2.mp4", "videos/clips/step-20.mp4"]
    first, last = (frames(envs.folder / path).astype(int) for path in envs.summary.clips)
    assert (first.shape, len(last)) == ((6, 64, 96, 3), 2)
    assert np.abs(first[0, [16, 16, 48], [24, 72, 24]] - [colour_for(seed, 2) for seed in (1, 2, 3)]).max() <= 8
    assert np.abs(first[:, 16, 24, 2] - [20, 30, 0, 10, 20, 30]).max() <= 8


def test_gymnasiums_vector_wrappers_run_on_it():
    def wrapped(envs):
        envs = wrappers.NormalizeReward(wrappers.NormalizeObservation(wrappers.ClipAction(envs)))
        return wrappers.TransformReward(envs, lambda rewards: 2 * rewards)

    with make("Pendulum-v1", 3, max_steps=20) as envs:
        theirs = SyncVectorEnv([lambda: gym.make("Pendulum-v1", max_episode_steps=20)] * 3)
        same_steps(wrapped(envs), wrapped(theirs), 50)
        counted = wrappers.DictInfoToList(wrappers.RecordEpisodeStatistics(envs))
        counted.reset()
        infos = [counted.step(np.zeros((3, 1)))[4] for _ in range(20)]
        assert [info["episode"]["l"] for info in infos[-1]] == [20] * 3


def test_calls_attributes_rendering_and_split_steps():
    with make(Counter, 3, workers=2, env_args={"length": 9}) as envs:
        with pytest.raises(rollcast.InputError, match="reset"):
            envs.step([0, 0, 0])
        envs.reset(seed=[5, 6, 7])
        assert envs.get_attr("key") == (5, 6, 7) and envs.call("reward", action=8) == tuple(
            k / 1009 + 1 for k in (5, 6, 7)
        )
        envs.set_attr("t", [1, 2, 3])
        with pytest.raises(AttributeError):
            envs.get_attr("nothing")
        envs.step_async([0, 0, 0])
        with pytest.raises(rollcast.InputError, match="step_wait"):
            envs.render()
        assert envs.step_wait()[0][:, 2].tolist() == [2, 3, 4]
        assert asyncio.run(envs.astep([0, 0, 0]))[0][:, 2].tolist() == [3, 4, 5]
        assert [tuple(each[0, 0]) for each in envs.render([2, 0])] == [colour_for(7, 5), colour_for(5, 3)]
        assert envs.render(mode="tiled").shape == (64, 96, 3)
        with pytest.raises(rollcast.InputError, match="does not fit"):
            envs.step([0, 0, 3])


class Zoomable(Counter):
    def render(self, zoom=1):
        return super().render().repeat(zoom, 0)


class Blind(Counter):
    def render(self):
        return None


def test_render_takes_arguments_and_warns_where_it_cannot():
    with make([Zoomable, Blind]) as envs:
        envs.reset()
        assert envs.render(0, zoom=3)[0].shape == (96, 48, 3)
        with pytest.warns(UserWarning, match="cannot render"):
            assert envs.render() is None


class Fragile(Counter):
    def step(self, action):
        if action == 1:
            raise ValueError("snapped")
        if action == 2:
            os._exit(1)
        return *super().step(action)[:4], {"lock": threading.Lock(), "t": self.t}


@pytest.mark.slow
def test_an_error_or_a_dead_actor_is_raised_and_reset_goes_on():
    with make(
        Fragile, 2, workers=2, env_args={"length": 1}, autoreset_mode="same_step", clip_when=4, clip_length=1
    ) as envs:
        for action, message in ((1, "snapped"), (2, "were lost")):
            envs.reset()
            assert envs.step([0, 0])[4]["final_info"]["t"].tolist() == [1, 1]
            wait_until(lambda: len(rows(envs.folder)) >= 2)  # with no further step
            with pytest.raises(rollcast.RunError, match=message):
                envs.step([0, action])
            with pytest.raises(rollcast.InputError, match="reset"):
                envs.step([0, 0])
        envs.reset()
        assert envs.step([0, 0])[2].all()
    assert sum(row["slot"] == 0 for row in rows(envs.folder)) == 5
    assert [Path(path).stem for path in envs.summary.clips[-2:]] == ["step-4-slot-0", "step-4-slot-1"]


def test_a_program_that_never_closes_it_still_gets_its_videos():
    code = """import multiprocessing, rollcast
envs = rollcast.make_vec("CartPole-v1", 2, workers=0, best=1, out="a")
child = multiprocessing.get_context("fork").Process(target=int)  # its exit must not close them
child.start()
child.join()
envs.reset()
for _ in range(30):
    envs.step([0, 0])"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert rollcast.open("a").summary.status == "finished" and len(rollcast.open("a").videos) == 1


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("CartPole-v1", 0), {}, "whole number"),
        (([Counter] * 2, 3), {}, "Leave num_envs out"),
        (("CartPole-v1", 2), {"autoreset_mode": "never"}, "same_step"),
        (("CartPole-v1", 2), {"cases": []}, "takes no cases"),
        (("gymnasium.vector:CartPole-v1", 2), {}, "already"),
        (([Counter, Nested],), {}, "different spaces"),
    ],
)
def test_bad_input_is_named(arguments, options, message):
    with pytest.raises(rollcast.InputError, match=message):
        make(*arguments, **options)


def test_episodes_replay_when_float32_and_float64_actions_are_mixed():
    rng = np.random.default_rng(0)
    actions = [rng.uniform(-2, 2, (2, 1)).astype(np.float32 if step % 7 == 0 else np.float64) for step in range(410)]
    with rollcast.make_vec("Pendulum-v1", 2, workers=0, best=1, size=32, frame_every=50) as envs:
        envs.reset(seed=0)
        for each in actions:
            envs.step(each)
    assert len(envs.summary.videos) == 1 and envs.summary.missing_videos == []
    stored = rollcast.open(envs.folder)
    assert stored.episode(3).actions.tolist() == [each[1].tolist() for each in actions[201:401]]
    assert stored.episode(0).actions.tolist() == [each[0].tolist() for each in actions[:200]]


def pendulum_with_named_actions():
    env = gym.make("Pendulum-v1", render_mode="rgb_array", max_episode_steps=20)
    space = gym.spaces.Dict(sign=gym.spaces.Discrete(2), torque=env.action_space)
    return gym.wrappers.TransformAction(
        env, lambda action: action["torque"] if action["sign"] else -action["torque"], space
    )


def test_float64_actions_in_a_dict_are_not_rounded_and_replay():
    rng, theirs = np.random.default_rng(0), SyncVectorEnv([pendulum_with_named_actions] * 2)
    with make(pendulum_with_named_actions, 2, best=1, frame_every=10) as ours:
        for envs in (ours, theirs):
            envs.reset(seed=0)
        for step in range(45):
            torque = rng.uniform(-2, 2, (2, 1)).astype(np.float64 if step % 7 else np.float32)
            actions = {"sign": rng.integers(2, size=2), "torque": torque}
            assert ours.step(actions)[1].tolist() == theirs.step(actions)[1].tolist()
    assert len(ours.summary.videos) == 1 and ours.summary.missing_videos == []
    assert rollcast.open(ours.folder, env=pendulum_with_named_actions).episode(0).actions["torque"].dtype == np.float64


def test_environments_that_differ_leave_no_folder():
    with pytest.raises(rollcast.InputError, match="different spaces"):
        rollcast.make_vec(["CartPole-v1", "Pendulum-v1"], workers=0, best=0, out="a")
    assert not Path("a").exists()


class WaitsForCtrlC(Counter):
    def step(self, action):
        wait_until(lambda: not Path("interrupt").exists())
        return super().step(action)


@contextlib.contextmanager
def ctrl_c_while_waiting():
    """It is pressed until it is noticed: Python misses a signal that comes just as a thread begins to wait."""
    main, noticed = threading.main_thread().ident, threading.Event()

    def interrupt_once(*_):
        if not noticed.is_set():
            noticed.set()
            raise KeyboardInterrupt

    def press():
        if not noticed.is_set() and any(
            frame.f_code.co_name == "receive" for frame, _ in traceback.walk_stack(sys._current_frames()[main])
        ):
            signal.pthread_kill(main, signal.SIGINT)
        return noticed.is_set()

    usual, pressing = signal.signal(signal.SIGINT, interrupt_once), threading.Thread(target=wait_until, args=(press,))
    pressing.start()
    try:
        yield
    finally:
        noticed.set()
        pressing.join()
        signal.signal(signal.SIGINT, usual)


@pytest.mark.parametrize("workers", [0, 1])
def test_ctrl_c_in_a_step_loses_no_finished_episode_and_a_reset_goes_on(workers):
    envs = make(WaitsForCtrlC, 1, env_args={"length": 2}, workers=workers, out="a")
    for _ in range(2):
        assert envs.reset(seed=5)[0][0].tolist() == [0, 5, 0]
        assert [envs.step(np.array([0]))[0][0, 2] for _ in range(2)] == [1, 2]
        envs.reset()
        Path("interrupt").touch()
        with ctrl_c_while_waiting(), pytest.raises(KeyboardInterrupt):
            envs.step(np.array([0]))
        Path("interrupt").unlink()
        envs.reset()
    envs.close()
    assert [row["length"] for row in rows("a")] == [2, 2]


def test_options_may_hold_the_scripts_own_objects():
    class Starts(Counter):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)[0], {"start": options["start"]() if options else 0}

    envs = make(Starts, 2, workers=1)
    assert envs.reset(options={"start": lambda: 7})[1]["start"].tolist() == [7, 7]
    envs.close()


def test_a_list_of_float64_actions_is_not_rounded():
    ours, theirs = make("Pendulum-v1", 2), gym.make_vec("Pendulum-v1", 2, "sync")
    for envs in (ours, theirs):
        envs.reset(seed=0)
    actions = [np.array([1 / 3]), np.array([-2 / 3])]
    assert ours.step(actions)[1].tolist() == theirs.step(actions)[1].tolist()
    ours.close()


def test_an_actor_that_dies_just_before_the_close_is_named_in_the_summary():
    def telling(render_mode=None):
        env = Counter(render_mode)
        env.process = os.getpid()
        return env

    with make(telling, 1, workers=1) as envs:
        envs.reset()
        os.kill(envs.get_attr("process")[0], signal.SIGKILL)
    assert any("were lost" in each for each in envs.summary.warnings)


def breakout():
    return AtariWrapper(gym.make("ale_py:BreakoutNoFrameskip-v4"), screen_size=42)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_lost_life_is_an_end_for_the_caller_and_the_ledger_has_whole_games(mode):
    with make(breakout, 2, autoreset_mode=mode) as envs:
        lives = same_steps(envs, SyncVectorEnv([breakout] * 2, autoreset_mode=mode), 400)
    for slot, own in enumerate(lives):
        games = [sum(length for _, length in own[first : first + 5]) for first in range(0, len(own) - 4, 5)]
        assert [row["length"] for row in rows(envs.folder) if row["slot"] == slot] == games != []


def test_stable_baselines_gets_an_episodes_score_only_after_the_last_life():
    with make(breakout, 1) as envs:
        vector = envs.as_sb3()
        vector.reset()
        steps = (vector.step(np.zeros(1, int)) for _ in itertools.count())
        ends = itertools.islice((infos[0] for _, _, dones, infos in steps if dones[0]), 5)
        assert ["episode" in info for info in ends] == [False] * 4 + [True]


def test_an_end_of_the_game_at_its_first_lost_life_is_refused():
    with pytest.raises(rollcast.InputError, match="EpisodicLifeEnv"):
        make("ALE/Breakout-v5", 1, wrappers=["Atari(terminal_on_life_loss=True)"])
