import asyncio
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from agent_toys import Relay, head_for_the_first, plain_episode
from gymnasium import spaces
from helpers import ROOT, cli, cli_json, collect, ledger, rows, run, video_frames
from mpe2 import simple_spread_v4, simple_tag_v4
from pettingzoo import ParallelEnv

import rollcast

TOYS = ROOT / "tests/support/agent_toys.py"
CHASE = ROOT / "examples/chase.py"
chase = runpy.run_path(str(CHASE))["chase"]


def by_time(observation):
    if isinstance(observation, dict):
        return np.full(2, observation["time"][0] / 16, np.float32)
    return int(observation[1] + observation[2]) % 5 + 1


class Constant:
    """Uses its weight as the action, and returns parts of its context as extras."""

    built = []

    def __init__(self, observation_space, action_space):
        self.shape, self.weight = action_space.shape, 1
        self.built.append(action_space)

    def set_weights(self, weights):
        self.weight = weights

    def act(self, observations, context):
        rows = len(context.active)
        extras = {"first": context.first.copy(), "name": np.array(context.agents), "rows": np.full(rows, rows)}
        return rollcast.Decision(np.full((rows, *self.shape), self.weight), extras)


@pytest.mark.parametrize(
    "workers", [0, pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("task", [simple_spread_v4, simple_tag_v4], ids=["spread", "tag"])
def test_mpe_equals_a_plain_loop(task, workers):
    def act(agent, observation):
        return (chase if "adversary" in agent else head_for_the_first)(observation)

    policy_for = {"adversary_*": f"{CHASE}:chase"} if task is simple_tag_v4 else {}
    name = task.__name__.replace(".", ":")
    summary = run(name, f"{TOYS}:head_for_the_first", policy_for=policy_for, episodes=20, workers=workers)
    for row in rows(summary):
        steps, length = plain_episode(task.parallel_env(), row["seed"], act)
        returns = {agent: sum(step[2] for step in own) for agent, own in steps.items()}
        assert (row["returns"], row["length"], row["truncated"], row["terminated"]) == (returns, length, True, False)
        assert row["return"] == pytest.approx(sum(returns.values()), abs=1e-9)
    assert summary.warnings == [] and len({row["returns"]["agent_0"] for row in rows(summary)}) > 3
    assert {each["name"]: each["mean"] for each in summary["agents"]} == pytest.approx(
        {agent: np.mean([row["returns"][agent] for row in rows(summary)]) for agent in returns}
    )


def test_agents_with_other_spaces_leave_and_join_and_a_learner_gets_each_ones_steps():
    episodes, rollout = collect(Relay, by_time, count=20, envs_per_worker=3)
    for episode in (*episodes, rollcast.open(rollout.folder, Relay).episode(7)):
        steps, length = plain_episode(Relay(), episode.seed, lambda agent, seen: by_time(seen))
        assert (episode.length, episode.terminated, list(episode.agents)) == (length, True, Relay.possible_agents)
        for agent, own in episode.agents.items():
            start, stop = Relay.JOINS[agent], 3 if agent == "runner_0" else length
            assert own.mask.tolist() == [start <= time < stop for time in range(length)]
            assert np.flatnonzero(own.terminated).tolist() == [stop - 1] and not own.truncated.any()
            arrays = own.observations, own.actions, own.rewards, own.next_observations
            for found, expected in zip(arrays, zip(*steps[agent], strict=True), strict=True):
                if isinstance(found, dict):
                    found, expected = found["time"], [each["time"] for each in expected]
                assert found[own.mask].tolist() == np.array(expected).tolist()
            assert not own.rewards[~own.mask].any()


def test_fragments_have_masks_and_a_step_limit_truncates_those_who_are_left():
    with rollcast.Rollout(Relay, by_time, workers=0, best=0, max_steps=4) as rollout:
        (fragment,) = rollout.fragments(8, 2, count=1)
    first, judge = fragment.agents["runner_0"], fragment.agents["judge"]
    assert (first.mask[:, 1].tolist(), judge.mask[:, 1].tolist()) == ([1, 1, 1, 0] * 2, [0, 1, 1, 1] * 2)
    assert (first.terminated[:, 0].tolist(), judge.truncated[:, 0].tolist()) == ([0, 0, 1, 0] * 2, [0, 0, 0, 1] * 2)
    assert not first.truncated.any() and judge.next_observations["time"][:, 0, 0].tolist() == [1, 2, 3, 4] * 2
    assert fragment.rewards == pytest.approx(sum(own.rewards for own in fragment.agents.values()))


def test_a_class_is_built_once_for_each_pair_of_spaces_and_gets_its_agents_as_one_batch():
    Constant.built.clear()
    episodes, _ = collect(Relay, Constant, count=4, envs_per_worker=4)
    assert len(Constant.built) == 2
    for agent, own in episodes[0].agents.items():
        assert set(own.extras["name"]) == {agent} and set(own.extras["rows"]) == {4 if agent == "judge" else 8}
        assert np.flatnonzero(own.extras["first"]).tolist() == [Relay.JOINS[agent]]


def test_each_agent_has_its_own_copy_of_an_object_its_info_and_its_randomness():
    class Counting:
        calls = 0

        def act(self, observation, *, info):
            assert info["time"] == observation[1]
            self.calls += 1
            return min(5, self.calls)

    episodes, _ = collect(Relay, Counting(), policy_for={"judge": "random"}, count=8)
    for episode in episodes:
        for own in (episode.agents["runner_0"], episode.agents["runner_1"]):
            assert own.actions[own.mask][:3].tolist() == [1, 2, 3]
    one, other = (collect(simple_spread_v4.parallel_env, count=2, envs_per_worker=width)[0][1] for width in (1, 2))
    assert one.actions["agent_0"].tolist() == other.actions["agent_0"].tolist() != other.actions["agent_1"].tolist()


def test_a_function_that_fails_for_one_agent_costs_only_that_episode():
    class Counting:
        def __init__(self, fails=False):
            self.calls, self.fails = 0, fails

        def __call__(self, observation):
            self.calls += 1
            if isinstance(observation, dict):
                return np.full(2, self.calls / 16)
            if self.fails and observation[0] % 3 == 0 and observation[1] == 4:
                raise ValueError("broken")
            return min(5, self.calls)

    found = [ledger(run(Relay, Counting(), policy_for={"runner_1": Counting(fails)}, episodes=24)) for fails in (0, 1)]
    assert [row for row in found[1] if row[-1]] == [row for row in found[0] if row[1] % 9973 % 3]
    assert not all(row[-1] for row in found[1])


def test_each_policys_weights_are_set_apart_and_one_that_is_left_out_keeps_its_own():
    class Learner:
        def learn(self, episode):
            return {"judge": 0.25}

    def actions(episode):
        return {agent: own.actions[own.mask].ravel()[0] for agent, own in episode.agents.items()}

    async def play():
        options = {"policy_for": {"judge": Constant, "runner_1": by_time}, "workers": 0, "best": 0, "max_lag": 0}
        async with rollcast.Rollout(Relay, Constant, **options) as rollout:
            for weights in ({"*": 3}, {"judge": 0.5}):
                rollout.set_weights(weights)
            seen = [actions(episode) async for episode in rollout.episodes(1)]
            await rollout.feed_learner(rollout.episodes(1), Learner)
            seen += [actions(episode) async for episode in rollout.episodes(1)]
            for bad in (3, {"runner_1": 1}):
                with pytest.raises(rollcast.InputError, match=r"\{'\*': weights, 'judge': weights\}"):
                    rollout.set_weights(bad)
            return seen

    assert asyncio.run(play()) == [{"runner_0": 3, "judge": weight, "runner_1": 4} for weight in (0.5, 0.25)]


def test_rankings_success_and_comparisons_go_by_the_team():
    whole, runners = (run(Relay, by_time, episodes=12, best=1, **options) for options in ({}, {"team": "runner_*"}))
    for both, own in zip(rows(whole), rows(runners), strict=True):
        assert (
            own["returns"] == both["returns"] and own["success"] and both["success"] == (both["seed"] % 9973 % 2 == 0)
        )
        assert own["return"] == pytest.approx(both["return"] - both["returns"]["judge"])
    assert runners.videos[0]["return"] == max(row["return"] for row in rows(runners))
    colours = video_frames(runners, runners.videos[0]).mean(axis=(1, 2, 3))
    assert colours == pytest.approx(20 * np.arange(runners.videos[0]["length"] + 1) + 20, abs=4)
    ranked = run(Relay, episodes=12, rank_by="returns/judge")
    assert [row["score"] for row in rows(ranked)] == [row["returns"]["judge"] for row in rows(ranked)]
    with pytest.raises(rollcast.InputError, match="Say whose to compare with --team"):
        rollcast.compare(whole.folder, runners.folder, videos=0)
    comparison = rollcast.compare(whole.folder, ranked.folder, videos=0, team="judge", out="teams")
    assert "the returns are those of judge" in Path("teams/index.html").read_text()
    means = [np.mean([row["returns"]["judge"] for row in rows(each)]) for each in (whole, ranked)]
    assert (comparison.success, comparison.team, list(comparison.means.values())) == (
        None,
        ["judge"],
        pytest.approx(means),
    )


@pytest.mark.slow
def test_the_command_line_resumes_branches_and_verifies(tmp_path):
    options = ["mpe2:simple_tag_v4", "--policy-for", f"adversary_*={CHASE}:chase", "--team", "adversary_*"]
    options += ["--policy", f"{TOYS}:head_for_the_first", "--workers", 0, "--best", 0, "--out", tmp_path / "run"]
    assert "In the team" in cli("run", *options, "--episodes", 3).stdout
    assert "and chase.py:chase for adversary_*" in (tmp_path / "run/index.html").read_text()
    cli_json("run", *options, "--episodes", 6, "--resume")
    found = [json.loads(line) for line in cli("episodes", tmp_path / "run", "--json").stdout.splitlines()]
    assert [row["return"] for row in found] == [3 * row["returns"]["adversary_0"] for row in found] and len(found) == 6
    with pytest.raises(rollcast.InputError, match="--policy-for was"):
        run("mpe2:simple_tag_v4", team="adversary_*", out=tmp_path / "run", resume=True)
    assert rollcast.verify(tmp_path / "run", workers=0)["differing"] == []
    best = max(found, key=lambda row: row["return"])
    points = rollcast.branch(tmp_path / "run", best["episode"], points=2, tries=1, workers=0)["points"]
    assert {point["return"] for point in points} == {best["return"]} != {0}


def test_a_turn_based_environment_is_converted_where_pettingzoo_allows_it():
    assert ledger(run(simple_spread_v4.env, episodes=3)) == ledger(run(simple_spread_v4.parallel_env, episodes=3))
    with pytest.raises(rollcast.InputError, match="turn-based"):
        run("pettingzoo.classic.tictactoe.tictactoe:env")


@pytest.mark.parametrize(
    ("env", "options", "words"),
    [
        (Relay, {"policy_for": {"walker_*": "random"}}, "names no agent. The agents are runner_0, judge"),
        (Relay, {"policy_for": {"r*": "random", "runner_1": "random"}}, "All agents that match runner_1"),
        (Relay, {"team": "walker"}, "--team walker names no agent"),
        (Relay, {"policy_for": ["judge"]}, "takes AGENT=SPEC"),
        (Relay, {"policy_for": {"judge": "missing.py:policy"}}, "In --policy-for judge"),
        (Relay, {"policy": lambda observation: 1}, r"Box\(-1.0, 1.0, \(2,\)"),
        (Relay, {"latency": 1}, "one agent"),
        (Relay, {"wrappers": ["FlattenObservation"]}, "PettingZoo ParallelEnv"),
        ("CartPole-v1", {"policy_for": {"a": "random"}}, "has one agent"),
        ("CartPole-v1", {"team": "a"}, "has one agent"),
    ],
)
def test_bad_input(env, options, words):
    with pytest.raises(rollcast.InputError, match=words):
        run(env, **options)


def test_a_team_has_not_succeeded_where_only_some_of_its_agents_say_so():
    class OnlyWinners(Relay):
        def step(self, actions):
            *results, infos = super().step(actions)
            return *results, {agent: info for agent, info in infos.items() if info["is_success"]}

    assert all(row["success"] == (row["seed"] % 9973 % 2 == 0) for row in rows(run(OnlyWinners, episodes=12)))


def test_the_success_of_an_agent_that_has_left_outlasts_blank_steps():
    class KeepsTheDead(Relay):
        """As SuperSuit's black_death does."""

        def step(self, actions):
            observations, *rest, infos = super().step(actions)
            if self.time > 3:
                observations["runner_0"], infos["runner_0"] = np.zeros(3, np.float32), {}
            return observations, *rest, infos

    found = rows(run(KeepsTheDead, episodes=20))
    assert [row["success"] for row in found] == [row["seed"] % 9973 % 2 == 0 for row in found]


class Board(ParallelEnv):
    """Tuples in and out. `a` bumps at step 1, and `b` leaves after step 2 with no observation."""

    possible_agents, metadata = ["a", "b"], {}

    def observation_space(self, agent):
        return spaces.Tuple([spaces.Discrete(9)] * 2)

    def action_space(self, agent):
        return spaces.MultiDiscrete([3, 3])

    def reset(self, seed=None, options=None):
        self.agents, self.t = ["a", "b"], 0
        return dict.fromkeys(self.agents, (0, seed % 3)), None

    def step(self, actions):
        self.t += 1
        rewards = {agent: np.arange(9.0).reshape(3, 3)[action].sum() for agent, action in actions.items()}
        ends = {agent: self.t == (4 if agent == "a" else 2) for agent in self.agents}
        seen = {agent: None if ends[agent] else (self.t, 0) for agent in self.agents}
        self.agents = [agent for agent in self.agents if not ends[agent]]
        return seen, rewards, ends, dict.fromkeys(ends, False), {"a": {"bumped": True}} if self.t == 1 else {}


def test_each_agent_gets_and_gives_what_it_would_in_a_plain_loop():
    def act(observation, info):
        return 2 * info.get("bumped", 0), int(str(observation) == "(1, 0)")

    assert [row["returns"] for row in rows(run(Board, act, episodes=3))] == [{"a": 7, "b": 1}] * 3


def test_an_agents_policy_keeps_its_state_in_order():
    class Alternating:
        episodes = 0

        def reset(self):
            self.episodes += 1

        def __call__(self, observation):
            return np.full(2, self.episodes % 2, np.float32)

    summary = run(Relay, by_time, episodes=4, policy_for={"judge": Alternating()}, in_order=True)
    judged = [run(Relay, by_time, episodes=4, policy_for={"judge": lambda _, n=n: np.full(2, n)}) for n in (1, 0)]
    assert ledger(summary) == [ledger(judged[episode % 2])[episode] for episode in range(4)]
