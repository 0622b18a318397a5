import functools
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from cause_toys import Chaotic, Scene, push_in_chunks
from helpers import ROOT, cli, cli_json, contents, run
from toys import Counter, Timed, Unseeded

import rollcast
from rollcast.recording import run_folder
from rollcast.recording.ledger import reading

CHAOTIC = f"{ROOT}/tests/support/cause_toys.py:Chaotic"


def verify(folder, **change):
    return rollcast.verify(folder, env=functools.partial(Chaotic, **change), workers=0)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return run(CHAOTIC, episodes=12, out=tmp_path_factory.mktemp("dense")).folder


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    return run(CHAOTIC, episodes=64, env_args={"sparse": True}, out=tmp_path_factory.mktemp("sparse")).folder


@pytest.mark.slow
def test_the_command_passes_an_unchanged_simulator_and_fails_a_changed_one_at_its_step():
    source = (ROOT / "tests/support/cause_toys.py").read_text()
    Path("sim.py").write_text(source)
    cli("run", "sim.py:Chaotic", "--episodes=6", "--best=0", "--workers=0", "--out=a")
    assert "No difference in 6 episodes" in cli("verify", "a", "--workers=0").stdout
    Path("sim.py").write_text(source.replace("kick_at=None", "kick_at=12  "))
    result = cli_json("verify", "a", "--episodes=4", "--workers=2", status=3)
    assert result["checked"] == 4 and result["causes"] == {"change": 4}
    assert [(each["episode"], each["step"]) for each in result["differing"]] == [(n, 12) for n in range(4)]
    assert "4 of 4 episodes differ" in Path("a/index.html").read_text()


@pytest.mark.parametrize(
    ("change", "step", "what"),
    [
        ({"kick_at": 0}, 0, "observation|reward"),
        ({"kick_at": 77}, 77, "observation|reward"),
        ({"kick_at": 5, "noise": 1e-15}, 5, "observation|reward"),
        ({"bonus": 0.5}, 149, "reward"),
        ({"length": 100}, 99, "ending"),
        ({"length": 200}, 149, "ending"),
        ({"raises_at": 30}, 30, "error"),
        ({"kick_at": 9, "kick": np.nan}, 9, "observation|reward"),
    ],
)
def test_a_planted_change_is_found_at_its_step(dense, change, step, what):
    result = verify(dense, **change)
    assert result.causes == {"change": 12} and {each["step"] for each in result.differing} == {step}
    assert {each["what"] for each in result.differing} <= set(what.split("|"))


def test_a_sum_of_rewards_that_is_nan_is_not_given_as_a_number(dense):
    assert verify(dense, kick_at=9, kick=np.nan).differing[0]["replayed"]["reward_sum"] is None
    assert "not finite" in Path(dense, "index.html").read_text()


REARRANGED = {
    "two entries swapped": ("vector", lambda state: state[[1, 0, *range(2, len(state))]]),
    "BGR": ("image", lambda image: image[..., ::-1]),
    "mirrored": ("image", lambda image: image[:, ::-1]),
    "moved sideways": ("image", lambda image: np.roll(image, 30, axis=1)),
}


@pytest.mark.parametrize("name", REARRANGED)
def test_values_that_trade_places_in_a_large_observation_are_seen_in_every_episode(name):
    kind, change = REARRANGED[name]
    run(Scene, env_args={"kind": kind}, episodes=10, out="a")
    assert rollcast.verify("a", env=Scene, workers=0).differing == []
    assert len(rollcast.verify("a", env=functools.partial(Scene, change=change), workers=0).differing) == 10


def test_pixel_noise_is_no_difference():
    def noisy(image):
        return (image + np.random.default_rng(0).integers(-1, 2, image.shape)).astype(np.uint8)

    run(Scene, env_args={"kind": "image"}, episodes=10, out="a")
    assert rollcast.verify("a", env=functools.partial(Scene, change=noisy), workers=0).differing == []


def test_a_large_entry_does_not_make_a_change_in_a_small_one_look_like_rounding():
    run(Scene, env_args={"kind": "gauges"}, episodes=3, out="a")
    result = rollcast.verify("a", env=functools.partial(Scene, change=lambda state: state * [1, 1, 2]), workers=0)
    assert result.differing[0]["cause"] == "change" and "rounding" not in result.causes


def test_another_action_space_is_named_by_its_shape():
    run("MountainCar-v0", episodes=1, max_steps=5, out="a")
    (found,) = rollcast.verify("a", env="MountainCarContinuous-v0", workers=0).differing
    assert "the actions have the shape (), but the environment takes (1,)" in found["detail"]


def test_the_size_of_a_difference_is_reported(dense):
    first = verify(dense, bonus=0.5).differing[0]
    assert (
        first["size"] == pytest.approx(0.5) and first["stored"]["reward_sum"] == rollcast.open(dense).row(0)["return"]
    )
    assert first["replayed"]["reward_sum"] - first["stored"]["reward_sum"] == pytest.approx(0.5)


def test_a_change_in_what_counts_as_success_is_found(dense):
    successes = [row["episode"] for row in rollcast.open(dense).rows() if row["success"]]
    found = verify(dense, goal=2).differing
    assert successes and [(each["episode"], each["what"], each["cause"]) for each in found] == [
        (episode, "success", "change") for episode in successes
    ]


def test_rounding_noise_that_grows_is_never_called_a_change(dense, sparse):
    result = verify(dense, noise=1e-15)
    assert result.causes.keys() == {"rounding"} and len(result.differing) >= 10  # in some, it does not grow enough
    result = verify(sparse, noise=1e-15)
    assert len(result.differing) > 50 and result.causes.keys() <= {"rounding", "unclear"}


def test_with_sparse_rewards_the_fingerprints_locate_a_change(sparse):
    assert verify(sparse).differing == []
    result = verify(sparse, kick_at=50)
    steps = [each["step"] for each in result.differing]
    assert len(steps) == 64 and min(steps) == 50 and max(steps) < 100
    assert result.causes == {"unclear": 64} and "Up to step 14 it agrees exactly" in result.differing[14]["evidence"]
    assert verify(sparse, kick_at=0).differing[0]["cause"] == "change"


@pytest.mark.parametrize("options", [{}, {"envs_per_worker": 3, "policy": push_in_chunks, "latency": 2}])
def test_fingerprints_are_those_of_their_steps_whatever_the_slots_do(options):
    summary = run(Counter, episodes=40, env_args={"length": 300}, **options)
    with reading(Path(summary.folder)) as ledger:
        for episode in range(40):
            job = ledger.replay_job(episode)
            found = job.trace.fingerprints_by_step()
            assert next(iter(found)) == episode % 64 and 5 <= len(found) <= 7
            assert all(
                each.tolist() == [job.seed >> 16, job.seed & 0xFFFF, step + 1] for step, (each, _) in found.items()
            )


@pytest.mark.parametrize("name", ["run", "cases", "generation"])
def test_it_works_on_the_first_releases_runs(name):
    shutil.copytree(ROOT / "tests/stored/format-1" / name, name)
    description = run_folder.read_description(Path(name))
    run_folder.write_json(Path(name, "run.json"), description | {"versions": {"numpy": "1.0.0", "absent": "1"}})
    result = rollcast.verify(name, workers=0, trust_code=True)
    assert result.checked == rollcast.open(name).summary.episodes and result.differing == []
    assert result.versions == {"numpy": {"run": "1.0.0", "now": np.__version__}}


def test_it_replays_in_another_interpreter(dense):
    result = rollcast.verify(dense, 3, python=sys.executable, workers=0)
    assert (result.checked, result.differing, result.versions, result.python) == (3, [], {}, sys.executable)


def test_episodes_are_taken_from_every_case_and_errors_are_counted():
    cases = [{"name": "a"}, {"name": "b", "env_args": {"fails_at": 20}}, {"name": "c", "options": {"bonus": 1}}]
    summary = run(Timed, cases=cases, episodes=20)
    result = rollcast.verify(summary.folder, 6, env=lambda fails_at=None: Counter(), workers=0)
    assert [rollcast.open(summary.folder).row(each["episode"])["group"] for each in result.differing] == ["c", "c"]
    assert list(result.skipped.values()) == [summary.errors] and summary.errors


def test_an_environment_that_differs_each_time_is_not_taken_for_a_change():
    result = rollcast.verify(run(Counter, episodes=3).folder, env=Unseeded, workers=0)
    assert result.causes == {"unrepeatable": 3}


@pytest.mark.parametrize(
    ("env", "options", "words"),
    [
        (Unseeded, {}, "do not give the same episode"),
        (Counter, {"seeding": "worker"}, "without --seeding worker"),
        (Counter, {"keep_actions": "ranked"}, "--keep-actions ranked dropped"),
        ("gymnasium.vector:CartPole-v1", {}, "steps a whole batch"),
    ],
)
def test_a_run_that_cannot_be_replayed_is_refused_and_left_alone(env, options, words):
    folder = run(env, episodes=4, **options).folder
    before = contents(folder)
    with pytest.raises(rollcast.InputError, match=words):
        rollcast.verify(folder, env=env, workers=0)
    assert contents(folder) == before


@pytest.mark.parametrize(("levels", "bonus", "cause"), [(4, 0, "unclear"), (40, 0, "change"), (4, 1, "change")])
def test_images_that_differ_as_a_renderers_do_are_no_change_and_hide_none(levels, bonus, cause):
    def camera(levels, bonus):
        env = gym.wrappers.TransformReward(Counter(length=3), lambda reward: reward + bonus)
        image, space = np.full((64, 64, 3), 100 + levels, np.uint8), gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)
        return gym.wrappers.TransformObservation(env, lambda _: image, space)

    run(lambda: camera(0, 0), episodes=2, out="a")
    assert rollcast.verify("a", env=lambda: camera(levels, bonus), workers=0).causes == {cause: 2}
