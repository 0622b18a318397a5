"""Arrays that share memory still do so in the copies that are played."""

import pickle

import numpy as np
import pytest
from helpers import collect
from toys import Counter

from rollcast.policies.copying import Copier
from rollcast.standalone.instances import copy_of_env
from rollcast.usercode import dumps_with_sources

COPIES = {
    "policy": lambda value: Copier(value).copy(),
    "environment": copy_of_env,
    "worker": lambda value: pickle.loads(dumps_with_sources(value)),
}


@pytest.mark.parametrize("way", COPIES)
@pytest.mark.parametrize("order", "CF")
def test_views_stay_linked_and_leave_the_original_alone(way, order):
    base = np.array(np.arange(12.0).reshape(3, 4), order=order)
    cuts = [lambda a: a, lambda a: a[1], lambda a: a.T[::-1], lambda a: a[:, 1:3]]
    copies = COPIES[way](COPIES[way]([cut(base) for cut in cuts]))
    copies[0] += 100
    assert [each.tolist() for each in copies] == [cut(np.arange(100, 112).reshape(3, 4)).tolist() for cut in cuts]
    assert base.max() == 11


@pytest.mark.parametrize("way", COPIES)
def test_views_stay_linked_without_their_base(way):
    data = np.arange(100)
    first, second = COPIES[way](COPIES[way]([data[10:14], data[15:11:-1]]))
    first += 100
    assert (first.tolist(), second.tolist(), data.max()) == ([110, 111, 112, 113], [15, 14, 113, 112], 99)


def test_only_the_memory_that_is_shared_is_sent():
    data = np.zeros((10**5, 2))
    assert len(dumps_with_sources([data[::1000, 0], data[::1000, 1]])) < 3000
    assert len(dumps_with_sources([data[:5], data[2:7], data[-5:]])) < 3000


def test_a_class_is_sent_without_running_its_descriptors():
    class Setting:
        def __get__(self, instance, owner):
            return instance.value

    class Holder:
        value, setting = 3, Setting()

    assert pickle.loads(dumps_with_sources(Holder))().setting == 3


class Viewing:
    def __init__(self, size):
        self.state = np.zeros(size, int)
        self.steps = self.state[:1]

    def __call__(self, observation):
        self.steps += 1
        return (self.state[0] - 1) % 3


class ViewedCounter(Counter):
    def __init__(self):
        super().__init__()
        self.state = np.zeros(3, np.float32)
        self.time = self.state[2:]

    def observe(self):
        self.time[0] = self.t
        return self.state.copy()


@pytest.mark.parametrize(("size", "workers"), [(2, 0), (10**5, 0), pytest.param(2, 1, marks=pytest.mark.slow)])
def test_a_built_environment_and_a_policy_play_as_in_a_plain_loop(size, workers):
    episodes, _ = collect(ViewedCounter(), Viewing(size), count=6, workers=workers)
    for each in episodes:
        assert each.observations[:, 2].tolist() == list(range(each.length + 1))
        assert each.actions.tolist() == [step % 3 for step in range(each.length)]
