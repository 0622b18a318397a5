"""Recorded episodes with their observations, rebuilt by checked replay on the actors."""

import itertools
from collections.abc import Generator
from typing import Any

from rollcast.actors.actor import Actor
from rollcast.core.episode_arrays import EpisodeArrays
from rollcast.core.errors import RunError
from rollcast.core.image_edits import split_edits
from rollcast.options.settings import Settings
from rollcast.recording.ledger import Ledger
from rollcast.runtime.supervisor import ActorDiedError
from rollcast.workflows.export.interface import BATCH_BYTES, BATCH_STEPS
from rollcast.workflows.replayable import ReplayableRun
from rollcast.workflows.stored_actors import JobBatches, stored_actors


def replays(
    run: ReplayableRun, ledger: Ledger, episodes: list[int], settings: Settings, images: dict[str, Any] | None
) -> Generator[tuple[int, EpisodeArrays | str], None, None]:
    """In order, each with its number. One that diverges has a sentence on how it differs, in place of its arrays.

    Without `images`, they are those of the run's --observe. At most two batches for each actor are held.
    """
    if not episodes:
        return
    run.replay_job(ledger, episodes[0])  # what cannot be replayed at all is refused before Ray starts
    groups = ledger.groups()
    specs = [run.spec(groups[number]) for number in ledger.groups_of(episodes)]
    with stored_actors(specs, settings, (split_edits(source)[0] for source in (images or {}).values())) as actors:
        # The batches start small, since the observations' size is unknown.
        batches = JobBatches((run.replay_job(ledger, episode) for episode in episodes), steps=1)
        while wave := list(itertools.islice(batches, 2 * actors.size)):
            calls = [
                (jobs[0].group, jobs, groups[jobs[0].group].observe if images is None else images) for jobs in wave
            ]
            for replay_jobs, results in zip(wave, actors.map(Actor.replay_observations, calls), strict=True):
                if isinstance(results, ActorDiedError):
                    raise RunError(f"The episodes from {replay_jobs[0].episode} on cannot be replayed. {results}")
                for replay_job, result in zip(replay_jobs, results, strict=True):
                    if isinstance(result, EpisodeArrays):
                        batches.steps = min(BATCH_STEPS, BATCH_BYTES // result.observation_layout.row_bytes)
                    yield replay_job.episode, result
