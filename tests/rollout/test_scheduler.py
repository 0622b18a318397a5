import itertools
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollcast.data.records import Fault, Span
from rollcast.rollout.episode_work import StepGoal
from rollcast.rollout.scheduler import Scheduler

EVENTS = ["deal", "finish", "repeat", "die", "node dies"]


@settings(max_examples=150)
@given(
    st.lists(st.integers(1, 30), min_size=1, max_size=3),
    st.integers(1, 5),
    st.lists(st.tuples(st.sampled_from(EVENTS), st.integers(0, 3)), max_size=80),
    st.randoms(),
)
def test_any_order_of_deliveries_deaths_and_repeats_settles_each_episode_once(sizes, width, events, chance):
    starts = list(itertools.accumulate(sizes, initial=0))
    spans = [Span(group, starts[group], 7 * group, size) for group, size in enumerate(sizes)]
    scheduler = Scheduler(spans, dict.fromkeys(range(len(sizes)), width))
    held, sent, settled = {worker: [] for worker in range(4)}, [], []

    def deliver(worker, episodes):
        accepted = np.array(episodes, int)[scheduler.complete(worker, np.array(episodes, int))].tolist()
        held[worker] = [episode for episode in held[worker] if episode not in accepted]
        settled.extend(accepted)

    fault_free = itertools.islice(
        itertools.cycle([("deal", 0), ("finish", 0), *(("finish", n) for n in (1, 2, 3))]), 5000
    )
    for event, worker in itertools.chain(events, itertools.takewhile(lambda _: scheduler.unfinished, fault_free)):
        if event == "deal" and (jobs := scheduler.lease(worker, 4)):
            assert not set(jobs.episodes) & {*settled, *itertools.chain(*held.values())}
            assert (jobs.indices == jobs.episodes - starts[jobs.group] + 7 * jobs.group).all()
            held[worker] += jobs.episodes.tolist()
        elif event == "finish" and held[worker]:
            sent.append((worker, chance.sample(held[worker], chance.randint(1, len(held[worker])))))
            deliver(*sent[-1])
        elif event == "repeat" and sent:
            deliver(*chance.choice(sent))
        elif event in ("die", "node dies"):
            sent.append((worker, held[worker]))  # its last report may still arrive
            settled += scheduler.lose(worker, blame=int(event == "die"))
            held[worker] = []
    assert sorted(settled) == list(range(sum(sizes))) and scheduler.unfinished == 0


@pytest.mark.parametrize("kind", ["crash", "unexplained death", "batched policy error"])
@given(st.sets(st.integers(0, 59), max_size=5))
def test_only_the_episodes_that_cause_faults_become_errors(kind, poisoned):
    scheduler, finished, failed = Scheduler([Span(0, 0, 0, 60)], {0: 4}), [], []
    for worker in itertools.takewhile(lambda _: scheduler.unfinished, [0, 1] * 500):
        episodes = jobs.episodes.tolist() if (jobs := scheduler.lease(worker, 2)) else []
        if poisoned.isdisjoint(episodes):
            scheduler.complete(worker, np.array(episodes, int))
            finished += episodes
        elif kind == "batched policy error":
            faults = [Fault(episode, 0, "", certain=False) for episode in episodes]
            failed += [fault.episode for fault in scheduler.fail(worker, faults)]
        else:
            failed += scheduler.lose(worker, blame=2 if kind == "crash" else 1)
    assert (sorted(failed), sorted(finished)) == (sorted(poisoned), sorted(set(range(60)) - poisoned))


def test_a_short_run_is_spread_over_all_workers():
    scheduler = Scheduler([Span(0, 0, 0, 16)], {0: 16})
    assert [len(scheduler.lease(worker, 8).episodes) for worker in range(8)] == [2] * 8


@pytest.mark.parametrize(("time_share", "depth"), [(3.0, 7), (1.0, 7), (0.25, 25), (0.0, 121)])
def test_a_worker_that_ran_out_of_jobs_early_gets_enough_for_three_whole_calls(time_share, depth):
    scheduler = Scheduler([Span(0, 0, 0, 10_000)], {0: 4})
    scheduler.complete(0, scheduler.lease(0, 2).episodes, time_share)
    assert np.bincount(scheduler.lease(0, 2).indices % 4).tolist() == [depth] * 4


def test_a_fast_group_does_not_let_one_worker_take_much_of_the_next():
    scheduler = Scheduler([Span(0, 0, 0, 8), Span(1, 8, 0, 1000)], {0: 4, 1: 4})
    scheduler.complete(0, scheduler.lease(0, 2).episodes, time_share=0.01)
    jobs = scheduler.lease(0, 2)
    assert (jobs.group, len(jobs.episodes)) == (1, 8)


@pytest.mark.slow
def test_ten_thousand_actors_with_deaths():
    count, workers, chance = 400_000, 10_000, random.Random(0)
    scheduler, times_settled, used = Scheduler([Span(0, 0, 0, count)], {0: 16}), np.zeros(count, int), set()
    while scheduler.unfinished:
        leased = {worker: jobs for worker in range(workers) if (jobs := scheduler.lease(worker, workers))}
        used |= leased.keys()
        for worker in chance.sample(list(leased), len(leased)):
            if chance.random() < 0.02:
                assert scheduler.lose(worker, blame=0) == []
            episodes = leased[worker].episodes
            times_settled[episodes[scheduler.complete(worker, episodes)]] += 1
    assert (times_settled == 1).all() and len(used) == workers


@given(
    st.lists(st.integers(1, 9), min_size=40, max_size=40), st.integers(1, 40), st.sampled_from([None, 9]), st.randoms()
)
def test_a_step_goal_is_the_shortest_prefix_in_any_order(lengths, steps, limit, chance):
    expected = next(count for count, total in enumerate(itertools.accumulate(lengths), 1) if total >= steps)
    goal = StepGoal([Span(0, 0, 0, 1000)], steps, limit, floor=0)
    for episode in chance.sample(range(40), 40):
        goal.finish([episode], [lengths[episode]])
        assert goal.first_undecided <= expected
    assert goal.met and goal.first_undecided == expected


@pytest.mark.parametrize(("shortest", "most_spare"), [(1000, 0), (500, 3)])
def test_a_step_goal_starts_few_episodes_that_it_will_drop(shortest, most_spare):
    lengths = np.random.default_rng(0).integers(shortest, 1001, 200).tolist()
    needed = next(count for count, total in enumerate(itertools.accumulate(lengths), 1) if total >= 70_000)
    goal, started = StepGoal([Span(0, 0, 0, 1000)], 70_000, 1000, floor=0), 0
    for episode in range(needed):
        started = max(started, min(goal.horizon(workers=2, width=16), episode + 32))
        assert started > episode
        goal.finish([episode], [lengths[episode]])
    assert goal.met and started <= needed + most_spare


def test_an_episode_that_is_put_back_is_not_held_up_by_a_later_one():
    scheduler = Scheduler([Span(0, 0, 0, 100)], {0: 1})
    assert scheduler.lease(0, 1).episodes.tolist() == [0, 1]
    scheduler.fail(0, [Fault(episode, episode, "x") for episode in (0, 1)])
    assert scheduler.lease(0, 1, horizon=1).episodes.tolist() == [0]
