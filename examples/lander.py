"""A rule-based controller for LunarLander-v3.

rollcast run LunarLander-v3 --policy examples/lander.py:Pilot --episodes 1000 --worst 3
"""

import numpy as np

COAST, TURN_LEFT, MAIN_ENGINE, TURN_RIGHT = range(4)


class Pilot:
    """Leans towards the pad, and holds a sink rate that shrinks as the ground comes near."""

    def __init__(self, observation_space, action_space):
        pass

    def act(self, observations, context):
        x, height, drift, climb, angle, spin, left_leg, right_leg = observations.T
        wanted_angle = np.clip(0.7 * x + 1.2 * drift, -0.35, 0.35)
        turn = (wanted_angle - angle) - 0.9 * spin
        wanted_climb = -0.1 - 0.55 * np.maximum(height - 0.7 * np.abs(x), -0.1)
        lift = wanted_climb - climb

        actions = np.full(len(x), COAST)
        actions[turn > 0.04] = TURN_LEFT
        actions[turn < -0.04] = TURN_RIGHT
        actions[(lift > 0) & (lift > 0.5 * np.abs(turn))] = MAIN_ENGINE
        actions[(left_leg > 0) | (right_leg > 0)] = COAST
        return actions
