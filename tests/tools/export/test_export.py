"""Each export, read back by the tool that it is for."""

import csv
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pandas as pd
import pytest
from helpers import TOYS, cli, collect, rows, run
from processes import wait_until
from toys import Counter, Succeeding, Unseeded

import rollcast


@pytest.mark.slow
def test_minari_loads_the_best_tenth_as_a_plain_loop_plays_it(monkeypatch):
    summary = run("CartPole-v1", episodes=60, max_steps=45, out="pole")
    cli("export", "pole", "--to=minari", "--best=10%", "--out=sets")
    monkeypatch.setenv("MINARI_DATASETS_PATH", "sets")
    dataset = minari.load_dataset("pole-v0")
    best = sorted(sorted(rows(summary), key=lambda row: -row["return"])[:6], key=lambda row: row["episode"])
    assert (dataset.total_episodes, dataset.total_steps) == (6, sum(row["length"] for row in best))
    env = dataset.recover_environment()
    for episode, row in zip(dataset, best, strict=True):
        first, steps = env.reset(seed=row["seed"])[0], [env.step(action) for action in episode.actions]
        assert np.array_equal(episode.observations, [first, *(step[0] for step in steps)])
        for place, name in enumerate(("rewards", "terminations", "truncations"), 1):
            assert getattr(episode, name).tolist() == [step[place] for step in steps]
    assert {row["truncated"] for row in best} == {True, False}


class WithImages(Succeeding):
    observation_space = gym.spaces.Dict(eye=gym.spaces.Box(0, 255, (40, 40, 3), np.uint8), at=Counter.observation_space)

    def observe(self):
        return {
            "eye": np.random.default_rng(self.key + self.t).integers(256, size=(40, 40, 3)),
            "at": super().observe(),
        }


def test_nested_observations_and_images_come_through_unchanged(monkeypatch):
    episodes, rollout = collect(WithImages, count=12)
    stored, wanted = rollcast.open(rollout.folder, WithImages), [episode for episode in episodes if episode.success]
    folder = stored.export("npz", successes=True, workers=0)
    dataset = minari.MinariDataset(stored.export("minari", successes=True, name="lab/arm", workers=0) / "data")
    assert len(list(folder.iterdir())) == len(wanted) < 12
    for episode, kept in zip(wanted, dataset, strict=True):
        saved = np.load(folder / f"episode-{episode.number}.npz", allow_pickle=False)
        assert np.array_equal(saved["observations/eye"], episode.observations["eye"])
        assert np.array_equal(kept.observations["eye"], episode.observations["eye"])
        assert np.array_equal(saved["actions"], episode.actions) and np.array_equal(saved["rewards"], episode.rewards)
        assert (saved["seed"], saved["terminated"]) == (episode.seed, True)


class Wordy(Counter):
    def info(self):
        if self.key == 4:
            raise ValueError("broken")
        return {"note": '=HYPERLINK("x"),\n' if self.key % 2 else 7, "level": -self.key}


def test_parquet_and_csv_hold_the_ledger_and_text_stays_text():
    summary = run(Wordy, episodes=6, cases=[{"name": "@a", "seed": 0}], record=["note", "level"])
    stored = rollcast.open(summary.folder)
    table = pd.read_parquet(stored.export("parquet")).set_index("episode")
    assert table["return"].equals(stored.table()["return"]) and table["seed"].tolist() == list(range(6))
    assert table["info/note"].tolist()[:2] == ["7", '=HYPERLINK("x"),\n'] and "broken" in table["error"][4]
    with stored.export("csv", "a.csv").open(newline="") as file:
        lines = list(csv.DictReader(file))
    assert [lines[1][name] for name in ("group", "info/note", "info/level")] == ["'@a", '\'=HYPERLINK("x"),\n', "-1"]
    assert [float(line["return"]) for line in lines if not line["error"]] == table["return"].dropna().tolist()


@pytest.mark.slow
def test_monitor_records_of_a_run_that_is_still_going():
    with rollcast.make_vec(
        [Counter(length=length) for length in (2, 3, 5)], workers=2, best=0, autoreset_mode="same_step"
    ) as envs:
        envs.reset()
        for _ in range(6):
            envs.step([0, 0, 0])
        stored = rollcast.open(envs.folder)
        wait_until(lambda: len(stored.table()) == 6)
        first, second = (np.load(path, allow_pickle=False) for path in sorted(stored.export("npy").iterdir()))
    assert first.dtype.names == ("env", "clocktime", "episode", "frame", "length", "score")
    assert first[["env", "episode", "frame", "length"]].tolist() == [(0, 0, 2, 2), (0, 1, 4, 2), (0, 2, 6, 2)]
    assert second[["env", "episode", "frame"]].tolist() == [(1, 0, 3), (2, 0, 5), (1, 1, 6)]
    assert first["score"].tolist() == stored.table().query("slot == 0")["return"].tolist()
    assert 0 < first["clocktime"][0] <= first["clocktime"][2] < 300


def test_minari_takes_minigrids_missions_and_names_each_episode():
    stored = rollcast.open(run("MiniGrid-Empty-5x5-v0", episodes=4, max_steps=5, capture="reuse").folder)
    dataset = minari.MinariDataset(stored.export("minari", workers=0) / "data")
    assert dataset[3].observations["mission"] == ["get to the green goal square"] * 6
    assert [each["episode"] for each in dataset.storage.get_episode_metadata(range(4))] == [0, 1, 2, 3]


def test_a_replay_that_differs_leaves_nothing():
    stored = rollcast.open(run(Unseeded, episodes=3).folder, Unseeded)
    with pytest.raises(rollcast.RunError, match="Episode 0 cannot be rebuilt"):
        stored.export("npz", "arrays/a", workers=0)
    assert not Path("arrays").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "xlsx"}, "lerobot, minari, parquet"),
        ({"out": "mine.csv"}, "exists"),
        ({"out": "mine.csv/a.csv"}, "cannot be written"),
        ({"best": "110%"}, "such as 10%"),
        ({"successes": True}, "no success signal"),
        ({"group": "x"}, "no case"),
    ],
)
def test_bad_input_is_named_and_nothing_is_replaced(options, message):
    Path("mine.csv").write_text("mine")
    with pytest.raises(rollcast.InputError, match=message):
        rollcast.open(run(f"{TOYS}:Counter", episodes=2).folder).export(**{"to": "csv"} | options)
    assert Path("mine.csv").read_text() == "mine"


def test_a_groups_exact_name_wins_over_a_prefix():
    summary = run("CartPole-v1", cases=[{"name": "pick"}, {"name": "pick/hard"}], episodes=2)
    lines = rollcast.open(summary.folder).export("csv", group="pick").read_text().splitlines()
    assert len(lines) == 1 + 2 and "hard" not in "".join(lines)


class Odd(Counter):
    """Its observations are a dict with the one key `key`, and it draws in BGR."""

    def __init__(self, render_mode=None, key="a/b"):
        super().__init__(render_mode)
        self.name, self.observation_space = key, gym.spaces.Dict({key: Counter.observation_space})

    def observe(self):
        return {self.name: super().observe()}

    def render(self, blue=1):
        return np.full((32, 32, 3), [blue, 2, 3], np.uint8)


class Growing(Counter):
    observation_space = gym.spaces.Sequence(gym.spaces.Discrete(2))

    def observe(self):
        return (1,) * self.t


@pytest.mark.parametrize(
    ("env", "options", "to", "picture", "text"),
    [
        (Odd, {}, "minari", None, "cannot read back the key 'a/b'"),
        (Odd, {"env_args": {"key": "render"}}, "npz", "render", "would replace the observation's 'render'"),
        (Growing, {}, "npz", None, r"rollcast.open\(RUN\).episode"),
        (Counter, {"cases": [{"name": "x", "a/b": 1, "a.b": 2}]}, "npz", None, "get one name"),
    ],
)
def test_an_export_that_would_lose_something_is_refused(env, options, to, picture, text):
    stored = rollcast.open(run(env, episodes=1, **options).folder, env=env)
    with pytest.raises(rollcast.InputError, match=text):
        stored.export(to, "out", picture=picture, workers=0)
    assert not list(Path("out").glob("*"))


def test_an_exported_picture_has_the_runs_channels_and_arguments():
    stored = rollcast.open(run(Odd, episodes=1, bgr=True, render_args={"blue": 9}).folder, env=Odd)
    exported = np.load(stored.export("npz", picture="render", workers=0) / "episode-0.npz")
    assert exported["observations/render"][0, 0, 0].tolist() == [3, 2, 9]


def test_kept_observations_are_exported_when_no_picture_is_wanted():
    stored = rollcast.open(run(Unseeded, episodes=2, keep_observations=True).folder)
    exported = np.load(stored.export("npz", picture="none", workers=0) / "episode-1.npz")
    assert np.array_equal(exported["observations"], stored.episode(1).observations)


def test_minari_starts_an_episode_again_from_its_seed_and_options(monkeypatch):
    summary = run("CartPole-v1", episodes=1, cases=[{"name": "-0.5", "options": {"low": -0.2, "high": 0.2}}], out="a")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(rollcast.open("a").export("minari", workers=0).parent))
    dataset = minari.load_dataset("a-v0")
    (about,) = dataset.storage.get_episode_metadata([0])
    first, _ = dataset.recover_environment().reset(seed=int(about["seed"]), options=about["options"])
    assert np.array_equal(first, dataset[0].observations[0])
    assert pd.read_csv(rollcast.open(summary.folder).export("csv"), dtype=str)["group"].tolist() == ["-0.5"]
