import gymnasium as gym
import numpy as np
import pytest
from helpers import rows, video_frames
from toys import Counter, Dreamlike

import rollcast


def counting(observations, state, **kwargs):
    """Acts with the step that it saw, and with the number of its own calls."""
    calls = (state or 0) + 1
    return {"action": np.stack([observations["t"], np.full(len(observations["t"]), calls)], 1).astype(float)}, calls


def listen(driver):
    heard = {"reset": [], "step": [], "episode": []}
    for name, log in heard.items():
        getattr(driver, f"on_{name}")(lambda *args, log=log, **kwargs: log.append((*args, kwargs)))
    return heard


@pytest.mark.parametrize("place", ["here", "lazy", "actors"])
@pytest.mark.slow
def test_transitions_hold_the_action_that_led_to_them(place):
    envs = [Dreamlike(2, place == "lazy"), Dreamlike(3)]
    if place == "actors":
        envs = rollcast.make_vec(envs, workers=2, best=1)
    driver = rollcast.Driver(envs, tag="x")
    heard = listen(driver)
    driver(counting, episodes=2)
    assert [kwargs for _, kwargs in heard["reset"]] == [{"worker": n, "tag": "x"} for n in (0, 1, 0)]
    assert [(int(each["t"]), kwargs["worker"]) for each, kwargs in heard["step"]] == [
        (1, 0), (1, 1), (2, 0), (2, 1), (1, 0), (3, 1)
    ]  # fmt: skip
    episode, kwargs = heard["episode"][1]
    assert kwargs == {"tag": "x"}
    assert episode["action"].tolist() == episode["echo"].tolist() == [[0, 0], [0, 1], [1, 2], [2, 3]]
    assert episode["reward"].tolist() == [0, 0.5, 0.5, 0.5] and episode["is_last"].tolist() == [0, 0, 0, 1]
    types = {"t": "int32", "echo": "float32", "action": "float32", "image": "uint8", "is_first": "bool"}
    assert all(record[name].dtype == kind for name, kind in types.items() for record in (episode, heard["step"][0][0]))
    if place == "actors":
        envs.close()
        assert [(row["length"], row["return"]) for row in rows(envs.folder)] == [(2, 1.0), (3, 1.5)]
        assert np.abs(video_frames(envs.summary, envs.summary.videos[0]).mean((1, 2, 3)) - [0, 40, 80, 120]).max() < 4


def test_both_counts_are_met_and_it_carries_on_until_reset():
    driver = rollcast.Driver([Dreamlike(5)])
    heard = listen(driver)
    for counts, steps, calls in (({}, 0, None), ({"steps": 2}, 2, 2), ({"steps": 1, "episodes": 1}, 5, 5)):
        driver(counting, **counts)
        assert len(heard["step"]) == steps and (not steps or heard["step"][-1][0]["action"][1] == calls)
    driver(counting, steps=7, episodes=1)
    assert (len(heard["step"]), len(heard["episode"]), len(heard["reset"])) == (12, 2, 3)
    driver.reset()
    driver(counting, steps=1)
    assert len(heard["reset"]) == 4 and heard["step"][-1][0]["action"].tolist() == [0, 1]


def test_an_interrupted_callback_costs_the_others_nothing():
    driver, failures = rollcast.Driver([Dreamlike(1), Dreamlike(1)]), [KeyboardInterrupt()]

    @driver.on_episode
    def interrupted(episode):
        if failures:
            raise failures.pop()

    heard = listen(driver)
    with pytest.raises(KeyboardInterrupt):
        driver(counting, episodes=2)
    driver(counting, episodes=2)
    assert len(heard["episode"]) == len(heard["step"]) == 4


def test_modes_reach_on_episode_and_extra_outputs_are_kept():
    driver = rollcast.Driver([Dreamlike(1), Dreamlike(2)], modes=np.array(["train", "eval"]))
    heard = listen(driver)
    driver(lambda seen, state: (counting(seen, state)[0] | {"logp": np.full(2, -1.0)}, None), episodes=3)
    assert [(mode, each["logp"].tolist()) for each, mode, _ in heard["episode"]][1:] == [
        ("train", [0, -1]),
        ("eval", [0, -1, -1]),
    ]


@pytest.mark.parametrize("hosted", [False, True])
def test_gymnasium_environments_are_adapted(hosted):
    envs = [gym.wrappers.TimeLimit(Counter(length=length), 3) for length in (2, 9)]
    envs = rollcast.make_vec(envs, workers=0, best=0) if hosted else envs
    driver = rollcast.Driver(envs)
    heard = listen(driver)
    driver(lambda seen, state: ({"action": seen["observation"][:, 2].astype(int)}, state), episodes=2)
    ended, cut_short = (each for each, _ in heard["episode"])
    assert ended["is_terminal"].tolist() == [0, 0, 1] and cut_short["is_terminal"].tolist() == [0, 0, 0, 0]
    assert cut_short["action"].tolist() == [0, 0, 1, 2] and cut_short["action"].dtype == np.int32
    assert np.diff(cut_short["reward"][1:]) == pytest.approx([1 / 8] * 2) and cut_short["is_first"][0]
    if hosted:
        envs.close()


@pytest.mark.parametrize(
    ("envs", "modes", "policy", "message"),
    [
        ([], None, counting, "list of environments"),
        ([object()], None, counting, "act_space"),
        ([Dreamlike()], ["a", "b"], counting, "one for each"),
        ([Dreamlike()], None, lambda seen, state: np.zeros((1, 2)), "actions, state"),
        ([Dreamlike()], None, lambda seen, state: ({"action": np.zeros(2)}, None), "needs 1 rows"),
        ([Counter()], None, lambda seen, state: ({"move": np.zeros(1)}, None), "lack"),
    ],
)
def test_bad_input_is_named(envs, modes, policy, message):
    with pytest.raises(rollcast.InputError, match=message):
        rollcast.Driver(envs, modes=modes)(policy, steps=1)
