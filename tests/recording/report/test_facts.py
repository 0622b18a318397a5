"""What a page tells of a run that has no summary yet."""

from toys import Counter

import rollcast
from rollcast.recording.report import facts


def test_a_running_page_tells_of_all_generations_what_the_finished_one_does(monkeypatch):
    monkeypatch.setattr(facts, "MOST_GROUPS", 4)
    with rollcast.Rollout(Counter, workers=0, best=0) as rollout:
        for _ in range(5):
            list(rollout.generation([rollcast.Individual()] * 3, 4))
        running = facts.gather(rollout.folder, served=True)
    finished = facts.gather(rollout.folder, served=True)
    assert (running["state"], finished["state"]) in [("running", "finished"), ("unfinished", "finished")]
    assert running["group_count"] == finished["group_count"] == 15
    assert running["groups"] == finished["groups"] == rollout.summary.groups[-4:]
    assert running["charts"]["generations"] == finished["charts"]["generations"]
