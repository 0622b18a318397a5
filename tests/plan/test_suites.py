"""Suites: a user's own file, and Atari-100k. Meta-World's are in tests/simulators/."""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import vla_eval.api
from helpers import cli, ledger, rows, run
from servers import openpi_server
from toys import Counter
from vla_eval.model_servers.predict import PredictModelServer

import rollcast
from rollcast import plugins
from rollcast.plan.suite_files import FOLDER, find_suite
from rollcast.tools.suite_starts import write_starts

SIMULATOR = """
import os
import gymnasium as gym
import numpy as np

class Table(gym.Env):
    observation_space, action_space = gym.spaces.Box(-99, 99, (2,), np.float64), gym.spaces.Discrete(2)

    def __init__(self, task, goals, render_mode=None):
        if os.environ.get("ABSENT"):
            import tabletop
        self.task, self.goals = task, goals

    def reset(self, *, seed=None, options=None):
        self.start = options["start"]
        return np.array([self.task, self.goals], float), {"start_state": [float(os.environ.get("MOVED", 0))]}

    def step(self, action):
        return np.zeros(2), self.goals + self.start, False, False, {"success": self.start < self.task}

    def render(self):
        return np.full((8, 8, 3), int(os.environ.get("LIGHT", 100)), np.uint8)
"""
SUITE = """
protocol:
  name: Tabletop
  source: Its paper.
  install: pip install tabletop==1.0
  most_episodes: 4
  settings: {observe: {image: render}}
env: table.py:Table
env_args: {goals: "{seed}"}
options: {start: "{index}"}
episodes: 4
max_steps: 3
cases:
  - {name: push, env_args: {task: 1}}
  - {name: lift, env_args: {task: 3}}
"""


@pytest.fixture
def suite():
    Path("own").mkdir()
    Path("own/table.py").write_text(SIMULATOR)
    Path("own/tabletop.yaml").write_text(SUITE)
    write_starts("suite:own/tabletop.yaml")
    return "suite:own/tabletop.yaml"


def test_a_file_plays_its_protocol_with_no_flag(suite):
    summary = run(suite, seed=7)
    assert summary.protocol == {"name": "Tabletop", "source": "Its paper.", "deviations": []}
    assert [(each["name"], each["success_rate"]) for each in summary.groups] == [("push", 0.25), ("lift", 0.75)]
    assert {(row["index"], row["return"]) for row in rows(summary)} == {(n, 3 * (7 + n)) for n in range(4)}
    assert "<b>Tabletop</b>, with no deviation" in Path(summary.folder, "index.html").read_text()
    assert not rollcast.verify(summary.folder, workers=0).differing


def test_shared_settings_are_read_as_those_of_any_cases_file(suite):
    typed = SUITE.replace("max_steps: 3", "Max steps: '3'").replace("name: Tabletop", "name:")
    Path("own/tabletop.yaml").write_text(typed)
    summary = run(suite, max_steps=2)
    assert (summary.protocol["name"], summary["length"]["mean"]) == ("tabletop", 2)
    assert summary.protocol["deviations"] == ["--max-steps is 2, and 3 in the protocol."]


def test_a_new_case_may_take_the_seed_and_is_named_as_unchecked(suite):
    Path("own/tabletop.yaml").write_text(SUITE + "  - {name: new, env_args: {task: {seed}}}")
    summary = run(suite, seed=2)
    assert summary.groups[2]["success_rate"] == 0.5
    assert summary.protocol["deviations"] == ["This simulator has no fingerprint to be held to in new."]


def test_every_deviation_is_named_and_a_resume_can_mend_one(suite):
    flags = "--case=lift", "--max-steps=2", "--env-arg=goals=5", "--workers=0", "--best=0", "--out=run"
    assert "Protocol Tabletop, with 4 deviation(s)" in cli("run", suite, *flags, "--episodes=2").stdout
    assert rollcast.open("run").summary.protocol["deviations"] == [
        "It plays 1 of the 2 cases: lift.",
        "It has 2 episode(s) of each case, and the protocol 4.",
        "--max-steps is 2, and 3 in the protocol.",
        "--env-arg goals is 5, and 0 in the protocol.",
    ]
    resumed = run(suite, case="lift", max_steps=2, env_args={"goals": 5}, out="run", resume=True, episodes=4)
    assert len(resumed.protocol["deviations"]) == 3


def test_each_kind_of_server_gets_its_own_requests_and_chunks(suite):
    class Server(PredictModelServer):
        def predict(self, obs, ctx):
            seen.add(("vla-eval", obs["for"]))
            return {"actions": np.array([0])}

    def infer(request):
        seen.add(("openpi", request["for"]))
        return {"actions": np.zeros(3, int)}

    Path("own/asking.py").write_text(
        "def plain(observation, case): return {'for': case['name']}\n"
        "def greeted(observation, case, metadata): return {'for': metadata['model_server']}\n"
    )
    servers = "servers: {openpi: {request: 'asking.py:plain', chunk: 2}, vla-eval: {request: 'asking.py:greeted'}}"
    Path("own/tabletop.yaml").write_text(SUITE.replace("  most_episodes", f"  {servers}\n  most_episodes"))
    seen = set()
    with openpi_server(infer) as url, vla_eval.api.serve_background(Server(), host="127.0.0.1") as other:
        summaries = run(suite, url), run(suite, other.url), run(suite, url, policy_args={"chunk": 3})
        failed = next(row for row in rows(summaries[0]) if not row["success"])
        branched = rollcast.branch(summaries[0].folder, failed["episode"], tries=1, workers=0)
    assert {point["errors"] for point in branched.points} == {0}  # the server takes only the suite's requests
    assert seen == {("openpi", "push"), ("openpi", "lift"), ("vla-eval", "Server")}
    assert [{row["requests"] for row in rows(each)} for each in summaries] == [{2}, {3}, {1}]
    deviation = "--policy-arg chunk is 3, and 2 in the protocol."
    assert [each.protocol["deviations"] for each in summaries] == [[], [], [deviation]]


def test_another_opponent_is_a_deviation():
    Path("judges.py").write_text("def calm(observation): return [0, 0]")
    settings = "{policy_for: {judge: 'judges.py:calm'}}"
    Path("relay.yaml").write_text(
        f"{{protocol: {{settings: {settings}}}, env: 'agent_toys:Relay', episodes: 1, cases: [{{name: a}}]}}"
    )
    assert run("suite:relay.yaml").protocol["deviations"] == []
    (deviation,) = run("suite:relay.yaml", policy_for={"judge": "random"}).protocol["deviations"]
    assert deviation.startswith('--policy-for judge is "random"')


def test_a_black_screen_differs_from_every_atari_games():
    suite = find_suite("suite:atari-100k")
    for case, start in suite.stored_starts().items():
        assert suite.compare_starts({case: start}, False) == []
        assert suite.compare_starts({case: start | {"images": [0] * len(start["images"])}}, False), case


def test_other_states_are_refused_and_other_images_are_a_deviation(suite, monkeypatch):
    monkeypatch.setenv("MOVED", "1e-6")
    monkeypatch.setenv("LIGHT", "102")
    assert run(suite, out="usual").protocol["deviations"] == []
    monkeypatch.setenv("LIGHT", "80")
    assert run(suite).protocol["deviations"] == [
        "This simulator's first images differ from the protocol's in push, lift."
    ]
    monkeypatch.setenv("MOVED", "0.01")
    with pytest.raises(rollcast.InputError, match=r"(?s)start states differ.*tabletop==1\.0.*--allow-changes"):
        run(suite, out="refused")
    assert not Path("refused").exists()
    assert "start states differ" in run(suite, allow_changes=True, out="moved").protocol["deviations"][0]
    assert "in B, this simulator's start states differ" in rollcast.compare("usual", "moved", videos=0).differences[0]
    monkeypatch.setenv("ABSENT", "1")
    with pytest.raises(rollcast.InputError, match=r"pip install tabletop==1\.0"):
        run(suite)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": 5}, "4 starts for each case"),
        ({"case": "lfit"}, "Did you mean .?lift"),
        ({"cases": [{"name": "a"}]}, "has its own cases"),
        ({"env_args": {"task": 2}}, "Each case sets task"),
    ],
)
def test_what_a_suite_cannot_play_is_refused(suite, options, message):
    with pytest.raises(rollcast.InputError, match=message):
        run(suite, **options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cases: [{name: a}]", "must name its environment"),
        ("{protocol: {nmae: x}, env: CartPole-v1, cases: [{name: a}]}", "no key 'nmae'. Did you mean name"),
        ("{protocol: {settings: {bets: 1}}, env: CartPole-v1, cases: [{name: a}]}", "no key 'bets'"),
        ("{protocol: {settings: {max_steps: 2}}, max_steps: 3, env: CartPole-v1, cases: [{name: a}]}", "one place"),
        ("{protocol: {servers: {openai: {}}}, env: CartPole-v1, cases: [{name: a}]}", "Did you mean openpi"),
        ("{Protocl: {name: x}, env: CartPole-v1, cases: [{name: a}]}", "Did you mean protocol"),
        ("{success_when: end, env: CartPole-v1, cases: [{name: a}]}", "move success_when into `protocol`"),
        ("{protocol: {settings: {workers: 0}}, env: CartPole-v1, cases: [{name: a}]}", "workers is for each run"),
        ("cases: []", "no case"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(text, message):
    Path("bad.yaml").write_text(text)
    with pytest.raises(rollcast.InputError, match=f"bad.yaml: .*{message}"):
        run("suite:bad.yaml")


def test_a_suite_that_is_unknown_or_not_installed_says_what_to_do():
    with pytest.raises(rollcast.InputError, match=r"Did you mean .?metaworld-mt10"):
        run("suite:metaworld-mt1O")
    for python in (None, sys.executable):
        with pytest.raises(rollcast.InputError, match="pip install metaworld=="):
            run("suite:metaworld-mt10", python=python)


def test_chosen_cases_play_the_episodes_that_they_have_among_all():
    cases = [{"episodes": 2}, {"name": "b", "episodes": 3}, {"episodes": 4}]
    whole, chosen = run(Counter, cases=cases), run(Counter, cases=cases, case=["case-3", "b"])
    assert {row[1:] for row in ledger(chosen)} == {
        own[1:] for own, row in zip(ledger(whole), rows(whole), strict=True) if row["group"] != "case-1"
    }
    with pytest.raises(rollcast.InputError, match="--case does nothing without --cases"):
        run(Counter, case="b")


def test_each_built_in_case_has_its_fingerprint():
    suites = [find_suite(f"suite:{path.stem}") for path in sorted(FOLDER.glob("*.yaml"))]
    assert [len(each.stored_starts()) for each in suites] == [26, 10, 10, 10, 10, 10, 50]
    assert all(list(each.stored_starts()) == [case["name"] for case in each.cases["cases"]] for each in suites)


def by_the_screen(observation):
    return 1 + int(observation.sum()) % 3


@pytest.mark.slow
def test_atari_scores_are_a_plain_loops_and_are_normalised():
    import ale_py

    gym.register_envs(ale_py)
    summary = run("suite:atari-100k", by_the_screen, case=["Breakout", "Qbert"], episodes=2, workers=2)
    scores = {"Breakout": [], "Qbert": []}
    for row in rows(summary):
        env = gym.make(f"ALE/{row['group']}-v5", frameskip=1, repeat_action_probability=0)
        env = gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env), 4, padding_type="zero")
        observation, rewards, ends = env.reset(seed=row["seed"])[0], [], [False]
        while not any(ends):
            observation, reward, *ends, _ = env.step(by_the_screen(observation))
            rewards.append(reward)
        assert (row["return"], row["length"]) == (sum(rewards), len(rewards))
        scores[row["group"]].append(sum(rewards))
    expected = [(np.mean(scores["Breakout"]) - 1.7) / 28.8, (np.mean(scores["Qbert"]) - 163.9) / 13291.1]
    assert list(summary.normalised["cases"].values()) == pytest.approx(expected)
    assert summary.normalised["mean"] == pytest.approx(np.mean(expected)) and len(summary.protocol["deviations"]) == 2


def test_a_plug_in_gives_a_suite_a_name(suite, monkeypatch):
    Path("site/tables-1.0.dist-info").mkdir(parents=True)
    Path("site/tables-1.0.dist-info/METADATA").write_text("Name: tables\nVersion: 1.0\n")
    Path("site/tables-1.0.dist-info/entry_points.txt").write_text("[rollcast.suites]\ntabletop = own_tables:path\n")
    Path("site/own_tables.py").write_text(f"def path(): return {str(Path('own/tabletop.yaml').absolute())!r}")
    monkeypatch.syspath_prepend("site")
    plugins._installed.cache_clear()
    try:
        assert ledger(run("suite:tabletop")) == ledger(run(suite))
    finally:
        plugins._installed.cache_clear()
