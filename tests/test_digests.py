import pytest

from rollcast.digests import Definitions, path_checksum

HEAD = "import argparse, collections, dataclasses, functools, logging, os, time, gymnasium as gym, numpy as np, torch\n"
# Each defines `act`, with a place for a value.
CHANGES = [
    "CONFIG = {{'a': 1, 'b': {}}}\nact = lambda: dict(**CONFIG, c=CONFIG['a'])",
    "TABLE = {{'a': 1, 'b': {}}}\nact = lambda key: TABLE['a'] + TABLE[key]",
    "act = functools.partial(lambda id, **more: id, id=0, gravity={})",
    "class Agent:\n def act(self): return self.rate\n def decay(self): self.rate /= 2\nact = Agent()\nact.rate = {}",
    "space = gym.spaces.Discrete({})\nact = lambda: space",
    "env = gym.make('Pendulum-v1', g={})\nact = lambda: env",
    "squash = [0, torch.relu, torch.sigmoid][{}]\nact = lambda x: squash(x)",
    "table = dict.fromkeys(range(300_000), 0) | {{-1: {}}}\nact = lambda x: table[x]",
    "ring = [[] for _ in range(99)]\nfor n, node in enumerate(ring): node += ring[n - 3 : n]\n"
    "ring[0].append(ring[-1])\nring[50].append({})\nstart = ring[-1]\nact = lambda: start",
    "log, level = logging.getLogger('mine'), {}\nact = lambda: log.debug(level)",
]
NO_CHANGES = [
    "@dataclasses.dataclass\nclass Config:\n gain: int = 1\n episodes: int = {}\n"
    "config = Config()\nact = lambda: config.gain",
    "START, name = time.time(), f'run-{{time.time()}}'\nact = lambda: (START, name) # {}",
    "os.environ['UNRELATED'] = '{}'\nenviron = os.environ\nact = lambda: environ.get('LEVEL')",
    "table = collections.defaultdict(lambda: np.zeros(2), a=np.ones(2))\ntable[{}]\nact = lambda x: table[x]",
    "api_key = 'key {}'\nact = lambda: api_key",
    "np.savez('a.npz', a=[{}])\nwith np.load('a.npz') as closed: pass\nhuge = 10**5000\nact = lambda: (closed, huge)",
]


def checksums(code, value):
    exec(HEAD + code.format(value), names := {"__name__": "script"})
    read = Definitions([("act", names["act"])])
    assert read.code
    return read.code, read.values


@pytest.mark.parametrize("code", CHANGES)
def test_what_the_code_can_read_counts(code):
    assert checksums(code, 1) == checksums(code, 1) != checksums(code, 2)


@pytest.mark.parametrize("code", NO_CHANGES)
def test_what_changes_no_episode_does_not_count(code, monkeypatch):
    monkeypatch.setenv("UNRELATED", "")
    assert checksums(code, 1) == checksums(code, 2)


def test_a_large_file_among_many_small_ones_is_read_whole(tmp_path):
    for number in range(100):
        (tmp_path / f"{number}.txt").write_text("x")
    checksums = set()
    for place in range(5000, 5010):
        (tmp_path / "table.bin").write_bytes(bytes(place) + b"x" + bytes(10_000 - place))
        checksums.add(path_checksum(tmp_path, most_bytes=20_000))
    assert len(checksums) == 10
