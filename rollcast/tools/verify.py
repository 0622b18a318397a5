"""`rollcast.verify`: whether a run's stored actions still give its episodes."""

import itertools
import logging
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from rollcast.actors.actor import Actor
from rollcast.actors.playback import Difference
from rollcast.actors.scoring import success_kind
from rollcast.analysis.results import Verification
from rollcast.envs.external.process import VERSION_SUFFIX
from rollcast.errors import InputError, RunError, bad_paths_as_input_errors
from rollcast.options.checks import whole_number
from rollcast.options.settings import MOST_EPISODES, Settings
from rollcast.options.stored import stored_settings
from rollcast.recording import run_folder as files
from rollcast.recording.ledger import Ledger, reading
from rollcast.runtime.supervisor import ActorDiedError
from rollcast.standalone.generators import process_generators
from rollcast.standalone.global_generators import preserved
from rollcast.tools.replayable import ReplayableRun, why_it_cannot_replay
from rollcast.tools.replaying import JobBatches, StoredActors, stored_actors
from rollcast.tools.stored import open_run

log = logging.getLogger("rollcast")
BATCH_STEPS, BATCHES_FOR_EACH_ACTOR, PROGRESS_SECONDS = 2000, 8, 10


@bad_paths_as_input_errors()
def verify(
    folder: str | os.PathLike[str],
    episodes: int | None = None,
    *,
    python: str | os.PathLike[str] | None = None,
    env: object = None,
    workers: int | None = None,
    address: str | None = None,
    send_env: Sequence[str] = (),
    trust_code: bool = False,
    env_args: Mapping[str, object] | None = None,
    policy_args: Mapping[str, object] | None = None,
) -> Verification:
    """Replay a run's stored actions, with no policy, and report the episodes that differ.

    `episodes` limits the check to the first so many, taken from all cases and policies in turn. `python` is another
    interpreter for the environment, and `env` stands in for the run's. The last three are as for `rollcast.open`.
    """
    if episodes is not None:
        episodes = whole_number("episodes", episodes, 1, MOST_EPISODES)
    run = open_run(folder, env, python, trust_code=trust_code, env_args=env_args, policy_args=policy_args)
    pool = {"workers": workers, "address": address, "send_env": send_env}
    settings = Settings.from_keywords(pool | _success_options(run))
    with reading(run.folder) as ledger, preserved(process_generators().values()):
        chosen, skipped = _choose(run, ledger, episodes)
        groups = ledger.groups()
        specs = [run.spec(groups[number]) for number in ledger.groups_of(chosen)]
        with stored_actors(specs, settings) as actors:
            versions = _versions(actors, list({spec.env_key: spec.group.number for spec in specs}.values()))
            differing = list(_differences(actors, run, ledger, chosen))
    result = Verification(
        checked=len(chosen),
        differing=list(map(asdict, differing)),
        causes=dict(Counter(each.cause for each in differing).most_common()),
        skipped=skipped,
        versions=_changed_versions(run.description["versions"], versions),
        env=specs[0].env.name if env is not None else run.description["env"],
        python=run.env_config.python,
        time=time.time(),
    )
    run.write_result(files.VERIFICATION, result)
    return result


def _success_options(run: ReplayableRun) -> dict[str, Any]:
    """Success is checked only where `info` decides it. Any other rule is given as a return, which is not read."""
    stored = stored_settings(run.description)
    success = stored["success"]
    is_key = success_kind(success) in ("default", "key")
    return {"success": success if is_key else 0.0, "success_when": stored["success_when"]}


def _choose(run: ReplayableRun, ledger: Ledger, most: int | None) -> tuple[list[int], dict[str, int]]:
    """The episodes to check, and how many cannot be checked for each reason."""
    problems = {number: why_it_cannot_replay(group) for number, group in ledger.groups().items()}
    skipped = Counter[str]()
    for page in ledger.pages('"group", error IS NOT NULL, trace IS NULL'):
        for _, group, is_error, lacks_actions in page:
            if is_error:
                skipped["They are errors, which have no actions."] += 1
            elif problems[group] or lacks_actions:
                skipped[problems[group] or "--keep-actions ranked dropped their actions. Run again without it."] += 1
    chosen = ledger.first_by_index([number for number, problem in problems.items() if not problem], most)
    if not chosen:
        why = " ".join(reason for reason, _ in skipped.most_common(3)) or "It has none yet."
        raise InputError(f"No episode of {run.folder} can be replayed. {why}")
    return chosen, dict(skipped)


def _versions(actors: StoredActors, groups: list[int]) -> dict[str, str]:
    versions: dict[str, str] = {}
    for found in actors.map(Actor.package_versions, [(group,) for group in groups]):
        if isinstance(found, ActorDiedError):
            raise InputError(f"The environment could not be built. {found}")
        versions |= found
    return versions


def _differences(actors: StoredActors, run: ReplayableRun, ledger: Ledger, chosen: list[int]) -> Iterator[Difference]:
    batches = JobBatches((run.replay_job(ledger, episode) for episode in chosen), steps=1)
    done, last_logged = 0, time.monotonic()
    while wave := list(itertools.islice(batches, BATCHES_FOR_EACH_ACTOR * actors.size)):
        for jobs, found in zip(wave, actors.map(Actor.verify, [(jobs[0].group, jobs) for jobs in wave]), strict=True):
            if isinstance(found, ActorDiedError):
                raise RunError(
                    f"The simulator crashed in an episode from {jobs[0].episode} to {jobs[-1].episode}. {found}"
                )
            yield from found
            done += len(jobs)
        batches.steps = BATCH_STEPS  # the first wave had single episodes, so that a few keep all actors busy
        if time.monotonic() - last_logged > PROGRESS_SECONDS:
            last_logged = time.monotonic()
            log.info(f"Replayed {done:,} of {len(chosen):,} episodes.")


def _changed_versions(stored: Mapping[str, str], now: Mapping[str, str]) -> dict[str, dict[str, str]]:
    before, after = _beside_the_simulator(stored), _beside_the_simulator(now)
    shared = sorted(before.keys() & after.keys())
    return {name: {"run": before[name], "now": after[name]} for name in shared if before[name] != after[name]}


def _beside_the_simulator(versions: Mapping[str, str]) -> dict[str, str]:
    """The package versions in the environment's interpreter. That of --python gives import names."""
    external = {name: version for name, version in versions.items() if name.endswith(VERSION_SUFFIX)}
    own = external or versions
    return {name.removesuffix(VERSION_SUFFIX).lower().replace("_", "-"): version for name, version in own.items()}
