"""What a page tells of a run that has no summary yet or has very many groups, and of `rollcast train`."""

from pathlib import Path

import pytest
from helpers import TOYS, cli, run
from toys import Counter, Succeeding, Timed

import rollcast
from rollcast.report import facts, groups
from rollcast.report.charts import short_labels
from rollcast.report.pages import entries_in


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


def test_an_episode_with_no_signal_is_listed_as_failed_where_the_rate_counts_it_so():
    class SaysOnlyYes(Counter):
        def info(self):
            return {"success": True} if self.key % 3 else {}

    run(SaysOnlyYes, episodes=20, out="a")
    failed = [row["episode"] for row in rollcast.open("a").failures()]
    assert failed
    for _ in range(2):
        served = facts.find_episodes(Path("a"), {"outcome": "failed"}, False)["rows"]
        embedded = facts.gather(Path("a"), served=False)["data"]["rows"]
        assert [row["episode"] for row in served] == failed
        assert [row for row in embedded if row["outcome"] == "failed"] == served
        Path("a/summary.json").unlink(missing_ok=True)


class Crashing(Timed):
    def step(self, action):
        if self.bonus == 100 and self.key % 4 == 0:
            raise ValueError
        return super().step(action)


def test_the_weakest_case_is_the_one_with_the_lowest_figure():
    cases = [{"name": name, "options": {"bonus": bonus}} for name, bonus in (("errs", 100), ("low", 0), ("high", 9))]
    assert run(Crashing, cases=cases, episodes=20, max_steps=2, out="a").errors > 1
    assert facts.gather(Path("a"), served=True)["weakest_case"]["name"] == "low"


def test_a_run_of_several_environments_names_them_all():
    run(["CartPole-v1", "Acrobot-v1"], episodes=2, max_steps=3, out="a")
    assert "CartPole-v1, Acrobot-v1 · policy" in Path("a/index.html").read_text()
    assert entries_in(Path())[0]["env"] == "CartPole-v1, Acrobot-v1"


def test_each_policys_milestones_are_on_the_page():
    summary = run(Succeeding, [f"{TOYS}:by_step", "random"], episodes=8, milestones=["is_success"], out="a")
    table = facts.gather(Path("a"), served=True)["verdicts"]["tables"]["Milestones"]
    rates = [[each["name"], f"{each['milestones'][0]['rate']:.1%}"] for each in summary.policies]
    assert [[name, cell.split()[0]] for name, cell in table[1:]] == rates


def test_a_video_with_no_card_plays_from_the_table(monkeypatch):
    monkeypatch.setattr(facts, "MOST_OF_A_KIND", 2)
    summary = run(Counter, episodes=5, best=3, out="a")
    found = facts.gather(Path("a"), served=False)
    assert len(found["video_lists"][0]["videos"]) == 2
    assert found["has_more_videos"]
    assert found["data"]["with_video"] == {each["episode"]: each["path"] for each in summary.videos}


def test_labels_that_begin_alike_stay_different():
    assert short_labels(["assets/scene_a.xml", "assets/scene_b.xml"], 12) == ["…a.xml", "…b.xml"]
    assert short_labels(["a rather long name", "short"], 12) == ["a rather lo…", "short"]
