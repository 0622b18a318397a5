"""One plug-in of each kind. After `pip install examples/plugin`:

echo "[[0.0], [1.0]]" > right.linear
rollcast run walk:Long --policy right.linear --track tally --out runs/walk
rollcast export runs/walk --to jsonl
"""

import functools
import json

import numpy as np
from gymnasium import spaces

import rollcast

GOALS = {"Short": 8, "Long": 24}


class Walk(rollcast.EnvBatch):
    """Each slot walks left or right along a line, from a place that its seed chooses, until it reaches the goal."""

    def __init__(self, spec, render=False, *, goal):
        super().__init__(spec, render)
        self.set_spaces((spaces.Box(0, goal, (1,), np.float32), spaces.Discrete(2)))
        self.goal, self.steps = goal, np.zeros(self.group.width, int)

    def reset(self, slot, seed, index):
        self.observations[slot], self.steps[slot] = 1 + seed % (self.goal - 1), 0

    def step(self, active, actions):
        places = self.observations[:, 0]
        places[active] = np.maximum(0, places[active] + 2 * actions[active] - 1)
        self.steps += active
        arrived, late = places == self.goal, self.steps == (self.group.max_steps or 100)
        ended = np.flatnonzero(active & (arrived | late)).tolist()
        ends = [rollcast.EpisodeEnd(slot, bool(arrived[slot]), bool(late[slot])) for slot in ended]
        return arrived - 0.01, ends

    def render(self, slot, final, args):
        frame = np.full((16, 8 * (self.goal + 1), 3), 60, np.uint8)
        frame[:, 8 * int(self.observations[slot, 0]) :][:, :8] = 255, 160, 0
        return frame


def find_walk(name):
    if name not in GOALS:
        raise rollcast.InputError(f"There is no walk {name!r}. Choose {' or '.join(GOALS)}.")
    return functools.partial(Walk, goal=GOALS[name])


def load_linear(path):
    """The file is a JSON matrix, with a row for each action."""
    weights = np.array(json.loads(path.read_text()))
    return lambda observation: int((weights @ observation).argmax())


def write_json_lines(export, path):
    with path.open("w") as file:
        for episode in export.episodes():
            steps = {"observations": episode.observations.tolist(), "actions": episode.actions.tolist()}
            print(json.dumps({"episode": episode.number, **steps}), file=file)


JSON_LINES = rollcast.ExportFormat(write_json_lines, ".jsonl", holds_observations=True)


class Tally:
    """Lists the episodes in a file beside the run folder."""

    def __init__(self, folder):
        self.file = folder.with_name(f"{folder.name}-tally.txt").open("a")

    def add(self, row):
        print(row["episode"], row["return"], file=self.file, flush=True)

    def close(self, summary):
        self.file.close()
