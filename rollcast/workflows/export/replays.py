"""Recorded episodes with their observations, rebuilt by checked replay on the actors."""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from typing import Any

from rollcast import usercode
from rollcast.actors.actor import Actor
from rollcast.actors.messages import ActorConfig
from rollcast.core.episode_arrays import EpisodeArrays
from rollcast.core.errors import RunError
from rollcast.core.image_edits import split_edits
from rollcast.core.records import ReplayJob
from rollcast.core.settings import Settings
from rollcast.recording.ledger import Ledger
from rollcast.rollout.pool import ActorPool, Worker
from rollcast.runtime.choice import open_backend
from rollcast.runtime.supervisor import ActorDiedError
from rollcast.runtime.tasks import LoopThread
from rollcast.runtime.threads import CallerThread
from rollcast.workflows.replayable import ReplayableRun

BATCH_BYTES, BATCH_STEPS = 2**25, 20_000


def replays(
    run: ReplayableRun, ledger: Ledger, episodes: list[int], settings: Settings, pictures: dict[str, Any] | None
) -> Generator[tuple[int, EpisodeArrays | str], None, None]:
    """In order, each with its number. One that diverges has a sentence on how it differs, in place of its arrays.

    Without `pictures`, the images are those of the run's --observe. At most two batches for each actor are held.
    """
    if not episodes:
        return
    run.replay_job(ledger, episodes[0])  # what cannot be replayed at all is refused before Ray starts
    groups = ledger.groups()
    specs = {number: run.spec(groups[number]) for number in ledger.groups_of(episodes)}
    named = [value for each in specs.values() for value in (each.env.name, *each.group.named_values)]
    files = usercode.named_files([*named, *(split_edits(source)[0] for source in (pictures or {}).values())])
    with contextlib.ExitStack() as stack:
        caller_thread = CallerThread.if_free()
        thread = LoopThread(caller_thread)
        stack.callback(thread.stop)
        backend = thread.block(open_backend(settings, files, caller_thread))
        stack.callback(lambda: thread.block(backend.close()))
        stack.callback(thread.submit(backend.relay_output()).cancel)
        pool = ActorPool(backend, ActorConfig.from_settings(settings), settings.actors)
        stack.callback(lambda: thread.block(pool.close()))
        thread.block(pool.grow())
        for spec in specs.values():
            pool.put_spec(spec)

        async def observe(worker: Worker, replay_jobs: list[ReplayJob]) -> list[EpisodeArrays | str]:
            group = groups[replay_jobs[0].group]
            pool.assign(worker, group.number)
            sources = group.observe if pictures is None else pictures
            return await worker.call(Actor.replay_observations, replay_jobs, sources)

        batches = _Batches(run.replay_job(ledger, episode) for episode in episodes)
        while wave := list(itertools.islice(batches, 2 * pool.size)):
            for replay_jobs, results in zip(wave, thread.block(pool.map(observe, wave)), strict=True):
                if isinstance(results, ActorDiedError):
                    raise RunError(f"The episodes from {replay_jobs[0].episode} on cannot be replayed. {results}")
                for replay_job, result in zip(replay_jobs, results, strict=True):
                    if isinstance(result, EpisodeArrays):
                        batches.steps = min(BATCH_STEPS, BATCH_BYTES // result.observation_layout.row_bytes)
                    yield replay_job.episode, result


class _Batches(Iterator[list[ReplayJob]]):
    """Replay jobs of one group that add up to about `steps`, which starts low: the observations' size is unknown."""

    def __init__(self, replay_jobs: Iterator[ReplayJob]) -> None:
        self._jobs, self._next, self.steps = replay_jobs, next(replay_jobs, None), 1

    def __next__(self) -> list[ReplayJob]:
        batch, steps = list[ReplayJob](), 0
        while self._next and not (batch and (steps >= self.steps or self._next.group != batch[0].group)):
            batch.append(self._next)
            steps, self._next = steps + len(self._next.trace.rewards), next(self._jobs, None)
        if not batch:
            raise StopIteration
        return batch
