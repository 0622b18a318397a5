"""`rollcast.branch`: from which steps a failed episode could still have been saved."""

import itertools
import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rollcast.actors.actor import Actor
from rollcast.actors.branching import BranchRequest, Try
from rollcast.analysis.results import Branching
from rollcast.data.entries import BranchPoint
from rollcast.data.records import ReplayJob
from rollcast.envs.group_spec import GroupSpec
from rollcast.errors import InputError, RollcastError, RunError, bad_paths_as_input_errors
from rollcast.media.video import together
from rollcast.options.checks import is_label, whole_number
from rollcast.options.settings import Settings
from rollcast.options.stored import is_nameless, stored_settings
from rollcast.policies.finding import find_policy
from rollcast.recording import run_folder as files
from rollcast.recording.formats import CALLER
from rollcast.recording.ledger import reading
from rollcast.runtime.supervisor import ActorDiedError
from rollcast.standalone.generators import process_generators
from rollcast.standalone.global_generators import preserved
from rollcast.stats.intervals import mean_interval, rate_interval
from rollcast.tools.replayable import render, why_it_cannot_replay
from rollcast.tools.replaying import (
    StoredActors,
    as_in_the_run,
    playing_settings,
    stored_actors,
    stored_policy,
    with_fields,
)
from rollcast.tools.stored import Run, open_run

LEAST_DROP = 0.25  # of the whole span of the values. A smaller one is not worth a closer look
log = logging.getLogger("rollcast")
MOST_POINTS, MOST_TRIES = 1000, 10_000
IDENTICAL = (
    "All tries from a step are identical, since the policy drew no randomness, so each rate is one outcome and has no "
    "interval. --reseed-env gives the environment new randomness at the branch; --stochastic and --policy change the "
    "policy."
)
IDENTICAL_WHEN_RESEEDED = (
    "All tries from a step are identical, since neither the policy nor the environment drew randomness after the "
    "branch. --stochastic and --policy change the policy, and --tries 1 is enough for this one."
)
NO_SIGNAL = (
    "The episodes have no success signal, so there are only returns. --success gives one, such as a return to reach."
)


def first_points(length: int, count: int) -> list[int]:
    """Evenly from the first step to the last."""
    return sorted(set(np.linspace(0, length - 1, min(count, length)).round().astype(int).tolist()))


def last_saved_step(rates: Mapping[int, float]) -> int | None:
    return max((step for step, rate in rates.items() if rate > 0), default=None)


def largest_drop(values: Mapping[int, float], span: float) -> tuple[int, int] | None:
    """The neighbouring steps between which the value falls most, if that is by much."""
    pairs = itertools.pairwise(sorted(values))
    first, second = max(pairs, key=lambda pair: values[pair[0]] - values[pair[1]], default=(0, 0))
    return (first, second) if second and values[first] - values[second] >= LEAST_DROP * span > 0 else None


def next_points(values: Mapping[int, float], are_rates: bool) -> list[int]:
    """Halves the gap of the largest drop, and that after the last step with a success. Empty once both are closed."""
    gaps = [largest_drop(values, 1 if are_rates else max(values.values()) - min(values.values()))]
    saved = last_saved_step(values) if are_rates else None
    if saved is not None and saved < max(values):
        gaps.append((saved, min(step for step in values if step > saved)))
    return sorted({(first + second) // 2 for first, second in filter(None, gaps) if second - first > 1})


@bad_paths_as_input_errors()
def branch(
    folder: str | os.PathLike[str],
    episode: int,
    policy: object = None,
    *,
    points: int = 9,
    tries: int = 20,
    reseed_env: bool = False,
    success: object = None,
    policy_args: Mapping[str, object] | None = None,
    deterministic: bool | None = None,
    trust_code: bool = False,
    env: object = None,
    env_args: Mapping[str, object] | None = None,
    python: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    address: str | None = None,
    send_env: Sequence[str] = (),
) -> Branching:
    """Replay an episode to each of several steps, let a policy carry on from there, and report how often it succeeds.

    The policy is the run's with new randomness, unless `policy` names another. Keywords mirror `rollcast branch`.
    """
    points = whole_number("points", points, 2, MOST_POINTS)
    tries = whole_number("tries", tries, 1, MOST_TRIES)
    run = open_run(folder, env, python, trust_code=trust_code, env_args=env_args, policy_args=policy_args)
    episode = run.row(episode)["episode"]
    given = {"success": success, "deterministic": deterministic, "trust_code": trust_code or None}
    given |= {"workers": workers, "address": address, "send_env": send_env}
    settings = _settings(run, policy, {name: value for name, value in given.items() if value is not None})
    with preserved(process_generators().values()):
        spec, job = _spec_and_job(run, episode, policy, settings)
        assert spec.policy
        named = [
            spec.policy.name,
            *settings.policy.policy_for.values(),
            settings.scoring.success,
            *settings.policy.policy_args.values(),
        ]
        with stored_actors([spec], settings, named) as actors:
            _check_replays(actors, job, checks_success=success is None)
            by_step = _play(actors, job, points, tries, reseed_env)
        result = Branching(
            episode=job.episode,
            length=len(job.trace.rewards),
            policy=spec.policy.name,
            tries=tries,
            reseed_env=reseed_env,
            **_estimates(by_step),
            time=time.time(),
        )
        result["notes"] = list(_notes(result, by_step, job, success))
        _store(run, result, spec, by_step)
    return result


def _settings(run: Run, policy: object, given: dict[str, Any]) -> Settings:
    """Another policy gets none of the options that the run gave to its own."""
    stored = stored_settings(run.description)
    if is_label(stored["success"]) and "success" not in given:
        raise InputError("The run's success was decided by a Python function. Give it again: --success file.py:name.")
    if policy is not None:
        given = {"policy_args": {}, "deterministic": None, "latency": 0} | given
    return playing_settings(run, policy is not None, given | {"record": (), "rank_by": "return", "best": 0})


def _spec_and_job(run: Run, episode: int, policy: object, settings: Settings) -> tuple[GroupSpec, ReplayJob]:
    if (row := run.row(episode))["error"]:
        raise InputError(f"Episode {episode} is an error, and has no stored actions. `rollcast replay` plays it again.")
    with reading(run.folder) as ledger:
        group = ledger.groups()[ledger.group_and_length(episode)[0]]
        if group.in_order:
            raise InputError(
                "The run was played in order, so a try would need all the episodes before it. Branch a run "
                "whose reset(seed=) decides the whole episode."
            )
        if problem := why_it_cannot_replay(group):
            raise InputError(f"Episode {episode} cannot be replayed. {problem}")
        if run.description["policy"] == CALLER or row["seed"] is None:
            raise InputError(
                f"Your own code played episode {episode}. Evaluate the policy with `run`, and branch that."
            )
        job = run.replay_job(ledger, episode)
    if is_nameless(group.observe):
        raise InputError(
            "A source of --observe was a Python function, which the folder cannot name. Run with file.py:name."
        )
    # The tries are not rendered, so a replay must do without that too.
    spec = with_fields(run, run.spec(replace(group, capture="reuse")))
    if policy is None:
        if row["last_version"] > 0 or group.individual is not None:
            raise InputError(
                f"The folder lacks the weights that played episode {episode}. Give a policy with --policy."
            )
        return replace(spec, policy=stored_policy(run, group, settings)), job
    source = as_in_the_run(run, find_policy(policy, settings), settings)
    needed = [[name, dict(args)] for name, args in source.wrappers]
    if needed and [list(each) for each in group.wrappers[-len(needed) :]] != needed:
        names = ", ".join(name for name, _ in source.wrappers)
        raise InputError(
            f"{source.name} needs the wrappers {names}, which the episode was played without. Give another --policy."
        )
    spec = spec.with_traits(server_metadata=None, policy_shares_stream=False, policy_needs_cast=False)
    return replace(spec, policy=source), job


def _check_replays(actors: StoredActors, job: ReplayJob, checks_success: bool) -> None:
    (found,) = actors.map(Actor.verify, [(job.group, [job])])
    if isinstance(found, ActorDiedError):
        raise RunError(f"Episode {job.episode} cannot be replayed. {found}")
    for difference in (each for each in found if checks_success or each.what != "success"):
        raise InputError(
            f"Episode {job.episode} does not replay: at step {difference.step}, {difference.detail}. "
            f"{difference.evidence} `rollcast verify` shows which versions have changed, and --python takes an "
            "interpreter with the old ones."
        )


def _play(actors: StoredActors, job: ReplayJob, points: int, tries: int, reseeds_env: bool) -> dict[int, list[Try]]:
    by_step: dict[int, list[Try]] = {}
    steps = first_points(len(job.trace.rewards), points)
    while steps:
        listed = ", ".join(map(str, steps[:20])) + (", ..." if len(steps) > 20 else "")
        log.info(f"Playing {tries:,} tries from step {listed}.")
        shares = [part.tolist() for part in np.array_split(np.arange(tries), min(tries, actors.size))]
        requests = [BranchRequest(job, step, share, reseeds_env) for step in steps for share in shares]
        for request, found in zip(
            requests, actors.map(Actor.branch, [(job.group, each) for each in requests]), strict=True
        ):
            if isinstance(found, ActorDiedError):
                raise RunError(f"A try from step {request.step} keeps crashing its worker. {found}")
            by_step.setdefault(request.step, []).extend(found)
        if all(each.error for each in itertools.chain(*by_step.values())):
            raise RunError(f"Every try failed:\n{by_step[0][0].error}")
        estimates = _estimates(by_step)
        measure = "return" if estimates["points"][0]["success_rate"] is None else "success_rate"
        values = {point["step"]: point[measure] for point in estimates["points"] if point[measure] is not None}
        steps = [step for step in next_points(values, measure == "success_rate") if step not in by_step]
    return dict(sorted(by_step.items()))


def _estimates(by_step: Mapping[int, list[Try]]) -> dict[str, Any]:
    """An error counts as a failure, and has no return."""
    has_signal = any(each.success is not None for each in itertools.chain(*by_step.values()))
    are_identical = all(len(own) > 1 and len({each.digest for each in own}) == 1 for own in by_step.values())
    points: list[BranchPoint] = []
    for step, own in sorted(by_step.items()):
        returns = np.array([each.return_ for each in own if not each.error])
        successes = sum(bool(each.success) for each in own)
        points.append(
            {
                "step": step,
                "success_rate": successes / len(own) if has_signal else None,
                "success_interval": rate_interval(successes, len(own)) if has_signal and not are_identical else None,
                "return": float(returns.mean()) if len(returns) else None,
                "return_interval": None if are_identical else mean_interval(returns),
                "errors": len(own) - len(returns),
            }
        )
    rates = {point["step"]: rate for point in points if (rate := point["success_rate"]) is not None}
    drop = largest_drop(rates, 1)
    return {
        "points": points,
        "last_saved_step": last_saved_step(rates),
        "largest_drop": drop and list(drop),
        "identical": are_identical,
    }


def _notes(result: Branching, by_step: Mapping[int, list[Try]], job: ReplayJob, success: object) -> Iterator[str]:
    if job.success and success is None:
        yield f"Episode {result['episode']} itself succeeded."
    if result["identical"]:
        yield IDENTICAL_WHEN_RESEEDED if result["reseed_env"] else IDENTICAL
    if result["points"][0]["success_rate"] is None:
        yield NO_SIGNAL if success is None else f"No try gave --success {success} a value, so there are only returns."
    if errors := [each.error for each in itertools.chain(*by_step.values()) if each.error]:
        first = errors[0].strip().splitlines()[-1]
        yield f"{len(errors):,} tries were errors, and count as failures. The first: {first}"


def _store(run: Run, result: Branching, spec: GroupSpec, by_step: Mapping[int, list[Try]]) -> None:
    """A later call for the same episode and policy replaces the result."""
    policy = files.safe_name(result["policy"].rpartition("/")[2] or result["policy"])
    stem = f"{files.BRANCHES}/episode-{result['episode']}-{policy}{'-reseeded' if result['reseed_env'] else ''}"
    owners = ((name, files.read_json(run.folder / name / files.BRANCH).get("policy")) for name in files.numbered(stem))
    folder = next(name for name, owner in owners if owner in (None, result["policy"]))
    recovery = next((each.replay_job for each in by_step.get(result["last_saved_step"], ()) if each.replay_job), None)
    videos = {}
    try:
        videos[f"{folder}/video.mp4"] = _video(run, result, spec, recovery)
    except RollcastError as error:
        result["notes"].append(f"There is no video. {error}")
    result["video"] = next(iter(videos), None)
    result["video_steps"] = max(result["length"], len(recovery.trace.rewards) if recovery else 0)
    if not run.write_result(f"{folder}/{files.BRANCH}", result, videos):
        result["video"] = None


def _video(run: Run, result: Branching, spec: GroupSpec, recovery: ReplayJob | None) -> bytes:
    """The episode, beside a recovery if there is one."""
    own = run.video_bytes(result["episode"])
    if not recovery:
        return own
    labels = [f"episode {result['episode']}", f"saved from step {result['last_saved_step']}"]
    return together([own, render(spec, recovery, run.camera("mp4", overlay=None))], labels, row=True)
