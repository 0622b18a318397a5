"""What users have stored opens whole. Releases wrote the folders in tests/stored: never remake them."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import imageio.v3 as iio
import pytest
from helpers import ROOT, cli, frames, ledger, rows, run

import rollcast
from rollcast.report.pages import page_of


@pytest.fixture(autouse=True)
def copies(in_scratch_folder):
    shutil.copytree(ROOT / "tests/stored/format-1", ".", dirs_exist_ok=True)


def test_a_run_of_format_1_reads_replays_shows_and_exports():
    stored = rollcast.open("run")
    assert (stored.summary.episodes, len(stored.videos), stored.description["format"]) == (12, 1, 1)
    assert stored.table()["return"].mean() == stored.summary["return"]["mean"]
    for row in stored.rows():
        assert stored.episode(row["episode"]).observations[-1, 0] == pytest.approx(row["info"]["obs:0"])
    assert len(frames(stored.replay(3, "a.gif"))) == stored.row(3)["length"] + 1
    assert stored.summary.videos[0]["path"].encode() in page_of(Path("run"))
    assert len(list(stored.export("npz", workers=0).iterdir())) == 12


def test_a_run_of_format_1_resumes_to_what_one_run_would_give():
    options = {"episodes": 20, "seed": 5, "record": "obs:/0", "success": 20, "best": 1}
    resumed = run("CartPole-v1", out="run", resume=True, **options)
    whole = run("CartPole-v1", **options)
    assert ledger(resumed) == ledger(whole) and resumed.videos == whole.videos


@pytest.mark.slow
def test_a_checkpoint_of_format_1_plays_and_trains_on():
    assert run("CartPole-v1", "trained", episodes=10)["return"]["mean"] > 100
    assert (
        "Trained for 12,288 steps"
        in cli("train", "CartPole-v1", "--steps=12000", "--out=trained", "--resume", "--workers=0").stdout
    )


def test_a_run_displays_in_a_notebook_with_its_video():
    card = rollcast.open("run")._repr_html_()
    assert "CartPole-v1" in card and "data:video/mp4;base64," in card and "<script" not in card


CASES = [{"name": "light", "env_args": {"g": 2.0}, "site": "moon"}, {"name": "heavy", "seed": 40, "episodes": 2}]


def test_a_run_with_cases_replays_and_resumes():
    stored, options = rollcast.open("cases"), {"cases": CASES, "max_steps": 9, "best": 1, "size": 32}
    assert [group["name"] for group in stored.summary["groups"]] == ["light", "heavy"]
    assert [stored.episode(row["episode"]).return_ for row in stored.rows()] == [row["return"] for row in stored.rows()]
    resumed = run("Pendulum-v1", out="cases", resume=True, episodes=5, **options)
    whole = run("Pendulum-v1", episodes=5, **options)
    assert sorted(row[1:] for row in ledger(resumed)) == sorted(row[1:] for row in ledger(whole))
    assert resumed.episodes == 7


def test_a_run_that_was_resumed_resumes_again():
    assert "resumed_by" in rollcast.open("resumed").description
    resumed = run("CartPole-v1", out="resumed", resume=True, steps=400, envs_per_worker=4)
    assert ledger(resumed) == ledger(run("CartPole-v1", steps=400))


def test_a_run_with_a_generation_replays_and_goes_on():
    stored = rollcast.open("generation", trust_code=True)
    assert [row["group"] for row in stored.rows()] == ["", "", *["generation-0000/0"] * 2, *["generation-0000/1"] * 2]
    assert stored.episode(5).actions.tolist() == [1] * 3
    with rollcast.Rollout(
        "toys:Counter", "constant_policy:Constant", out="generation", resume=True, workers=0
    ) as rollout:
        plain = list(rollout.episodes(2))
        (member,) = rollout.generation([rollcast.Individual({"action": 2})], 1)
    assert {episode.seed for episode in plain} == {row[1] for row in ledger(run("toys:Counter", episodes=4))[2:]}
    assert (member.number, member.group, member.seed) == (8, "generation-0001/0", stored.row(2)["seed"])


def test_a_run_whose_episodes_were_copies_gets_no_interval_when_it_is_resumed():
    resumed = run("toys:SeededOnce", "random", out="copies", resume=True, episodes=12)
    assert (
        "seem to be copies of each other" in resumed["warnings"][0] and resumed["return"]["intervals"]["mean"] is None
    )


def test_a_stored_run_keeps_the_rules_that_it_began_with():
    options = {"env_args": {"hard": "no"}, "episodes": 30}
    assert rollcast.verify("rules", workers=0, trust_code=True)["differing"] == []
    resumed = run("toys:Misread", out="rules", resume=True, **options)
    assert [(row["length"], row["success"]) for row in rows(resumed)] == [(5, row["seed"] % 2) for row in rows(resumed)]
    assert resumed.success_rates is None  # its first episodes do not say what happened before their last step
    assert {(row["length"], row["success"]) for row in rows(run("toys:Misread", **options))} == {(3, True)}


def as_begun_by_rules_1(folder):
    description = json.loads((Path(folder) / "run.json").read_text())
    del description["rules"]
    (Path(folder) / "run.json").write_text(json.dumps(description))


@pytest.mark.parametrize("engine", ["envpool", "gymnasium.vector"])
def test_a_stored_run_on_an_engine_keeps_its_step_limit(engine):
    options = {"max_steps": 300, "envs_per_worker": 2, "out": "a", "resume": True}
    run(f"{engine}:MountainCar-v0", episodes=2, **options)
    as_begun_by_rules_1("a")
    assert [row["length"] for row in rows(run(f"{engine}:MountainCar-v0", episodes=4, **options))] == [300] * 2 + [
        200
    ] * 2


def test_a_stored_run_that_misread_an_agents_space_is_not_resumed():
    from stable_baselines3 import PPO

    def shifted():
        space = gym.spaces.Discrete(3, start=-1)
        return gym.wrappers.TransformAction(gym.make("CartPole-v1"), abs, space)

    agent = PPO("MlpPolicy", shifted(), device="cpu")
    agent.policy.action_net.bias.data[0] = 100  # the library gives 0 for it, and ignores the start
    agent.save("agent.zip")
    run(shifted, "agent.zip", episodes=2, out="a")
    as_begun_by_rules_1("a")
    with pytest.raises(rollcast.InputError, match="misread the `start`"):
        run(shifted, "agent.zip", episodes=4, out="a", resume=True)


def test_replay_overwrites_no_file_that_is_named():
    Path("mine.mp4").write_text("mine")
    with pytest.raises(rollcast.InputError, match="exists"):
        rollcast.open("run").replay(3, "mine.mp4")
    assert Path("mine.mp4").read_text() == "mine"


def test_no_command_takes_a_url_for_a_local_path():
    stored, url = rollcast.open("run"), "s3://bucket/a"
    for use in (
        lambda: stored.replay(3, f"{url}.mp4"),
        lambda: stored.export("csv", url),
        lambda: rollcast.compare("run", "run", out=url),
    ):
        with pytest.raises(rollcast.InputError, match="is a URL"):
            use()
    assert not Path("s3:").exists()


LATER = ROOT / "tests/stored/format-1-e544a6b"
# What each of those folders was played with, besides `best=1` and `size=32`.
LATER_RUNS = {
    "cases": ("Pendulum-v1", "random", {"cases": "cases.csv", "max_steps": 9}),
    "varied": ("Pendulum-v1", "random", {"vary": {"g": (2.0, 12.0)}, "max_steps": 9}),
    "policies": ("toys:Succeeding", ["toys:by_step", "random"], {}),
    "agents": ("agent_toys:Relay", "random", {}),
    "branched": ("CartPole-v1", "random", {"success": 15}),
}


@pytest.fixture
def later_copies(monkeypatch):
    monkeypatch.chdir(shutil.copytree(LATER, "later"))


@pytest.mark.parametrize("name", LATER_RUNS)
def test_a_run_of_e544a6b_reads_replays_shows_and_resumes(name, later_copies):
    (env, policy, options), stored = LATER_RUNS[name], rollcast.open(name, trust_code=True)
    written = json.loads(Path(name, "summary.json").read_text())
    assert (stored.summary.episodes, stored.summary["return"]) == (len(rows(name)), written["return"])
    assert [stored.episode(row["episode"]).return_ for row in rows(name)] == [row["return"] for row in rows(name)]
    assert written["videos"][0]["path"].encode() in page_of(Path(name))
    before = ledger(name)
    resumed = run(env, policy, out=name, resume=True, episodes=10, best=1, size=32, **options)
    assert ledger(resumed)[: len(before)] == before
    assert sorted(row[1:] for row in ledger(resumed)) == sorted(
        row[1:] for row in ledger(run(env, policy, episodes=10, **options))
    )


def test_kept_observations_of_e544a6b_open(later_copies):
    stored = rollcast.open("observations", trust_code=True)
    for row in stored.rows():
        assert stored.episode(row["episode"]).observations[:, 2].tolist() == list(range(row["length"] + 1))


def test_a_branch_of_e544a6b_is_on_the_page(later_copies):
    assert b"branches/episode-1-random/video.mp4" in page_of(Path("branched"))


@pytest.mark.slow
def test_a_training_run_of_e544a6b_plays_and_trains_on_after_its_evaluations(later_copies):
    assert run("CartPole-v1", "trained", episodes=10)["return"]["mean"] > 100
    cli("train", "CartPole-v1", "--steps=6144", "--out=trained", "--resume", "--workers=0", "--best=0")
    assert [stage["steps"] for stage in rollcast.open("trained").summary["evaluations"]][:2] == [2048, 4096]


def test_a_replay_in_another_format_has_the_simulators_own_pixels_and_speed():
    (row,) = rows(run("FrozenLake-v1", episodes=1, max_steps=2, best=1, out="mp4"))
    env = gym.make("FrozenLake-v1", render_mode="rgb_array")
    env.reset(seed=row["seed"])
    first = min(rollcast.open("mp4").replay(0, "a.frames").iterdir())
    assert (iio.imread(first) == env.render()).all()
    run("FrozenLake-v1", episodes=1, max_steps=2, best=1, video_format="png", out="png")
    assert iio.immeta(rollcast.open("png").replay(0, "a.mp4"), plugin="pyav")["fps"] == env.metadata["render_fps"]


def test_an_environment_whose_file_has_moved_is_asked_for():
    Path("mine.py").write_text("from toys import Counter")
    stored = rollcast.open(run("mine.py:Counter", episodes=1).folder)
    Path("mine.py").rename("moved.py")
    with pytest.raises(rollcast.InputError, match="has moved, give --env"):
        stored.episode(0)
