import numpy as np
import pytest
import torch
from gymnasium import spaces
from toys import Counter

from rollcast.learner.hyperparameters import Hyperparameters
from rollcast.learner.ppo import Ppo, advantages


def test_advantages_against_literal_numbers():
    """Three columns: play goes on, terminates at step 1, and is truncated at step 1."""
    rewards, values, following = (
        np.tile(np.array(each, float)[:, None], 3) for each in ([1, 2, 3], [4, 2, 6], [2, 10, 8])
    )
    ended = np.array([[0, 0, 0], [0, 1, 1], [0, 0, 0]], bool)
    found = advantages(rewards, values, following, ended & [False, True, False], ended, gamma=0.5, lam=0.5)
    assert found.T.tolist() == [[-0.6875, 5.25, 1], [-2, 0, 1], [-0.75, 5, 1]]


def test_the_optimiser_is_clipped_adam():
    ppo = Ppo(Counter.observation_space, Counter.action_space, Hyperparameters(), 0, "cpu")
    reference = ppo._flat.clone().requires_grad_()
    adam = torch.optim.Adam([reference], lr=0.01, eps=1e-5)
    for scale in (1, 1e-4, 3):
        reference.grad = ppo._gradient.copy_(scale * torch.randn(len(reference))).clone()
        torch.nn.utils.clip_grad_norm_(reference, 0.5)
        adam.step()
        ppo._step(0.01)
    assert torch.nn.utils.parameters_to_vector(ppo.network.parameters()).tolist() == pytest.approx(
        reference.tolist(), abs=1e-6
    )


@pytest.mark.parametrize("space", [spaces.Discrete(3), spaces.Box(-1, 1, (2,))])
def test_the_gradient_by_hand_is_autograds(space):
    torch.manual_seed(0)
    ppo = Ppo(Counter.observation_space, space, Hyperparameters(entropy=0.1), 0, "cpu")
    ppo._flat += 0.1 * torch.randn(len(ppo._flat))
    choices = torch.randn(99, 2) if space.shape else torch.randint(3, (99,))
    columns = [choices, torch.randn(99) / 2 - 1.5, torch.randn(99), torch.randn(99), torch.randn(99, 3)]
    assert ppo._by_hand
    ppo._differentiate(columns, np.arange(99))
    found, ppo._by_hand = ppo._gradient.tolist(), None
    ppo._differentiate(columns, np.arange(99))
    assert found == pytest.approx(ppo._gradient.tolist(), abs=1e-6)
