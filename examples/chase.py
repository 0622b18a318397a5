"""A policy for the adversaries of MPE's simple_tag: each runs at the prey. docs/agents.md has the command."""

LEFT, RIGHT, DOWN, UP = 1, 2, 3, 4


def chase(observation):
    x, y = observation[12:14]  # the way to the prey
    if abs(x) > abs(y):
        return RIGHT if x > 0 else LEFT
    return UP if y > 0 else DOWN
