"""What plays a stored run again: actors with no recorder, and its policy with the options that it had."""

import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from rollcast import usercode
from rollcast.actors.messages import ActorConfig
from rollcast.data.groups import Group
from rollcast.data.records import ReplayJob
from rollcast.envs.group_spec import GroupSpec
from rollcast.errors import InputError
from rollcast.options.checks import is_label
from rollcast.options.secrets import PLACEHOLDER, with_secrets
from rollcast.options.settings import Settings
from rollcast.options.stored import is_nameless, typed_settings
from rollcast.plan.suite_files import find_suite
from rollcast.policies.finding import find_agent_policies, find_policy
from rollcast.policies.source import PolicySource, is_server_address
from rollcast.recording.formats import policy_of
from rollcast.recording.trust import paths_in
from rollcast.rollout.pool import ActorPool, Worker
from rollcast.runtime.choice import open_backend
from rollcast.runtime.supervisor import ActorDiedError
from rollcast.runtime.tasks import CallerThread, LoopThread
from rollcast.tools.replayable import ReplayableRun
from rollcast.usercode import names_function

Result = TypeVar("Result")
log = logging.getLogger("rollcast")
PLAYING_OPTIONS = ("seed", "policy_args", "policy_for", "latency", "deterministic", "trust_code", "loader")
SCORING_OPTIONS = ("record", "rank_by", "success", "success_when")


class StoredActors:
    """Makes blocking calls to a pool of actors that hold a stored run's groups."""

    def __init__(self, thread: LoopThread, pool: ActorPool) -> None:
        self._thread, self._pool = thread, pool

    @property
    def size(self) -> int:
        return self._pool.size

    def map(self, method: Callable[..., Result], calls: Sequence[tuple[Any, ...]]) -> list[Result | ActorDiedError]:
        """Each call is a group's number, and then the arguments for that method of `Actor`."""

        def make(worker: Worker, call: tuple[Any, ...]) -> Awaitable[Result]:
            self._pool.assign(worker, call[0])
            return worker.call(method, *call[1:])

        return self._thread.block(self._pool.map(make, calls))


@contextlib.contextmanager
def stored_actors(
    specs: Sequence[GroupSpec], settings: Settings, named: Iterable[object] = ()
) -> Iterator[StoredActors]:
    """`named` are further values that may name a file which other nodes need."""
    files = usercode.named_files(
        [*(value for each in specs for value in (each.env.name, *each.group.named_values)), *named]
    )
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
        for spec in specs:
            pool.put_spec(spec)
        yield StoredActors(thread, pool)


class JobBatches(Iterator[list[ReplayJob]]):
    """Replay jobs of one group that add up to about `steps`, which may be changed on the way."""

    def __init__(self, replay_jobs: Iterator[ReplayJob], steps: int) -> None:
        self._jobs = replay_jobs
        self._next = next(replay_jobs, None)
        self.steps = steps

    def __next__(self) -> list[ReplayJob]:
        batch, steps = list[ReplayJob](), 0
        while self._next and not (batch and (steps >= self.steps or self._next.group != batch[0].group)):
            batch.append(self._next)
            steps += len(self._next.trace.rewards)
            self._next = next(self._jobs, None)
        if not batch:
            raise StopIteration
        return batch


def playing_settings(run: ReplayableRun, has_own_policy: bool, changes: Mapping[str, object] = {}) -> Settings:
    """What a function of the user's decided is left out, since the folder holds only its label."""
    stored = typed_settings(run.description)
    options = {name: stored[name] for name in (*PLAYING_OPTIONS, *SCORING_OPTIONS) if not is_nameless(stored[name])}
    if has_own_policy:
        options.pop("loader", None)
    for name in ("rank_by", "success"):
        if is_label(options.get(name)):
            del options[name]
    if "policy_args" not in options and not (has_own_policy or run.policy_args):
        raise InputError(
            "The policy's arguments were Python objects. Give the built policy with --policy file.py:name."
        )
    options = {name: value for name, value in options.items() if name not in changes}
    functions = [options[name] for name in ("rank_by", "success", "loader") if names_function(options.get(name))]
    run.trust.check(run.folder, [*functions, *paths_in([options.get("policy_args"), options.get("policy_for")])])
    options = options | {"trust_code": options.get("trust_code") and run.trust.holds()} | dict(changes)
    arguments = {**options.get("policy_args", {}), **run.policy_args}
    if is_server_address(run.description["policy"]) and arguments.get("api_key") == PLACEHOLDER:
        del arguments["api_key"]  # it may be in the usual variable
    options["policy_args"] = with_secrets(arguments, run.policy_args, "--policy-arg")
    return Settings.from_keywords(options)


def with_fields(run: ReplayableRun, spec: GroupSpec) -> GroupSpec:
    """With the secrets among its case's fields, which only a policy reads."""
    return spec.with_group(fields=with_secrets(spec.group.fields, run.env_args | run.policy_args, "--env-arg"))


def stored_policy(run: ReplayableRun, group: Group, settings: Settings) -> PolicySource:
    name = policy_of(group, run.description)
    if is_label(name):
        raise InputError(
            f"The run's policy {name} was a Python object, which the folder cannot name. "
            "Give it again: --policy file.py:name, or the argument `policy`."
        )
    if PLACEHOLDER in name:
        raise InputError(f"The address {name} held a secret, which was not stored. Give it again with --policy.")
    if name != "random":
        run.trust.check(run.folder, [name], group)
        usercode.add_to_path(Path(run.description["working_folder"]))  # for `module:name`
    source = find_policy(name, settings)
    if source.checksum != group.policy_checksum:
        log.warning(f"{name} has changed since the run, so the episode may go differently.")
    return as_in_the_run(run, source, settings)


def as_in_the_run(run: ReplayableRun, policy: PolicySource, settings: Settings) -> PolicySource:
    """With the other agents' policies, and with the requests and chunks that a suite sets for a server."""
    if is_server_address(policy.name) and "protocol" in run.description:
        run.trust.check(run.folder, [run.description["env"]])
        if suite := find_suite(run.description["env"]):
            policy = suite.for_servers(policy)
    return replace(policy, for_agents=find_agent_policies(settings))
