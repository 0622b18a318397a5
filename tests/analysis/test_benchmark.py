"""Many seeds and tasks, and learning curves: from files in folders to the tables, the page and TensorBoard."""

import csv
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, TOYS, cli, ledger, rows, run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import Counter

import rollcast

TASKS = f"""
import sys
sys.path.insert(0, {str(TOYS.parent)!r})
from toys import Counter
def short(): return Counter(length=4)
def long(): return Counter(length=10)
"""
CASES = [{"name": name, "env": f"tasks.py:{name}"} for name in ("short", "long")]
ACTIONS = {"good": [2, 2, 1], "bad": [0, 1, 0]}  # by seed. Each action is worth 1/8 a step


@pytest.fixture
def logs():
    Path("tasks.py").write_text(TASKS)
    for algorithm, actions in ACTIONS.items():
        for task in ("short", "long"):
            for seed, action in enumerate(actions):
                (folder := Path("logs", algorithm, task, f"seed{seed}")).mkdir(parents=True)
                (folder / "policy.py").write_text(f"def act(observation): return {action}")


def mean_return(summary, group):
    return np.mean([row["return"] for row in rows(summary) if row["group"] == group])


def test_one_command_gives_rliables_aggregates_and_the_tables(logs):
    from rliable import metrics

    options = ("--policy=logs/*/*/*/policy.py:act", "--episodes=3", "--workers=0", "--best=0", "--out=a")
    printed = cli("run", "tasks.py:short", "tasks.py:long", *options).stdout
    summary = rollcast.open("a").summary
    assert len(summary.groups) == 12 and all(each["case"] in each["policy"] for each in summary.groups)
    scores = np.array(
        [
            [
                [mean_return(summary, f"{name}/{task}/seed{seed}/policy.py:act/{task}") for task in ("short", "long")]
                for seed in range(3)
            ]
            for name in ("bad", "good")
        ]
    )
    normalised = (scores - scores.min((0, 1))) / np.ptp(scores, (0, 1))
    for each, name, own, raw in zip(summary.benchmark["algorithms"], ("bad", "good"), normalised, scores, strict=True):
        assert (each["name"], each["iqm"]["value"]) == (name, pytest.approx(metrics.aggregate_iqm(own)))
        cell = f"{raw[:, 1].mean():.3f} ± {raw[:, 1].std(ddof=1):.3f} (3)"
        assert cell in printed and cell in Path("a/tables/results.md").read_text()
        assert cell in Path("a/index.html").read_text()
        assert cell.replace("±", "$\\pm$") in Path("a/tables/results.tex").read_text()
    (improvement,) = summary.benchmark["improvements"]
    assert (improvement["a"], improvement["value"]) == (
        "good",
        pytest.approx(metrics.probability_of_improvement(*normalised[::-1])),
    )
    with open("a/tables/results.csv") as file:
        found = {(row["algorithm"], row["task"], row["measure"]): float(row["value"]) for row in csv.DictReader(file)}
    assert found["good", "short", "return"] == pytest.approx(scores[1, :, 0].mean())
    assert "Return   mean" not in printed
    assert "<dt>Mean return" not in Path("a/index.html").read_text() and summary["return"]["mean"] is None


def test_placeholders_name_the_parts_and_cases_give_reference_scores(logs):
    shutil.move("logs/good/long/seed2", "logs/good/long/lucky-owl")
    cases = [CASES[1] | {"score_low": 5, "score_high": 15}]
    summary = run("tasks.py:long", "logs/{algorithm}/{task}/{seed}/policy.py:act", cases=cases, episodes=2)
    good = summary.benchmark["algorithms"][1]
    assert [each["seed"] for each in good["tasks"]["long"]["seeds"]] == ["lucky-owl", "seed0", "seed1"]
    assert good["mean"]["value"] == pytest.approx((good["tasks"]["long"]["mean"] - 5) / 10)
    for pattern, message in {"logs/{algo}/*": "Did you mean algorithm", "logs/*.zip": "file was found for"}.items():
        with pytest.raises(rollcast.InputError, match=message):
            run("tasks.py:long", pattern)
    assert "put it in quotes" in cli("run", "tasks.py:long", "--policy", "logs/bad", "logs/good", status=2).stderr


def test_a_policy_column_gives_each_case_its_policy_and_text_stays_text(logs):
    name = "=a_b & <c>|50%"
    lines = [
        f"tasks.py:long,logs/{each}/long/seed{seed}/policy.py:act,{name}{each},{seed}"
        for each in ACTIONS
        for seed in (0, 1)
    ]
    Path("cases.csv").write_text("\n".join(["env,Policy,algorithm,Training seed", *lines]))
    summary = run("tasks.py:long", None, cases="cases.csv", episodes=3, out="a")
    good, bad = (each["tasks"]["long"] for each in summary.benchmark["algorithms"])
    assert good["mean"] - bad["mean"] == pytest.approx(1.5 * 10 / 8) and len({row["seed"] for row in rows("a")}) == 3
    assert r"=a\_b \& \textless{}c\textgreater{}\textbar{}50\%good" in Path("a/tables/results.tex").read_text()
    assert r"=a_b \& \<c\>\|50%good" in Path("a/tables/results.md").read_text()
    assert f"\n'{name}good" in Path("a/tables/scores.csv").read_text() and "<c>" not in Path("a/index.html").read_text()
    assert rollcast.run("tasks.py:long", cases="cases.csv", episodes=4, out="a", resume=True, workers=0).episodes == 16
    assert len(run("tasks.py:long", f"{TOYS}:always_1", cases="cases.csv", episodes=1).policies) == 0
    Path("logs/bad/long/seed1/policy.py").unlink()
    with pytest.raises(rollcast.InputError, match="In the case 'case-4'"):
        rollcast.run("tasks.py:long", cases="cases.csv")


def test_a_policy_column_must_load_unless_the_run_began_without_it(logs):
    with pytest.raises(rollcast.InputError, match="'bold' is not a policy"):
        rollcast.run("tasks.py:short", cases=[{"policy": "random"}, {"policy": "bold"}], workers=0)
    cases = [{"policy": f"{TOYS}:always_2"}]
    run("tasks.py:short", "random", cases=cases, episodes=3, out="a")  # as the first release did with no policy
    resumed = rollcast.run("tasks.py:short", cases=cases, episodes=6, out="a", resume=True, workers=0)
    assert ledger(resumed) == ledger(run("tasks.py:short", "random", cases=cases, episodes=6))


def test_the_zoos_folders_are_found_and_each_agent_plays_its_own_task():
    if not (agents := ROOT.parent / "shared/data/agents").exists():
        pytest.skip("needs the published agents")
    cases = [{"name": env, "env": env} for env in ("Acrobot-v1", "MountainCarContinuous-v0")]
    found = run("Acrobot-v1", agents, cases=cases, episodes=2).benchmark
    played = {each["name"]: list(each["tasks"]) for each in found["algorithms"]}
    assert played == {
        "dqn": ["Acrobot-v1"],
        "ppo": [case["name"] for case in cases],
        "sac": ["MountainCarContinuous-v0"],
    }
    assert "lack a task: dqn, sac" in " ".join(found["notes"])


def save_checkpoints(folder, seed, names, started=0, **settings):
    from stable_baselines3 import PPO

    model = PPO("MlpPolicy", "CartPole-v1", seed=seed, policy_kwargs={"net_arch": []}, device="cpu", **settings)
    model.start_time = started
    for name, (steps, lean) in names.items():
        model.num_timesteps = steps
        model.policy.action_net.weight.data[:] = 0
        model.policy.action_net.weight.data[1, 2:] = lean  # 1 balances the pole, and -1 drops it
        Path(folder).mkdir(parents=True, exist_ok=True)
        model.save(path := Path(folder, f"{name}.zip"))
        os.utime(path, (0, 0))


def test_a_folder_of_checkpoints_shows_a_collapse_against_the_steps_in_its_files():
    save_checkpoints("one", 0, {"c": (100, -1), "a": (2000, 1), "b": (30000, -1)})
    summary = run("CartPole-v1", "one", episodes=4, max_steps=60, out="a")
    (curve,), means = summary.curves, [mean_return(summary, f"{name}.zip") for name in "cab"]
    assert (curve["steps"], curve["mean"]) == ([100, 2000, 30000], means) and means[1] == 60 > 5 * means[2]
    points = EventAccumulator("a/tensorboard/curves/one").Reload().Scalars("eval/mean_reward")
    assert [(point.step, point.value) for point in points] == list(zip(curve["steps"], means, strict=True))
    assert EventAccumulator("a/tensorboard").Reload().Tags()["scalars"] == []
    page = Path("a/index.html").read_text()
    assert "for one run&#39;s checkpoints" in page and curve["assumed_from"] == ["c.zip", "a.zip", "b.zip"]
    assert "mean return by training steps" in page and "episodes played" not in page


def test_the_band_is_over_seeds_and_the_table_has_each_seeds_last_checkpoint():
    save_checkpoints("logs/ppo/seed1", 1, {"m_100_steps": (100, -1), "m_300_steps": (300, 1)})
    save_checkpoints("logs/ppo/seed2", 2, {"m_100_steps": (100, -1), "m_200_steps": (200, 1), "m_320_steps": (320, 1)})
    summary = run("CartPole-v1", "logs", episodes=2, max_steps=60)
    (curve,), first = summary.curves, mean_return(summary, "ppo/seed1/m_100_steps.zip")
    assert (curve["steps"], curve["seeds"]) == ([100, 200, 300], 2)
    assert (curve["low"], curve["high"]) == ([first, (first + 60) / 2, 60], [first, 60, 60])
    (cell,) = summary.benchmark["algorithms"][0]["tasks"].values()
    assert [(each["seed"], each["steps"]) for each in cell["seeds"]] == [("1", 300), ("2", 320)]


def cells(summary):
    """By algorithm, the files that stand for its seeds on CartPole."""
    algorithms = summary.benchmark["algorithms"]
    return {each["name"]: [seed["policy"] for seed in each["tasks"]["CartPole-v1"]["seeds"]] for each in algorithms}


def test_files_of_different_runs_in_one_folder_stay_different_algorithms():
    for seed in (1, 2):
        save_checkpoints(f"logs/seed{seed}", seed, {"baseline": (100, -1)}, started=10 + seed, gamma=0.9)
        save_checkpoints(f"logs/seed{seed}", seed, {"ours": (200, 1)}, started=20 + seed)
    summary = run("CartPole-v1", "logs", episodes=2, max_steps=20)
    assert cells(summary) == {name: [f"seed1/{name}.zip", f"seed2/{name}.zip"] for name in ("baseline", "ours")}
    assert summary.curves == []


def test_a_final_file_joins_the_checkpoints_of_its_run_and_a_best_model_does_not():
    for seed in (1, 2):
        checkpoints = {"rl_model_100_steps": (100, -1), "rl_model_200_steps": (200, -1)}
        save_checkpoints(f"logs/ppo/seed{seed}/checkpoints", seed, checkpoints, started=seed)
        save_checkpoints(f"logs/ppo/seed{seed}", seed, {"final": (200, 1), "best_model": (150, 1)}, started=seed)
    summary = run("CartPole-v1", "logs", episodes=2, max_steps=30)
    assert cells(summary) == {
        "ppo/best_model": ["ppo/seed1/best_model.zip", "ppo/seed2/best_model.zip"],
        "ppo": ["ppo/seed1/final.zip", "ppo/seed2/final.zip"],
    }
    (curve,) = summary.curves
    assert (curve["steps"], curve["mean"][-1], curve["assumed_from"]) == ([100, 200], 30, [])


def test_files_that_are_no_seeds_of_one_algorithm_are_pooled_with_a_warning():
    save_checkpoints("logs/ppo/run1", 7, {"model": (100, 1)}, learning_rate=0.1)
    save_checkpoints("logs/ppo/run2", 7, {"model": (100, -1)}, learning_rate=0.2)
    warnings = " ".join(run("CartPole-v1", "logs", episodes=2, max_steps=20).warnings)
    assert "on CartPole-v1 (learning_rate)" in warnings and "same seed are counted as different" in warnings


@pytest.mark.parametrize("pattern", ["logs/*/*/*/policy.py:act", "logs/{algorithm}/{task}/{seed}/policy.py:act"])
def test_the_folder_of_a_task_with_a_longer_name_is_skipped(logs, pattern, caplog):
    shutil.copytree("logs/bad/long", "logs/good/long-wall")
    shutil.move("logs/bad", "logs/short_pretrained")
    summary = run("tasks.py:long", pattern, cases=CASES, episodes=1)
    assert len(summary.groups) == 12 and "long-wall/seed0" in caplog.text
    found = {each["name"]: sorted(each["tasks"]) for each in summary.benchmark["algorithms"]}
    assert found == {"good": ["long", "short"], "short_pretrained": ["long", "short"]}


def test_a_seed_whose_episodes_are_all_errors_is_named(logs):
    Path("logs/good/long/seed1/policy.py").write_text("def act(observation): return 1 // int(observation[2] < 90)")
    summary = run(Counter, "logs/*/long/*/policy.py:act", env_args={"length": 99}, episodes=2, out="a")
    assert "All episodes of good/long/seed1/policy.py:act are errors" in " ".join(summary.warnings)
    assert "All episodes of good" in Path("a/tables/results.md").read_text()
    assert "over 4 of 6 episodes" in Path("a/tables/results.md").read_text()
    by_name = {each["name"]: each for each in summary.benchmark["algorithms"]}
    crashed = by_name.pop(next(name for name in by_name if "good" in name))
    assert (crashed["iqm"], [cell["interval"] for cell in crashed["tasks"].values()]) == (None, [None])
    assert [each["iqm"] is not None for each in by_name.values()] == [True]


def test_a_cases_file_needs_only_the_policy_column_and_its_seed_is_explained(logs, caplog):
    lines = "".join(f"logs/good/long/seed{seed}/policy.py:act,ours,{seed}\n" for seed in (0, 2))
    Path("cases.csv").write_text(f"policy,algorithm,training_seed\n{lines}")
    (ours,) = run("tasks.py:long", None, cases="cases.csv", episodes=1).benchmark["algorithms"]
    assert len(ours["tasks"]["long"]["seeds"]) == 2 and "training_seed" not in caplog.text
    Path("cases.csv").write_text(f"policy,algorithm,seed\n{lines}")
    run("tasks.py:long", None, cases="cases.csv", episodes=1)
    assert "name it training_seed" in caplog.text


def test_one_row_of_a_policy_column_plays_the_seeds_that_it_has_among_all():
    cases = [{"policy": f"{TOYS}:always_{action}", "max_steps": limit} for action in (0, 1) for limit in (3, 4)]
    whole = rows(run("toys:Counter", None, cases=cases, episodes=2))
    alone = rows(run("toys:Counter", None, cases=cases, episodes=2, case=["case-4"]))
    assert [row["seed"] for row in alone] == [row["seed"] for row in whole[-2:]]


def test_a_row_that_is_left_out_need_not_be_installed_but_must_not_change():
    cases = [{"policy": f"{TOYS}:always_0", "max_steps": limit} for limit in (3, 4)]
    cases.append({"policy": f"{TOYS}:always_0", "env": "absent:Env"})
    assert run("toys:Counter", None, cases=cases, episodes=2, case=["case-1"], out="a").episodes == 2
    cases[1] = cases[2] | {"max_steps": 4}
    with pytest.raises(rollcast.InputError, match="cases"):
        run("toys:Counter", None, cases=cases, episodes=4, case=["case-1"], out="a", resume=True)
