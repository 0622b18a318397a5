import json
from pathlib import Path

import numpy as np
import pytest
from helpers import TOYS, cli, cli_json, frames, rows, run
from scipy import stats
from toys import Counter, colour_for, length_for

import rollcast
from rollcast.report.pages import page_of


def test_paired_runs_give_the_difference_and_the_worst_changes_side_by_side():
    run(Counter, lambda observation: 1, episodes=40, out="a")
    run(Counter, "random", episodes=45, out="b")
    a, b = (np.array([row["return"] for row in rows(folder)[:40]]) for folder in "ab")
    found = cli_json("compare", "a", "b", "--out", "c", "--videos", 1, "--env", f"{TOYS}:Counter")
    assert list(found["difference"].values()) == pytest.approx(
        [(b - a).mean(), *stats.ttest_rel(b, a).confidence_interval()]
    )
    assert [found[name] for name in ("pairs", "unpaired", "wins", "losses")] == [40, 5, (b > a).sum(), (b < a).sum()]
    worst = found["worst"][0]
    video_frames = frames(Path("c", worst["video"]))
    assert worst["episode_b"] == (b - a).argmin() and video_frames.shape == (length_for(worst["seed"]) + 1, 32, 96, 3)
    assert video_frames[-1, 4, [10, 80]].astype(int) == pytest.approx(
        np.array([colour_for(worst["seed"], len(video_frames) - 1)] * 2), abs=12
    )
    cli("compare", "a", "b", "--videos", 0, "--min-difference", (b - a).mean() - 0.01)
    cli("compare", "a", "b", "--videos", 0, "--min-difference", (b - a).mean() + 0.01, status=3)


def test_runs_that_cannot_be_paired_say_so():
    for out, (env, seed) in {"a": (Counter, 0), "b": (Counter, 1), "c": ("CartPole-v1", 0)}.items():
        run(env, episodes=9, seed=seed, out=out)
    assert "no episodes have the same seed" in cli("compare", "a", "b").stderr
    assert "cannot be paired" in cli("compare", "a", "c", status=2).stderr


@pytest.mark.parametrize(
    ("threshold", "status"), [("--min-return=0", 0), ("--min-return=99", 3), ("--min-success=0.9", 3)]
)
@pytest.mark.slow
def test_a_threshold_sets_the_exit_status_of_a_run(threshold, status):
    assert "Success" in cli("run", f"{TOYS}:Succeeding", "--workers=0", "--best=0", threshold, status=status).stdout


REACHING = f"{TOYS}:Reaching"
NEVER, RARELY, OFTEN = (f"{TOYS}:always_{action}" for action in range(3))


def successes(folder):
    return np.array([row["success"] for row in rows(folder)])


def test_the_verdict_is_by_success_where_failures_collect_more_reward():
    for out, policy in {"a": OFTEN, "b": RARELY}.items():
        run(REACHING, policy, episodes=60, out=out)
    a, b = successes("a"), successes("b")
    gained, lost = int((b & ~a).sum()), int((a & ~b).sum())
    found = rollcast.compare("a", "b", videos=1, out="c")
    assert found.verdict == {"winner": "a", "by": "success"} and found.difference["low"] > 0
    expected = {"a": a.mean(), "b": b.mean(), "difference": b.mean() - a.mean(), "gained": gained, "lost": lost}
    assert {name: found.success[name] for name in expected} == pytest.approx(expected)
    assert found.success["p_value"] == pytest.approx(stats.binomtest(gained, gained + lost).pvalue)
    for kind, (left, right) in {"lost": (1, 4), "gained": (4, 1)}.items():
        pair = found[kind][0]
        assert (pair["success_a"], pair["success_b"]) == (left == 1, right == 1)
        assert frames(Path("c", pair["video"]))[-1, 2, [10, 80]].astype(int) == pytest.approx(
            np.array([colour_for(pair["seed"], step) for step in (left, right)]), abs=12
        )
    assert Path("c", found.worst[0]["video"]).exists()
    done = cli("compare", "a", "b", "--videos=0", "--min-difference=0", "--min-success-difference=-0.05", status=3)
    assert done.stdout.startswith("B is worse, by success") and "Returns point the other way" in done.stdout
    passed, missed = done.stderr.splitlines()
    assert passed.endswith("which reaches 0.")
    assert missed.startswith("The difference in success is -0.")


def test_a_policy_that_never_sets_the_key_has_failed_and_another_rule_gives_no_verdict():
    for out, policy in {"a": OFTEN, "b": NEVER}.items():
        run(REACHING, policy, env_args={"quiet": True, "reach": 10}, episodes=10, out=out)
    found = rollcast.compare("a", "b", videos=0)
    assert found.verdict == {"winner": "a", "by": "success"} and found.success["low"] == -1 < found.success["high"]
    run(Counter, NEVER, episodes=10, out="c")
    run(Counter, OFTEN, episodes=10, out="d", success=1)
    found = rollcast.compare("c", "d", videos=0)
    assert (found.success, found.verdict) == (None, {"winner": None, "by": "return"})
    assert found.differences == ["--success is not set in A and 1.0 in B"]
    for gate in ("--min-difference=0", "--min-success-difference=0"):
        assert "Play B again as a new run with no --success" in cli("compare", "c", "d", gate, status=2).stderr


def test_errors_on_one_side_are_counted_and_shown_and_cannot_make_a_winner():
    run(REACHING, RARELY, episodes=60, out="a", envs_per_worker=1)
    run(REACHING, f"{TOYS}:raising_on_most_seeds", episodes=60, out="b", envs_per_worker=1)
    errors = sum(row["seed"] % 10 >= 2 for row in rows("a"))
    found = rollcast.compare("a", "b", videos=0, out="c")
    assert [found.errors[name] for name in ("a", "b", "both")] == [0, errors, 0] and found.pairs == 60
    assert found.success["difference"] == pytest.approx(1 - errors / 60 - successes("a").mean())
    assert found.verdict["winner"] is None and found.difference["low"] is None
    assert "out of &lt;b&gt;reach" in Path("c/index.html").read_text()
    done = cli("compare", "a", "b", "--videos=0", "--min-success-difference=0.5", status=3)
    assert (
        f"over {60 - errors} of 60 pairs" in done.stdout
        and f"over {60 - errors} of 60" in Path("c/index.html").read_text()
    )
    assert f"{errors} in B alone" in done.stdout and "out of <b>reach" in done.stdout


def test_two_policies_of_one_run_are_compared_by_case_with_a_correction():
    reaches = {"near": (10, 40), "far": (2, 10), "middle": (6, 20)}
    cases = [{"name": name, "env_args": {"reach": reach}, "episodes": n} for name, (reach, n) in reaches.items()]
    summary = run(REACHING, [NEVER, OFTEN], cases=cases, out="a")
    found, rates = rollcast.compare("a", videos=0), [group["success_rate"] for group in summary.groups[3:]]
    assert found.policies == {"a": "toys.py:always_0", "b": "toys.py:always_2"} and found.differences == []
    for case, group in zip(found.cases, summary.groups[3:], strict=True):
        gained = round(group["success_rate"] * group["episodes"])
        assert case["success"]["p_value"] == pytest.approx(min(1, 3 * 2 * 0.5**gained))
        assert (case["success"]["low"] > 0) == (case["success"]["p_value"] < 0.05) == (case["winner"] == "b")
        a, b = (
            [row["return"] for row in rows("a") if row["group"] == f"{name}/{case['case']}"]
            for name in found.policies.values()
        )
        if np.ptp(np.subtract(b, a)) > 1e-6:
            expected = stats.ttest_rel(b, a).confidence_interval(1 - 0.05 / 3)
            assert [case["return"]["low"], case["return"]["high"]] == pytest.approx(list(expected))
    assert found.average["success"]["difference"] == pytest.approx(np.mean(rates)) != found.success["difference"]
    assert [pair["case"] for pair in found.gained[:3]] == list(reaches)
    turned = rollcast.compare("a", videos=0, policy=[OFTEN, "toys.py:always_0"])
    assert turned.verdict["winner"] == "a" and turned.success["high"] == -found.success["low"]


@pytest.mark.parametrize(
    ("runs", "policy", "message"),
    [
        (["three"], (), "which two"),
        (["three"], [NEVER, "nobody"], "names no policies. three holds toys.py:always_0, "),
        (["three", "one"], (), "Choose one with --policy"),
        (["one"], (), "Give a second run"),
        (["three"], [NEVER] * 3, "two sides"),
        (["three"], 7, "not 7"),
    ],
)
def test_an_unclear_choice_of_policies_is_refused(runs, policy, message):
    run(REACHING, [NEVER, RARELY, OFTEN], episodes=2, out="three")
    run(REACHING, OFTEN, episodes=2, out="one")
    with pytest.raises(rollcast.InputError, match=message):
        rollcast.compare(*runs, policy=policy)
    assert rollcast.compare("one", "three", policy=RARELY, videos=0).policies["b"] == "toys.py:always_1"


def test_what_else_differs_is_named_in_words():
    first = [{"name": "same"}, {"name": "moved", "env_args": {"reach": 3}, "prompt": "go"}, {"name": "old"}]
    second = [{"name": "same"}, {"name": "moved", "env_args": {"reach": 4}, "prompt": "stop"}]
    run(REACHING, OFTEN, cases=first, episodes=2, out="a")
    run(REACHING, OFTEN, cases=second, episodes=2, out="b", max_steps=9)
    assert rollcast.compare("a", "b", videos=0).differences == [
        "the step limit is not set in A and 9 in B",
        "the environment argument reach is 3 in A and 4 in B, in the case moved",
        "the field prompt is 'go' in A and 'stop' in B, in the case moved",
        "only A has the case old",
    ]


def test_unpaired_runs_get_a_verdict_by_success_too():
    run(REACHING, OFTEN, episodes=40, out="a", seed=1)
    run(REACHING, RARELY, episodes=50, out="b", seed=2)
    found = rollcast.compare("a", "b", videos=0, out="c")
    table = [[successes(each).sum(), (~successes(each)).sum()] for each in "ab"]
    assert found.success["p_value"] == pytest.approx(2 * stats.fisher_exact(table, "greater").pvalue)
    assert found.verdict == {"winner": "a", "by": "success"} and found.lost == []


def test_a_comparison_of_the_first_release_keeps_its_page():
    for out, policy in {"a": OFTEN, "b": NEVER}.items():
        run(f"{TOYS}:Counter", policy, episodes=9, out=out)
    found = rollcast.compare("a", "b", videos=1, out="c")
    released = "a b paired pairs unpaired wins losses ties changes worst difference means env policies folder"
    Path("c/comparison.json").write_text(json.dumps({name: found[name] for name in released.split()}))
    page = page_of(Path("c")).decode()
    assert "B is worse, by return" in page and found.worst[0]["video"] in page


def test_errors_cannot_make_a_winner_of_a_case():
    cases = [{"name": name, "seed": 0} for name in ("one", "two")]
    run(REACHING, [RARELY, f"{TOYS}:raising_on_most_seeds"], cases=cases, episodes=40, envs_per_worker=1, out="a")
    compared = rollcast.compare("a", videos=0).cases
    assert len(compared) == 2
    for case in compared:
        assert (case["success"]["gained"], case["success"]["lost"], case["winner"]) == (8, 8, None)


def test_cases_that_are_copies_on_the_same_seeds_add_no_evidence():
    def played(count):
        cases = [{"name": f"copy-{number}", "seed": 0} for number in range(count)]
        summary = run(REACHING, [RARELY, OFTEN], cases=cases, episodes=12)
        return summary.policies[1], rollcast.compare(summary.folder, videos=0, policy=["always_1", "always_2"])

    (policy_alone, alone), (policy, copies) = played(1), played(8)
    for name in ("low", "high", "p_value"):
        assert copies.success[name] == pytest.approx(alone.success[name])
    assert copies.difference == pytest.approx(alone.difference) and "a seed as their unit" in copies.notes[0]
    assert policy["success_interval"] == pytest.approx(policy_alone["success_interval"])
    assert policy["return"]["intervals"]["mean"] == pytest.approx(policy_alone["return"]["intervals"]["mean"])


def test_another_mix_of_cases_makes_no_winner():
    for seed, (out, counts) in enumerate({"a": (90, 10), "b": (10, 90)}.items()):
        cases = [
            {"name": f"{reach}", "env_args": {"reach": reach}, "episodes": n}
            for reach, n in zip((9, 1), counts, strict=True)
        ]
        run(REACHING, OFTEN, cases=cases, seed=seed, out=out)
    found = rollcast.compare("a", "b", videos=0)
    assert found.success["high"] < 0 and found.verdict["winner"] is None and "different proportions" in found.notes[0]


def test_cases_that_are_all_errors_or_have_no_signal_are_named():
    cases = [{"name": "fine"}, {"name": "silent", "env": f"{TOYS}:Counter"}, {"name": "lost", "seed": 2, "episodes": 5}]
    summary = run(REACHING, [OFTEN, f"{TOYS}:raising_on_most_seeds"], cases=cases, episodes=30)
    found = rollcast.compare(summary.folder, videos=0)
    by_name = {each["case"]: each["success"] for each in found.cases}
    assert by_name["lost"]["b"] == 0 and by_name["silent"] is None and "No episode in silent" in " ".join(found.notes)


def test_the_episodes_of_a_learning_policy_give_no_verdict():
    class Learning:
        action = 0

        def set_weights(self, weights):
            self.action = weights["action"]

        def act(self, observations, context):
            return np.full(len(observations), self.action)

    cases = [{"name": "a"}, {"name": "b"}]
    with rollcast.Rollout(REACHING, Learning(), cases=cases, workers=0, best=0, out="b") as rollout:
        list(rollout.episodes(2))
        rollout.set_weights({"action": 2})
        list(rollout.episodes(80))
    found = rollcast.compare(run(REACHING, f"{TOYS}:always_0", cases=cases, episodes=82).folder, "b", videos=0)
    assert found.success["low"] > 0 and found.verdict["winner"] is None and "weights of B changed" in found.notes[0]
    assert [(each["success"]["low"] > 0, each["winner"]) for each in found.cases] == [(True, None)] * 2


def test_a_change_in_the_environments_code_is_named():
    code = "import toys\nclass Task(toys.Counter):\n    def reward(self, action):\n        return {}"
    for name, reward in (("a", 1), ("b", 1), ("c", 5)):
        Path(f"{name}.py").write_text(code.format(reward))
        run(f"{name}.py:Task", episodes=3, out=name)
    assert rollcast.compare("a", "b", videos=0).differences == []
    assert rollcast.compare("a", "c", videos=0).differences == ["the environment's code or data differs, in Task"]


def test_an_unfinished_run_is_named_and_passes_no_gate():
    run("CartPole-v1", episodes=20, out="a")
    with pytest.raises(KeyboardInterrupt), rollcast.Rollout("CartPole-v1", workers=0, best=0, out="b") as rollout:
        list(rollout.episodes(16))
        raise KeyboardInterrupt
    assert any(note.startswith("B is not finished") for note in rollcast.compare("a", "b", videos=0).notes)
    assert rollcast.compare("a", "a", videos=0).unfinished is None
    cli("compare", "a", "b", "--videos=0", "--min-difference=-100", status=2)


def test_the_cases_of_a_stage_are_no_policies():
    cases = [{"name": "easy"}, {"name": "hard", "max_steps": 2}]
    with rollcast.Rollout(Counter, workers=0, best=0, out="a") as rollout:
        for label in ("early", "late"):
            rollout.evaluate(3, cases=cases, label=label)
    found = rollcast.compare("a/evaluation", videos=0)
    assert (found.pairs, found.ties, len(found.cases)) == (6, 6, 2)
