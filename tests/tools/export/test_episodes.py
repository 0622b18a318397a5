"""Where a data set's episodes come from: replays with --picture, --skip-diverged and --keep-observations."""

from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
from helpers import TOYS, cli, collect, ledger, rows, run
from toys import Counter, Succeeding, Unseeded, colour_for

import rollcast


def arrays_in(folder):
    return {int(path.stem.removeprefix("episode-")): np.load(path) for path in folder.iterdir()}


def colours(seed, length):
    return [list(colour_for(seed, step)) for step in range(length + 1)]


def test_a_run_of_states_becomes_an_image_data_set_of_its_successes():
    stored = rollcast.open(run(Succeeding, episodes=10).folder, Succeeding)
    options = {"successes": True, "picture": ["render", "small=render,size=24x16"], "workers": 0}
    exported = arrays_in(stored.export("npz", **options))
    assert exported.keys() == {row["episode"] for row in stored.rows() if row["success"]}
    for arrays in exported.values():
        assert arrays["observations/render"][:, 0, 0].tolist() == colours(arrays["seed"], 3)
        assert arrays["observations/small"].shape == (4, 16, 24, 3)
        assert arrays["observations/observation"][:, 2].tolist() == [0, 1, 2, 3]
    dataset = minari.MinariDataset(stored.export("minari", **options) / "data")
    assert np.array_equal(dataset[0].observations["render"], exported[min(exported)]["observations/render"])


def test_the_images_of_observe_are_exported_unless_others_or_none_are_asked_for():
    stored = rollcast.open(run(f"{TOYS}:Counter", observe="eye=render", episodes=1).folder)
    for picture, name in ((None, "observations/eye"), ("a=render", "observations/a"), ("none", "observations")):
        (arrays,) = arrays_in(stored.export("npz", str(picture), picture=picture, workers=0)).values()
        assert set(arrays) & {"observations", "observations/eye", "observations/a"} == {name}


class Disturbed(Counter):
    def reset(self, **keywords):
        self.renders = 0
        return super().reset(**keywords)

    def reward(self, action):
        return super().reward(action) + self.renders

    def render(self):
        self.renders += 1
        return super().render()


def test_rendering_with_side_effects_does_not_change_the_exported_episode():
    stored = rollcast.open(run(Disturbed, episodes=2, env_args={"length": 5}).folder, Disturbed)
    for arrays in arrays_in(stored.export("npz", picture="render", workers=0)).values():
        assert arrays["observations/render"][:, 0, 0].tolist() == colours(arrays["seed"], 5)


def test_episodes_that_do_not_replay_can_be_skipped_and_are_counted(caplog):
    class Changed(Counter):
        def reward(self, action):
            return super().reward(action) + (self.key % 3 == 1)

    stored = rollcast.open(run(Counter, cases=[{"seed": 0, "episodes": 6}]).folder, Changed)
    with pytest.raises(rollcast.RunError, match=r"Episode 1 cannot be rebuilt.*--skip-diverged"):
        stored.export("npz", workers=0)
    assert sorted(arrays_in(stored.export("npz", skip_diverged=True, workers=0))) == [0, 2, 3, 5]
    assert "Skipped 2 of 6 episodes, whose replays differ: 1, 4." in caplog.text
    with pytest.raises(rollcast.RunError, match="None of the 6 episodes replays"):
        rollcast.open(stored.folder, Unseeded).export("npz", "none", skip_diverged=True, workers=0)
    assert not Path("none").exists()


class Nested(Unseeded):
    observation_space = gym.spaces.Dict(
        at=Counter.observation_space, more=gym.spaces.Tuple([gym.spaces.Discrete(30, start=-1), gym.spaces.Text(9)])
    )

    def observe(self):
        return {"at": super().observe(), "more": (self.t, f"t{self.t}")}


def test_kept_observations_need_neither_a_replay_nor_the_environment():
    def policy(observation):
        return rollcast.Chunk([0, 1, 2])

    episodes, rollout = collect(Nested, policy, count=20, keep_observations=True, observe="eye=render")
    stored = rollcast.open(rollout.folder)
    exported, dataset = arrays_in(stored.export("npz")), minari.MinariDataset(stored.export("minari") / "data")
    assert dataset.observation_space["more"] == Nested.observation_space["more"]
    for played in episodes:
        kept, (high, low, _) = stored.episode(played.number), played.observations["at"][0].astype(int)
        assert np.array_equal(kept.observations["at"], played.observations["at"])
        assert kept.observations["more"][1].tolist() == [f"t{step}" for step in range(played.length + 1)]
        assert kept.observations["eye"][:, 0, 0].tolist() == colours(high << 16 | low, played.length)
        assert np.array_equal(kept.actions, played.actions) and np.array_equal(kept.rewards, played.rewards)
        assert np.array_equal(exported[played.number]["observations/eye"], kept.observations["eye"])


def test_a_resumed_run_keeps_observations_from_then_on_and_a_damaged_file_is_named():
    env = f"{TOYS}:Counter"
    run(env, episodes=3, out="a")
    run(env, episodes=5, out="a", resume=True, keep_observations=True)
    run(env, episodes=7, out="a", resume=True)
    files = {episode: path for path in Path("a/observations").iterdir() for episode in np.load(path)["episodes"]}
    assert sorted(files) == [3, 4, 5, 6] and ledger("a") == ledger(run(env, episodes=7))
    exported = arrays_in(rollcast.open("a").export("npz", workers=0))
    assert [len(exported[number]["actions"]) for number in range(7)] == [row["length"] for row in rows("a")]
    files[4].write_bytes(b"PK")
    refusal = cli("export", "a", "--to=npz", "--out=b", "--workers=0", status=2).stderr
    assert f"{files[4].name} cannot be read" in refusal


def test_observations_that_cannot_be_kept_are_refused_before_the_run():
    class Growing(Counter):
        observation_space = gym.spaces.Sequence(gym.spaces.Discrete(2))

        def observe(self):
            return (0,) * self.t

    with pytest.raises(rollcast.InputError, match="arrays of a fixed shape"):
        run(Growing, keep_observations=True, out="a")
    assert not Path("a").exists()


@pytest.mark.parametrize(
    ("to", "picture", "message"),
    [("npz", ["render", "render,flip"], "Two images"), ("npz", "top", "takes render"), ("csv", "render", "holds no")],
)
def test_bad_values_of_the_picture_option_are_named(to, picture, message):
    with pytest.raises(rollcast.InputError, match=message):
        rollcast.open(run(f"{TOYS}:Counter", episodes=1).folder).export(to, picture=picture, workers=0)
