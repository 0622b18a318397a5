from parts import jobs, seed_of

from rollcast.actors.job_queues import JobQueues
from rollcast.core.groups import EnvTraits, Group


def test_long_queues_keep_their_order_across_additions():
    queues, taken = JobQueues(Group(traits=EnvTraits(width=3)), 0), []
    queues.add(jobs(range(500), shift=7))
    taken += [queues.pop(1) for _ in range(70)]
    queues.add(jobs([502, 505], shift=7))
    while queues.by_slot[1]:
        taken.append(queues.pop(1))
    assert taken == [(index + 7, index, seed_of(index)) for index in range(1, 506, 3)]
