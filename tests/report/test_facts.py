"""What a page tells of a run that has no summary yet or has very many groups, and of `rollcast train`."""

from pathlib import Path

import pytest
from helpers import TOYS, cli, run
from toys import Counter, Timed

import rollcast
from rollcast.report import facts, groups


def test_a_running_page_shows_the_same_generations_as_the_finished_one(monkeypatch):
    monkeypatch.setattr(groups, "MOST_GROUPS", 4)
    with rollcast.Rollout(Counter, workers=0, best=0) as rollout:
        for _ in range(5):
            list(rollout.generation([rollcast.Individual()] * 3, 4))
        running = facts.gather(rollout.folder, served=True)
    finished = facts.gather(rollout.folder, served=True)
    assert (running["state"], finished["state"]) in [("running", "finished"), ("unfinished", "finished")]
    (table,) = finished["result_tables"]
    assert running["result_tables"] == [table] and "latest 4 of 15" in table["note"]
    assert [row["mean"] for row in table["rows"]] == [each["return"]["mean"] for each in rollout.summary.groups[:-5:-1]]
    assert table["rows"][0]["name"] == "Generation 4, individual 2"
    assert running["charts"]["generations"] == finished["charts"]["generations"]


def test_of_too_many_cases_the_weakest_and_the_strongest_are_listed(monkeypatch):
    monkeypatch.setattr(groups, "MOST_GROUPS", 4)
    cases = [{"name": f"bonus {n}", "options": {"bonus": 1000 * n}, "max_steps": 1} for n in (3, 0, 6, 1, 4, 5, 2)]
    run(Timed, cases=cases, episodes=2, out="a")
    finished = facts.gather(Path("a"), served=True)
    Path("a/summary.json").unlink()
    for each in (finished, facts.gather(Path("a"), served=True)):
        assert [row["name"] for row in each["result_tables"][0]["rows"]] == [f"bonus {n}" for n in (0, 1, 5, 6)]
        assert each["weakest_case"]["name"] == "bonus 0"


@pytest.mark.slow
def test_a_training_runs_stages_are_named_by_their_steps_also_where_only_the_checkpoint_lists_them():
    cli("train", "CartPole-v1", "--steps=4096", "--set=evaluations=2", "--workers=0", "--out=a")
    assert facts.gather(Path("a"), served=False)["trained_steps"] == 4096
    names = ["After 4,096 steps", "After 2,048 steps"]
    for _ in range(2):
        for folder in ("a", "a/evaluation"):
            found = facts.gather(Path(folder), served=False)
            assert [row["name"] for row in found["result_tables"][0]["rows"]] == names
            assert [each["name"] for each in found["video_lists"]] == names
        assert {row["group"] for row in found["data"]["rows"]} == set(names)
        Path("a/evaluation/stages.json").unlink(missing_ok=True)  # the first release wrote none


def test_with_several_policies_the_sortable_results_come_first_and_the_weakest_is_named():
    cases = [{"name": name, "options": {"bonus": bonus}, "max_steps": 1} for name, bonus in (("calm", 9), ("storm", 0))]
    run(Timed, [f"{TOYS}:by_step", "random"], cases=cases, episodes=30, out="a")
    assert facts.gather(Path("a"), served=False)["weakest_case"]["name"] == "toys.py:by_step/storm"
    page = Path("a/index.html").read_text()
    assert page.index("The weakest result") < page.index("<h2>Policies by case") < page.index("<h2>By task")


class Silent(Timed):
    """It has a success signal only when it succeeds, and its failures collect more reward."""

    def info(self):
        return {} if self.bonus else {"success": True}


def test_a_case_that_never_gave_the_signal_is_the_weakest():
    cases = [{"name": name, "options": {"bonus": bonus}} for name, bonus in (("easy", 0), ("hard", 9))]
    run(Silent, cases=cases, episodes=3, out="a")
    for _ in range(2):
        found = facts.gather(Path("a"), served=True)
        assert [(row["name"], row["success_rate"]) for row in found["result_tables"][0]["rows"]] == [
            ("hard", 0),
            ("easy", 1),
        ]
        assert found["weakest_case"]["name"] == "hard"
        Path("a/summary.json").unlink(missing_ok=True)


def test_each_list_of_videos_is_headed_with_its_own_policy():
    summary = run(Counter, [f"{TOYS}:always_0", f"{TOYS}:always_2"], episodes=4, best=1, env_args={"length": 9})
    lists = facts.gather(Path(summary.folder), served=False)["video_lists"]
    shown = {each["name"]: rollcast.open(summary.folder).row(each["videos"][0]["episode"])["group"] for each in lists}
    assert shown == {"": "toys.py:always_2"} | {name: name for name in ("toys.py:always_0", "toys.py:always_2")}
