import numpy as np
from parts import jobs, seed_of

from rollcast.actors.slot_jobs import SlotJobs
from rollcast.data.groups import EnvTraits, Group


def test_long_queues_keep_their_order_across_additions():
    queues, taken = SlotJobs(Group(traits=EnvTraits(width=3)), 0), []
    queues.add(jobs(range(500), shift=7))
    taken += [(queues.ahead[1] or queues.look_ahead(1)).pop() for _ in range(70)]
    queues.remove(np.array([0, 69, 0]))
    queues.add(jobs([502, 505], shift=7))
    while waiting := queues.ahead[1] or queues.look_ahead(1):
        taken.append(waiting.pop())
    assert taken == [(index + 7, index, seed_of(index)) for index in range(1, 506, 3)]
