"""The streams of episodes and fragments that a learner reads."""

import asyncio
import os
import signal
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from helpers import frames, rows
from processes import holds_ledger, hosts_under, wait_until
from toys import Counter, Recurrent, length_for

import rollcast


class Constant:
    """Plays the action that its weights name, and reports what it saw."""

    def __init__(self, *spaces):
        self.action = 0

    def set_weights(self, weights):
        self.action = int(weights["action"][0])

    def act(self, observations, context):
        return rollcast.Decision(np.full(len(observations), self.action), {"seen": observations})


def rollout_of(env=Counter, policy=Constant, **options):
    return rollcast.Rollout(env, policy, **{"workers": 0, "best": 0, "envs_per_worker": 2} | options)


def gather(workers, count=12, normalize=False):
    with rollout_of(workers=workers, max_lag=0, max_steps=15) as rollout:
        if normalize:
            rollout.normalize(rewards=True)
        fragments = []
        for fragment in rollout.fragments(7, 6, count):
            fragments.append(fragment)
            rollout.set_weights({"action": np.array([len(fragments) % 3])})
    return fragments, rollout


def test_fragments_are_correct_and_contiguous_and_carry_final_observations():
    fragments, rollout = gather(workers=2)
    whole = {
        name: np.concatenate([getattr(each, name) for each in fragments])
        for name in vars(fragments[0])
        if name not in ("extras", "number", "stream")
    }
    seen, ended = whole["observations"], whole["terminated"] | whole["truncated"]
    assert {each.observations.shape for each in fragments} == {(7, 6, 3)} and whole["active"].all()
    assert (whole["next_observations"] == seen + np.array([0, 0, 1])).all()
    assert (seen[1:] == whole["next_observations"][:-1])[~ended[:-1]].all() and (
        whole["first"] == (seen[..., 2] == 0)
    ).all()
    assert (
        whole["terminated"]
        == (seen[..., 2] + 1 == length_for(seen[..., 0].astype(int) << 16 | seen[..., 1].astype(int)))
    ).all()
    assert (whole["truncated"] == (seen[..., 2] == 14)).all() and whole["truncated"].any()
    assert (whole["versions"] == np.arange(84)[:, None] // 7).all() and (
        whole["actions"] == whole["versions"] % 3
    ).all()
    assert [row["episode"] for row in rows(rollout.folder)] == sorted(whole["episodes"][ended])
    for row in rows(rollout.folder):
        versions = whole["versions"][whole["episodes"] == row["episode"]]
        assert (row["first_version"], row["last_version"], row["length"]) == (versions[0], versions[-1], len(versions))


@pytest.mark.slow
def test_with_no_lag_fragments_repeat_at_any_number_of_workers_and_statistics_are_exact():
    (raw, plain), (alone, rollout), (spread, _) = gather(0), gather(0, normalize=True), gather(2, normalize=True)
    for one, other in zip(alone, spread, strict=True):
        assert (one.observations == other.observations).all() and (one.rewards == other.rewards).all()
        assert (one.extras["seen"] == one.observations).all()  # the learner sees what the policy saw
    everything = np.concatenate([each.observations for each in raw]).reshape(-1, 3).astype(float)
    assert rollout.statistics["/:mean"] == pytest.approx(everything.mean(axis=0), rel=1e-12)
    assert rollout.statistics["/:variance"] == pytest.approx(everything.var(axis=0), rel=1e-12)
    earlier = everything[:-42]
    assert alone[-1].observations == pytest.approx((raw[-1].observations - earlier.mean(0)) / earlier.std(0), abs=1e-5)
    running, returns = 0, []
    for fragment in raw:
        for rewards, first in zip(fragment.rewards, fragment.first, strict=True):
            returns.append(running := np.where(first, 0, 0.99 * running) + rewards)
    assert alone[-1].rewards == pytest.approx(raw[-1].rewards / np.std(returns))
    assert [row["return"] for row in rows(rollout.folder)] == [row["return"] for row in rows(plain.folder)]


@pytest.mark.slow
def test_statistics_of_whole_episodes_merge_across_actors_and_can_be_frozen():
    with rollout_of(workers=2) as rollout:
        rollout.normalize(rewards=True, gamma=1)
        lengths = [episode.length for episode in rollout.episodes(200)]
        rollout.set_weights(None)
        saved = rollout.statistics
        rollout.normalize(rewards=True, statistics=saved, frozen=True)
        (episode,) = rollout.episodes(1)
        rollout.set_weights(None)
    steps = np.concatenate([np.arange(length) for length in lengths])
    returns = np.concatenate(
        [np.arange(1, row["length"] + 1) * row["return"] / row["length"] for row in rows(rollout.folder)[:200]]
    )
    assert (saved["/:mean"][2], saved["returns:variance"]) == pytest.approx((steps.mean(), returns.var()))
    assert episode.observations[0, 2] == pytest.approx(-steps.mean() / steps.std())
    assert rollout.statistics["/:count"] == len(steps)


@pytest.mark.parametrize("lag", [0, 2])
@pytest.mark.slow
def test_policy_lag_is_bounded_and_weights_are_a_snapshot(lag):
    async def main():
        weights, numbers = {"action": torch.zeros(1)}, []
        async with rollout_of(workers=2, max_lag=lag, best=2) as rollout:
            async for episode in rollout.episodes(30):
                assert (episode.actions == episode.versions % 3).all() and episode.versions[0] >= len(numbers) - lag
                numbers.append(episode.number)
                weights["action"] += len(numbers) % 3
                assert await rollout.set_weights(weights) == len(numbers)
                weights["action"] *= 0
            versions = [30]
            async for fragment in rollout.fragments(4, 4, 10):
                assert fragment.versions.min() >= versions[-1] - lag
                versions.append(await rollout.set_weights(weights))
        assert lag or numbers == list(range(30))
        assert len(rollout.summary.videos) == 2  # earlier weights still replay

    asyncio.run(main())


def test_a_module_takes_weights_in_evaluation_mode_and_a_function_is_refused():
    class Module(torch.nn.Linear):
        def __init__(self, *spaces):
            super().__init__(1, 1)

        def act(self, observations, context):
            return [0 if self.training else int(self.bias.item())] * len(observations)

    with rollout_of(policy=Module) as rollout:
        rollout.set_weights({"weight": torch.ones(1, 1), "bias": torch.tensor([2.0], dtype=torch.bfloat16)})
        assert {action for episode in rollout.episodes(3) for action in episode.actions} == {2}
    with rollout_of(policy=lambda observation: 0) as rollout, pytest.raises(rollcast.InputError, match="set_weights"):
        rollout.set_weights({})


def test_batches_do_not_share_the_state_of_a_policy_given_as_an_object():
    with rollout_of(policy=Recurrent(None, None)) as rollout:
        for fragment in rollout.fragments(5, 6, 4):
            assert (fragment.extras["count"] == fragment.observations[..., 2]).all()


def test_a_stream_that_a_newer_one_ended_raises():
    with rollout_of() as rollout, pytest.raises(rollcast.InputError, match="one stream at a time"):
        for _ in rollout.fragments(4, 2, 50):
            list(rollout.episodes(1))


def test_dropping_the_oldest_is_counted():
    with rollout_of(drop_oldest=True) as rollout:
        stream = iter(rollout.fragments(4, 2, 30))
        next(stream)
        wait_until(lambda: rollout.dropped > 20)
        rest = list(stream)
    assert 1 + len(rest) + rollout.summary.dropped == 30


@pytest.mark.slow
def test_a_replaced_actor_starts_with_the_current_weights():
    with rollout_of(workers=1, max_lag=0, env_args={"length": -1}) as rollout:
        rollout.set_weights({"action": [2]})
        fragments = []
        for fragment in rollout.fragments(5, 2, 3):
            fragments.append(fragment)
            for host in hosts_under(psutil.Process()) if len(fragments) == 2 else ():
                if not holds_ledger(host):
                    host.kill()
    assert [each.observations[0, 0, 2] for each in fragments] == [0, 5, 0] and fragments[2].first[0].all()
    assert all((each.actions == 2).all() for each in fragments)


def test_an_episode_that_breaks_off_is_closed_as_truncated():
    class Brittle(Counter):
        def reward(self, action):
            return 1 // (self.t != 3)

    with rollout_of(Brittle, env_args={"length": 9}) as rollout:
        (fragment,) = rollout.fragments(6, 2, 1)
    assert fragment.active[:, 0].tolist() == [True, True, False] * 2
    assert fragment.truncated[:, 0].tolist() == [False, True, False] * 2 and fragment.next_observations[1, 0, 2] == 2
    assert rollout.summary.errors == 4


@pytest.mark.slow
def test_a_learner_actor_gets_the_arrays_returns_weights_and_is_replaced():
    class Learner:
        def __init__(self, fatal):
            self.fatal, self.count, self.actions = fatal, 0, []

        def set_weights(self, weights):
            self.count = weights["count"]

        def learn(self, fragment):
            if self.count == self.fatal and not Path("died").exists():
                Path("died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            self.count += 1
            self.actions.append(int(fragment.actions.max()))
            return {"action": [self.count % 3], "count": self.count}

        def result(self):
            return os.getpid(), self.count, self.actions

    async def main():
        async with rollout_of(workers=2, max_lag=0) as rollout:
            result = await rollout.feed_learner(rollout.fragments(4, 4, 8), Learner, fatal=4)
            later_episodes = [episode async for episode in rollout.generation([rollcast.Individual()], 1)]
            assert set(later_episodes[0].actions) == {7 % 3}
            return result, rollout.dropped

    (process, count, actions), dropped = asyncio.run(main())
    assert process != os.getpid() and (count, actions, dropped) == (7, [1, 2, 0], 1)


@pytest.mark.slow
def test_generations_share_seeds_and_keep_their_own_videos():
    with rollout_of(workers=2, best=1) as rollout:
        before = list(rollout.episodes(3))
        own = list(rollout.generation([rollcast.Individual({"action": [2]}), rollcast.Individual()], 4))
        rollout.set_weights({"action": [1]})
        bodies = list(rollout.generation([rollcast.Individual(env_args={"length": n}) for n in (2, 5)], 4))
        after = list(rollout.episodes(2))
    assert sorted(e.number for e in before + own + bodies + after) == list(range(21))
    assert {(e.individual, *set(e.actions)) for e in own} == {(0, 2), (1, 0)}
    assert {(e.individual, e.length, *set(e.actions)) for e in bodies} == {(0, 2, 1), (1, 5, 1)}
    assert len({e.seed for e in own + bodies}) == 4 and len({e.seed for e in before + after}) == 5
    best = {video["shelf"]: video for video in rollout.summary.videos}
    assert best["generation-0000"]["episode"] == max(own, key=lambda episode: episode.return_).number
    assert len(frames(rollout.folder / best["generation-0001"]["path"])) == 6


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.slow
def test_individuals_whose_arguments_print_alike_play_in_their_own_environments(workers):
    class Weighed(Counter):
        def __init__(self, body=(0,)):
            super().__init__(length=1)
            self.body = np.asarray(body)

        def reward(self, action):
            return float(self.body.sum())

    bodies = [*np.zeros((3, 40, 40)), np.array([1.0]), np.array([1.000000001])]
    bodies[1][20, 20], bodies[2][20, 20] = 1, 2
    with rollcast.Rollout(Weighed, workers=workers, best=0) as rollout:
        for _ in range(2):
            individuals = [rollcast.Individual(env_args={"body": body}) for body in bodies]
            returns = {episode.individual: episode.return_ for episode in rollout.generation(individuals, 1)}
            assert returns == dict(enumerate(body.sum() for body in bodies))
            bodies[0][10, 10] = 5  # the same object, with another value


def test_a_generation_may_mix_kinds_and_arguments_that_cannot_be_pickled():
    def make(settings=None, batched=False):
        def single():
            return Counter(length=settings and settings["length"])

        return gym.vector.SyncVectorEnv([single] * 2) if batched else single()

    settings = {"lock": threading.Lock()}
    with rollcast.Rollout(make, workers=0, best=0) as rollout:
        for settings["length"] in (3, 5):
            individuals = [rollcast.Individual(env_args={"settings": settings, "batched": each}) for each in (1, 0)]
            assert [episode.length for episode in rollout.generation(individuals, 2)] == [settings["length"]] * 4


def test_the_users_policy_stays_open_from_one_stream_to_the_next():
    class Logging:
        def __init__(self):
            self.file = open("log", "w")  # noqa: SIM115

        def act(self, observations, context):
            return np.zeros(len(observations), int) * self.file.write(".")

        def close(self):
            self.file.close()

    with rollcast.Rollout(Counter, Logging(), workers=0, best=0, progress=True) as rollout:
        assert len([*rollout.fragments(4, 2, count=1), *rollout.fragments(4, 2, count=1), *rollout.episodes(3)]) == 5


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.slow
def test_of_two_streams_at_once_one_is_refused_and_the_other_finishes(workers):
    async def main():
        async with rollout_of(workers=workers) as rollout:

            async def numbers():
                return sorted([episode.number async for episode in rollout.episodes(40)])

            first, second = await asyncio.gather(numbers(), numbers(), return_exceptions=True)
            assert first == list(range(40)) and isinstance(second, rollcast.InputError)
            assert await numbers() == list(range(40, 80))

    asyncio.run(main())


class Gated(Counter):
    """Blocks in step() until the test sets `gate`."""

    gate = threading.Event()

    def step(self, action):
        assert self.gate.wait(60)
        return super().step(action)


@pytest.mark.parametrize("iterator_of", [aiter, lambda stream: stream], ids=["aiter", "the stream"])
def test_a_time_out_neither_ends_a_stream_nor_keeps_it_from_being_replaced(iterator_of):
    async def main():
        Gated.gate.set()
        async with rollout_of(Gated) as rollout:
            Gated.gate.clear()
            kept = iterator_of(rollout.episodes(4))
            for _ in range(3):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(anext(kept), 0.01)
            Gated.gate.set()
            assert sorted([episode.number async for episode in kept]) == [0, 1, 2, 3]
            Gated.gate.clear()
            abandoned = iterator_of(rollout.episodes())
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(abandoned), 0.01)
            asyncio.get_running_loop().call_soon(Gated.gate.set)
            assert len([episode async for episode in rollout.episodes(3)]) == 3
            with pytest.raises(rollcast.InputError, match="ended by another"):
                async for _ in abandoned:
                    pass

    asyncio.run(main())


def test_calls_fill_the_gaps_that_earlier_streams_left_and_play_nothing_twice():
    with rollout_of(envs_per_worker=8) as rollout:
        seen = [next(iter(rollout.episodes(50))).number for _ in range(3)]
        list(rollout.fragments(5, 4, 3))
        list(rollout.generation([rollcast.Individual()] * 2, 2))
        for _ in range(30):
            seen += [episode.number for episode in rollout.episodes(10)]
    numbers = [row["episode"] for row in rows(rollout.folder)]
    assert len(set(seen)) == 303 and numbers == list(range(len(numbers)))


@pytest.mark.parametrize(("length", "count"), [(4, 1), (15, 1), (15, None)])
def test_each_loop_over_fragments_begins_new_episodes(length, count):
    with rollout_of(env_args={"length": 10}) as rollout:
        first, second = (next(iter(rollout.fragments(length, 2, count))) for _ in range(2))
    assert {*first.observations[..., 1].flat}.isdisjoint(second.observations[..., 1].flat)


def test_freezing_keeps_the_statistics_and_an_evaluation_takes_them():
    with rollout_of() as rollout:
        rollout.normalize(rewards=True)
        list(rollout.fragments(8, 2, 3))
        learnt = rollout.statistics
        rollout.normalize(rewards=True, frozen=True)
        list(rollout.fragments(8, 2, 1))
        np.testing.assert_equal(rollout.statistics, learnt)
    with rollout_of() as rollout:
        rollout.normalize(statistics=learnt, frozen=True)
        np.testing.assert_equal(rollout.statistics, {key: learnt[key] for key in learnt if "return" not in key})
        rollout.normalize(rewards=True, frozen=True)
        assert rollout.statistics.keys() == learnt.keys()


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_lagging_fragment_has_the_observations_that_the_policy_saw(workers):
    with rollout_of(workers=workers, max_lag=2) as rollout:
        rollout.normalize()
        for fragment in rollout.fragments(8, 4, 10):
            assert fragment.observations == pytest.approx(fragment.extras["seen"])
            rollout.set_weights({"action": [0]})


def test_a_learner_is_fed_from_plain_code():
    class Learner:
        count = 0

        def learn(self, fragment):
            self.count += 1

        def result(self):
            return self.count

    with rollout_of() as rollout:
        assert asyncio.run(rollout.feed_learner(rollout.fragments(4, 2, 3), Learner)) == 3
