import shutil
from pathlib import Path

import gymnasium.envs.mujoco
import numpy as np
import pytest
from agent_toys import Relay
from helpers import cli, cli_json, frames, rows, run
from toys import Counter

import rollcast

ENV = """import gymnasium
def make():
    env = gymnasium.make("CartPole-v1", render_mode="rgb_array")
    return gymnasium.wrappers.TransformReward(env, lambda reward: {} * reward)
"""


def plain_best(folders, top, group=""):
    found = [
        (folder, row["episode"], row["return"]) for folder in folders for row in rows(folder) if row["group"] == group
    ]
    return sorted(found, key=lambda each: -each[2])[:top]


def by_task(episodes):
    found = {}
    for each in episodes:
        found.setdefault(each["task"], []).append((each["run"], each["episode"], each["return"]))
    return found


def folders_by_task(top):
    return sorted(
        sorted({folder for folder, _, _ in each}) for each in by_task(rollcast.open_all(top).best(9)).values()
    )


def test_only_comparable_returns_are_ranked_together():
    run("CartPole-v1", episodes=30, out="team/a")
    run("CartPole-v1", episodes=30, seed=1, max_steps=500, wrappers=["FlattenObservation"], out="team/deep/b")
    run("CartPole-v1", episodes=30, max_steps=15, out="team/short")
    run("CartPole-v1", episodes=30, env_args={"sutton_barto_reward": True}, out="team/other-reward")
    run("CartPole-v1", episodes=30, cases=[{"name": "x"}, {"name": "y"}], out="team/cases")
    shutil.copytree("team/a", "team/a-copy")
    runs = rollcast.open_all("team")
    assert by_task(runs.best(4)) == {
        "CartPole-v1, step limit=500": plain_best(["team/a", "team/deep/b"], 4),
        "CartPole-v1, step limit=15": plain_best(["team/short"], 4),
        "CartPole-v1, step limit=500, sutton_barto_reward=true": plain_best(["team/other-reward"], 4),
        "CartPole-v1, x": plain_best(["team/cases"], 4, "x"),
        "CartPole-v1, y": plain_best(["team/cases"], 4, "y"),
    }
    table = runs.table()
    assert len(table) == 180
    assert by_task(table[table["rank"] <= 4].sort_values("rank").to_dict("records")) == by_task(runs.best(4))


def test_any_argument_sets_a_task_apart_whatever_its_name_or_type():
    def make(engine, goal):
        return Counter()

    for name, engine, goal in (("a", 1, 1), ("b", 2, 1), ("c", 1, 2), ("d", 1, 1)):
        run(make, episodes=2, env_args={"engine": engine, "goal": np.full(2, goal)}, out=f"team/{name}")
    assert folders_by_task("team") == [["team/a", "team/d"], ["team/b"], ["team/c"]]


def test_a_team_is_ranked_only_against_the_same_other_agents():
    Path("judges.py").write_text("def low(observation): return [0, 0]\ndef high(observation): return [1, 1]")
    for name, judge in (("a", "low"), ("b", "high"), ("c", "low")):
        run(Relay, episodes=2, team="runner_*", policy_for={"judge": f"judges.py:{judge}"}, out=f"team/{name}")
    assert folders_by_task("team") == [["team/a", "team/c"], ["team/b"]]


def test_a_file_in_two_folders_is_one_environment_until_it_is_edited():
    for name, factor in (("ann", 1), ("bob", 1), ("cy", 100)):
        Path(name).mkdir()
        Path(name, "pole.py").write_text(ENV.format(factor))
        run(f"{name}/pole.py:make", episodes=5, seed=len(name) + ord(name[0]), out=f"team/{name}")
    assert folders_by_task("team") == [["team/ann", "team/bob"], ["team/cy"]]


@pytest.mark.slow
def test_videos_are_copied_or_rendered_and_what_cannot_be_is_named(as_another_user):
    Path("pole.py").write_text(ENV.format(1))
    stored = run("CartPole-v1", episodes=20, best=1, size=60, out="team/a")
    with as_another_user():
        run("pole.py:make", episodes=5, out="team/sent")
    run("CartPole-v1", episodes=5, seed=3, out="team/broken")
    Path("team/broken/episodes.sqlite").write_bytes(b"cut off")
    done = cli("best", "team", "--top=2", "--out=top")
    assert "team/broken is left out" in done.stderr
    assert "--trust-code" in done.stderr
    assert "team/broken" in Path("top/index.html").read_text()
    first, second, *sent = cli_json("best", "team", "--top=2", "--out=top")
    assert Path("top", first["video"]).read_bytes() == Path("team/a", stored.videos[0]["path"]).read_bytes()
    assert len(frames(Path("top", second["video"]))) == second["length"] + 1
    assert [each["video"] for each in sent] == [None, None]
    trusted = cli_json("best", "team", "--top=1", "--out=top", "--trust-code")
    assert sorted(path.relative_to("top").as_posix() for path in Path("top").rglob("*.mp4")) == [
        each["video"] for each in trusted
    ]


def test_bad_input_is_refused_and_nothing_is_overwritten():
    run("CartPole-v1", episodes=2, out="team/a")
    for use, message in (
        (lambda: rollcast.open_all("absent"), "holds no run"),
        (lambda: rollcast.open_all(["team"]), "argument of its own"),
        (lambda: rollcast.open_all("team").best(0), "--top"),
        (lambda: rollcast.open_all("team").write_best("team/a"), "holds other files"),
    ):
        with pytest.raises(rollcast.InputError, match=message):
            use()


REGISTERING = """import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv
SCALE, BONUS = {}
class Pole(CartPoleEnv):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward * SCALE + BONUS, *rest
gymnasium.register("Mine-v0", entry_point=Pole)
"""


def test_one_id_with_other_constants_is_another_task_and_a_damaged_description_stops_nothing(monkeypatch):
    for name, constants in (("a", (1, 10)), ("b", (10, 1))):
        Path(name).mkdir()
        Path(name, "mine.py").write_text(REGISTERING.format(constants))
        monkeypatch.setenv("PYTHONPATH", str(Path(name).absolute()))
        cli("run", "mine:Mine-v0", "--episodes=2", "--best=0", "--workers=0", f"--out=team/{name}")
    damaged = shutil.copytree("team/a", Path("team/damaged")) / "run.json"
    damaged.write_text(damaged.read_text().replace('"started"', '"begun"'))
    runs = rollcast.open_all("team")
    assert len(by_task(runs.best())) == 2
    assert list(runs.skipped) == ["team/damaged"]


def test_a_value_that_is_named_as_a_column_of_the_table_keeps_its_own():
    run(Counter, episodes=1, cases=[{"name": "a", "task": 3, "rank": 7}], out="team/a")
    (row,) = rollcast.open_all("team").table().to_dict("records")
    assert (row["values/task"], row["values/rank"], row["rank"], row["case"]) == (3, 7, 1, "a")


def test_an_edited_file_whose_path_holds_the_environments_id_sets_a_task_apart():
    model = Path(gymnasium.envs.mujoco.__file__).with_name("assets") / "inverted_pendulum.xml"
    path = Path("InvertedPendulum-v5.xml").absolute()
    for gravity in ("-9.81", "-1"):
        path.write_text(model.read_text().replace("-9.81", gravity))
        run("InvertedPendulum-v5", episodes=1, env_args={"xml_file": str(path)}, out=f"team/{gravity}")
    assert folders_by_task("team") == [["team/-1"], ["team/-9.81"]]


def test_an_environment_that_was_one_of_several_is_the_same_task():
    run("CartPole-v1", episodes=5, out="team/a")
    run(["CartPole-v1", "Acrobot-v1"], episodes=5, seed=1, out="team/b")
    assert folders_by_task("team") == [["team/a", "team/b"], ["team/b"]]
