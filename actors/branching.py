"""Plays a recorded episode's own actions up to a step, and lets a policy carry on from there."""

import hashlib
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rollcast.actors.actions import PolicyRunner
from rollcast.actors.hooks import Hook
from rollcast.actors.messages import ActorConfig, Budget, SampleReport
from rollcast.actors.playback import Playback
from rollcast.actors.sampler import Sampler
from rollcast.data.records import UNKNOWN, Array, Job, Jobs, ReplayJob, Reseeding
from rollcast.envs.batch import EnvBatch
from rollcast.errors import InputError, RunError
from rollcast.policies.interface import Policy, ServedPolicy
from rollcast.standalone.generators import derived_seed

ATTEMPTS = 3  # a try is repeated if its policy loses its state, as when its server goes away


@dataclass(frozen=True)
class BranchRequest:
    """Asks for some tries from one step of an episode."""

    job: ReplayJob
    step: int  # the actions before this step are the recorded episode's
    tries: Sequence[int]  # their numbers, which decide their randomness
    reseeds_env: bool


@dataclass(frozen=True)
class Try:
    """The whole episode that one try made, or its error."""

    success: bool | None = None
    return_: float = 0.0
    digest: bytes = b""  # equal for tries that played alike
    replay_job: ReplayJob | None = None  # for a video of the first success of a request
    error: str = ""


class StoredThenPolicy(PolicyRunner):
    """Gives the episode's stored actions up to the branch, and then the policy's.

    Before the branch, the policy is called as it was in the episode, so that it builds up the same state. The episode
    has its own slot in a batch of the run's width, since a network's last bits depend on both.
    """

    def prepare(self, request: BranchRequest, seed: int) -> None:
        self._request, self._seed, self._slot = request, seed, request.job.index % len(self.active)
        self.env_seed = derived_seed(seed, "environment")

    def begin(self, jobs: Mapping[int, Job]) -> None:
        super().begin(jobs)
        self._step = -1
        if isinstance(self.policy, ServedPolicy):  # a server takes a seed only at an episode's start
            self.reseed(self._slot, self._seed)

    def choose_actions(self) -> Array:
        request, self._step = self._request, self._step + 1
        if self._step == request.step:
            self.reseed(self._slot, self._seed)
        actions = super().choose_actions().copy()
        if self._step < request.step:
            actions[self._slot] = request.job.trace.actions[self._step]
        elif self._step == request.step and request.reseeds_env:
            self._batch.reseed(self._slot, self.env_seed)
        return actions


class _PrefixCheck(Hook):
    """Holds the steps before the branch to the stored episode."""

    def __init__(self, batch: EnvBatch, request: BranchRequest) -> None:
        self._batch, self._request = batch, request
        self._expected = Playback.stored(request.job, batch.observation_layout)

    def begin(self, jobs: Mapping[int, Job]) -> None:
        self._found = self._expected.partner()

    def after_step(self, slots: Collection[int], rewards: Array, ended: Collection[int]) -> None:
        job, step = self._request.job, len(self._found.rewards)
        if step >= self._request.step:
            return
        self._found.add(self._batch, slot := job.index % len(rewards), rewards.item(slot), None)
        if slot not in slots or ended or not self._found.keeps_to(self._expected):
            raise InputError(
                f"Replaying the recorded actions of episode {job.episode} gave a different result at step {step}. "
                "If state survives reset(), run with --capture fresh, and branch that run."
            )


class Brancher:
    """Plays the tries of `rollcast branch`."""

    def __init__(self, batch: EnvBatch, config: ActorConfig, policy: Policy) -> None:
        self._source = StoredThenPolicy(policy, batch, config.settings, config.scoring.needs_whole_episodes)
        self.sampler = Sampler(batch, config, self._source)
        batch.global_generators.isolate_all("env", "policy")  # no probe has seen which this policy draws on
        if isinstance(policy, ServedPolicy) and batch.group.traits.server_metadata is None:
            policy.check_ready()

    def play(self, request: BranchRequest, stopping: threading.Event) -> list[Try]:
        self._request, tries = request, list[Try]()
        self.sampler.hooks[:] = [_PrefixCheck(self.sampler.batch, request)]
        for number in request.tries:
            self._source.prepare(request, derived_seed(request.job.seed or 0, f"try {number}"))
            for _ in range(ATTEMPTS):
                report = self._play_once(stopping)
                if not any(fault.transient for fault in report.faults):
                    break
            tries.append(self._as_try(report, wants_replay=not any(each.success for each in tries)))
        return tries

    def _play_once(self, stopping: threading.Event) -> SampleReport:
        job, sampler = self._request.job, self.sampler
        sampler.submit(Jobs(job.group, np.array([job.episode]), np.array([job.index])))
        while sampler.busy:
            if stopping.is_set():
                raise RunError("The run was stopped.")
            sampler.sample(Budget(seconds=0.5))
        return sampler.flush()[0]

    def _as_try(self, report: SampleReport, wants_replay: bool) -> Try:
        for fault in report.faults:
            if fault.bad_input:
                raise InputError(fault.text)
            return Try(error=fault.text)
        assert report.rows and report.rows.traces
        request, trace, row = self._request, report.rows.traces, report.rows.table[0]
        digest = hashlib.sha256(trace.actions.tobytes() + trace.rewards.tobytes() + row["success"].tobytes()).digest()
        success = None if row["success"] == UNKNOWN else bool(row["success"])
        job = None
        if success and wants_replay:
            reseeding = Reseeding(request.step, self._source.env_seed) if request.reseeds_env else None
            job = replace(request.job, trace=trace, maps=None, success=True, terminated=None, reseeding=reseeding)
        return Try(success, float(row["return"]), digest, job)
