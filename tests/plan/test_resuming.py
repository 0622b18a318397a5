import json
import os
import shutil
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from helpers import contents, ledger, run
from servers import openpi_server
from stable_baselines3 import PPO
from toys import Counter

import rollcast


def test_videos_of_another_look_are_refused_before_anything_is_written():
    run(Counter, episodes=3, best=2, size=40, out="a")
    before = contents("a")
    for change in ({"size": 60}, {"fps": 5}, {"caption": True}, {"render_args": {"angle": 1}}):
        with pytest.raises(rollcast.InputError, match="videos were made with --"):
            run(Counter, episodes=9, best=2, out="a", resume=True, **change)
    assert contents("a") == before
    Path("a/videos").rename("old")
    assert len(run(Counter, episodes=9, best=2, size=60, out="a", resume=True).videos) == 2


def test_a_resume_without_videos_deletes_none_and_keeps_their_look():
    run(Counter, episodes=3, best=2, size=40, out="a")
    videos = sorted(contents("a/videos").values(), key=str)
    assert run(Counter, episodes=90, best=0, size=60, out="a", resume=True).missing_videos == []
    assert sorted(contents("a/videos").values(), key=str) == videos
    assert [video["rank"] for video in run(Counter, episodes=90, best=2, out="a", resume=True).videos] == [1, 2]
    assert rollcast.open("a").description["settings"]["size"] == [40]


@pytest.mark.parametrize("count", [1, 2])
def test_servers_may_have_new_addresses(count):
    def play(episodes, out):
        with openpi_server(lambda _: {"actions": 0}) as first, openpi_server(lambda _: {"actions": 2}) as second:
            return run(Counter, [first, second] if count == 2 else first, episodes=episodes, out=out, resume=True)

    play(3, "a")
    resumed, whole = play(6, "a"), play(6, "b")
    assert (resumed.episodes, resumed.warnings) == (6 * count, [])
    assert sorted(row[1:] for row in ledger(resumed)) == sorted(row[1:] for row in ledger(whole))


def test_a_checkpoint_that_was_half_played_and_deleted_gets_no_score():
    PPO("MlpPolicy", gym.make("CartPole-v1"), device="cpu").save("models/1.zip")
    os.utime("models/1.zip", (0, 0))
    cases = [{"name": "only", "episodes": 5000}]
    with rollcast.Rollout("CartPole-v1", "models", cases=cases, workers=0, best=0, out="a") as rollout:
        list(rollout.episodes(40))
    Path("models/1.zip").rename("models/2.zip")
    summary = run("CartPole-v1", "models", cases=[{"name": "only", "episodes": 20}], out="a", resume=True)
    gone, new = summary.groups
    assert (gone["episodes"], gone["return"]["mean"]) == (40, None) and new["return"]["mean"] > 0
    assert "1.zip was only partly played" in summary.warnings[0]
    shutil.copy2("models/2.zip", "models/1.zip")
    with rollcast.Rollout("CartPole-v1", "models", cases=cases, workers=0, best=0, out="a", resume=True) as rollout:
        pass
    assert rollout.summary.groups[0]["return"]["mean"] > 0 and "partly" not in str(rollout.summary.warnings)


def test_video_options_that_give_no_frames_are_not_stored_by_a_resume():
    run(Counter, episodes=3, out="a")
    before = contents("a")
    with pytest.raises(rollcast.InputError, match="give no frames"):
        run(Counter, episodes=6, best=1, picture="obs:absent", out="a", resume=True)
    assert contents("a") == before


def test_a_run_of_the_first_release_resumes_with_the_large_tensor_that_it_stored():
    def play(table, episodes, **options):
        policy = lambda observation, table: int(table[0])  # noqa: E731
        return run(Counter, policy, policy_args={"table": table}, episodes=episodes, out="a", **options)

    play(torch.ones(5000), 3)
    description = json.loads(Path("a/run.json").read_text())
    for name in ("typed_arguments", "rules", "checksums"):
        del description[name]
    description["settings"]["policy_args"]["table"] = [1.0] * 5000
    Path("a/run.json").write_text(json.dumps(description))
    with pytest.raises(rollcast.InputError, match="--policy-arg was"):
        play(torch.zeros(5000), 6, resume=True)
    assert play(torch.ones(5000), 6, resume=True).episodes == 6


def test_a_decided_run_does_not_go_on_to_its_limit_unasked():
    decided = run(Counter, "random", success=-100, until_decided=True, min_success=0.5, out="a")
    with pytest.raises(rollcast.InputError, match="played with --until-decided"):
        run(Counter, "random", success=-100, out="a", resume=True)
    more = decided.episodes + 1
    assert run(Counter, "random", success=-100, episodes=more, out="a", resume=True).episodes == more
