import numpy as np
import torch
from gymnasium import spaces
from toys import Counter

import rollcast
from rollcast.learner.hyperparameters import Hyperparameters
from rollcast.learner.ppo import Ppo, advantages
from rollcast.policies.ppo import TRAINING_POLICY
from rollcast.policies.weights import snapshot


def test_advantages_against_literal_numbers():
    """Three columns: play goes on, terminates at step 1, and is truncated at step 1."""
    rewards, values, following = (
        np.tile(np.array(each, float)[:, None], 3) for each in ([1, 2, 3], [4, 2, 6], [2, 10, 8])
    )
    ended = np.array([[0, 0, 0], [0, 1, 1], [0, 0, 0]], bool)
    found = advantages(rewards, values, following, ended & [False, True, False], ended, gamma=0.5, lam=0.5)
    assert found.T.tolist() == [[-0.6875, 5.25, 1], [-2, 0, 1], [-0.75, 5, 1]]


def test_a_restored_learner_goes_on_exactly_as_the_first_would():
    with rollcast.Rollout(Counter, TRAINING_POLICY, workers=0, best=0) as rollout:
        first, second = (
            Ppo(Counter.observation_space, Counter.action_space, Hyperparameters(), 0, "cpu") for _ in "ab"
        )
        rollout.set_weights(first.network)
        (fragment,) = rollout.fragments(16, 4, count=1)
    first.update(fragment, 0)
    second.restore(snapshot(first.network), saved := snapshot(first.optimiser))
    assert saved["step"] > 0 and saved["square"].any()
    for each in (first, second):
        each.update(fragment, 0.5)
    assert all(map(torch.equal, first.network.parameters(), second.network.parameters()))


def test_an_integer_box_gets_whole_actions():
    class Counts(Counter):
        action_space = spaces.Box(0, 5, (), np.int64)

    with rollcast.Rollout(Counts, TRAINING_POLICY, workers=0, best=0) as rollout:
        rollout.set_weights(Ppo(Counts.observation_space, Counts.action_space, Hyperparameters(), 0, "cpu").network)
        (fragment,) = rollout.fragments(16, 4, count=1)
    assert fragment.actions.tolist() == fragment.extras["choice"][..., 0].clip(0, 5).round().tolist()
