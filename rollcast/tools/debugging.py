"""Plays an episode that failed again, in the calling thread, so that a debugger reaches the user's code."""

import contextlib
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from rollcast.actors.actions import PolicyRunner, build_policy, close_policy
from rollcast.actors.messages import ActorConfig, Budget
from rollcast.actors.sampler import Sampler
from rollcast.data.entries import Row
from rollcast.data.records import Jobs
from rollcast.envs.kinds import open_batch
from rollcast.errors import InputError, RollcastError, RunError, explain
from rollcast.options.stored import is_nameless
from rollcast.policies.finding import find_policy
from rollcast.policies.interface import ServedPolicy
from rollcast.recording.formats import CALLER
from rollcast.recording.ledger import reading
from rollcast.standalone.generators import process_generators
from rollcast.standalone.global_generators import preserved
from rollcast.tools.replayable import ReplayableRun
from rollcast.tools.replaying import as_in_the_run, playing_settings, stored_policy, with_fields

log = logging.getLogger("rollcast")


def play_again(run: ReplayableRun, row: Row, policy: object) -> None:
    """Raises what the environment or the policy raises. `policy` stands in for the run's, unless it is None."""
    with reading(run.folder) as ledger:
        (number,) = ledger.groups_of([row["episode"]])
        group = ledger.groups()[number]
        was_trained = ledger.latest_version() > 0
    if run.description["policy"] == CALLER or row["seed"] is None:
        why = "your own code chose its actions" if run.description["policy"] == CALLER else "it had no seed of its own"
        raise InputError(f"This episode cannot be played again: {why}. Debug the run with workers=0. {row['error']}")
    if policy is None and (was_trained or group.individual is not None):
        log.warning(
            "The folder lacks the weights that this episode had, so it may go differently. --policy gives others."
        )
    if group.in_order:
        log.warning("The run was played in order, and this plays the episode alone, so it may go differently.")
    if is_nameless(group.observe):
        raise InputError(
            "A source of --observe was a Python function, which the folder cannot name. Debug with workers=0."
        )
    spec = with_fields(run, run.spec(group))
    settings = playing_settings(run, has_own_policy=policy is not None)
    source = (
        stored_policy(run, group, settings)
        if policy is None
        else as_in_the_run(run, find_policy(policy, settings), settings)
    )
    log.info(f"Playing episode {row['episode']} (seed {row['seed']}) again, in this process.")
    if Path.cwd() != Path(folder := run.description["working_folder"]):
        log.info(f"The run was started in {folder}. If it reads files by relative paths, run this from there.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(preserved(process_generators().values()))
        batch = stack.enter_context(contextlib.closing(open_batch(replace(spec, policy=source))))
        stack.callback(close_policy, built := build_policy(source, batch))
        if isinstance(built, ServedPolicy):  # otherwise it would wait for a server that is down, as a run does
            built.check_ready()
        config = ActorConfig.from_settings(settings)
        errors = list[BaseException]()
        sampler = Sampler(batch, config, PolicyRunner(built, batch, settings, config.scoring.needs_whole_episodes))
        sampler.on_failure = lambda failure: errors.append(failure.error)
        sampler.submit(Jobs(group.number, np.array([row["episode"]]), np.array([row["index"]])))
        try:
            while sampler.busy:
                sampler.sample(Budget(seconds=1))
        except SystemExit as error:  # its status could pass for success
            raise RunError(f"It failed again:\n{explain(error)}") from error
        report, _ = sampler.flush()
    for fault in report.faults:
        log.info(f"It failed again{'' if fault.step is None else f' at step {fault.step}'}.")
        raise errors[0] if errors and not isinstance(errors[0], RollcastError) else RunError(fault.text)
    assert report.rows
    length, total = report.rows.table[["length", "return"]][0]
    log.info(f"It did not fail this time: it ended after {length:,} steps, with the return {total:g}. In the run:")
    log.info(row["error"])
