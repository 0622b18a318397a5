"""A stored run holds this file's checksum: never edit it."""

import numpy as np


class Constant:
    """Always plays the action that its weights name."""

    def __init__(self, observation_space, action_space):
        self.action = 0

    def set_weights(self, weights):
        self.action = int(weights["action"])

    def act(self, observations, context):
        return np.full(len(observations), self.action)
