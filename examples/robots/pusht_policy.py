"""A baseline for PushT that finds the block in an image and pushes it to the middle. It does not turn the block."""

import numpy as np

import rollcast

SIDE, GOAL, BLOCK_COLOUR = 512, np.array([224.0, 288.0]), (143, 163, 184)


def act(observation):
    image, agent = observation["image"], observation["observation"][:2]
    rows, columns = np.nonzero(np.abs(image.astype(int) - BLOCK_COLOUR).max(axis=2) < 12)
    block = np.array([columns.mean(), rows.mean()]) * SIDE / len(image) if len(rows) else GOAL
    to_goal, to_agent = complex(*GOAL - block), complex(*agent - block)
    turn = np.angle(-to_goal / to_agent)  # how far the agent is from standing behind the block
    if abs(to_goal) < 12:
        path = np.full(8, to_agent)
    elif abs(turn) > 0.5:
        path = 110 * np.exp(1j * (np.angle(to_agent) + np.linspace(0, np.clip(turn, -2, 2), 8)))
    else:
        path = to_agent + np.linspace(0.3, 1, 8) * to_goal / abs(to_goal) * min(abs(to_goal), 60)
    return rollcast.Chunk((block + np.stack([path.real, path.imag], axis=1)).clip(0, SIDE))


def covers_half(episode):
    """A milder test of success than PushT's own, which asks for 95% of the target."""
    return episode.rewards.max() > 0.5
