"""Every check of a run's input. None of them writes anything, so bad input leaves nothing behind."""

import contextlib
import functools
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from rollcast import plugins
from rollcast.actors.actor import Actor
from rollcast.actors.messages import ActorConfig
from rollcast.analysis.decision import NEEDS_RANGE
from rollcast.data.groups import Case, Group
from rollcast.data.variation import Variation
from rollcast.data.warnings import Warnings
from rollcast.envs.group_spec import GroupSpec
from rollcast.errors import InputError, bad_paths_as_input_errors
from rollcast.options.secrets import Scrubber, check_secrets_are_given
from rollcast.options.settings import DEFAULT_EPISODES, Settings, check_amount, check_each_has_effect, refuse_tagged
from rollcast.plan.cases import as_tasks
from rollcast.plan.checksums import Checksums
from rollcast.plan.description import describe
from rollcast.plan.place import Place
from rollcast.plan.resuming import (
    ChangeCheck,
    changed_look,
    check_agents_play_as_before,
    check_audit_is_overruled,
    check_keeps_live_videos,
    check_same_cycles,
    check_same_look,
    check_same_run,
    inherited_options,
    resumed_description,
    resumed_group,
    warn_of_other_versions,
    with_paths_moved,
)
from rollcast.plan.spec import RunSpec
from rollcast.plan.suite_files import find_suite
from rollcast.policies.remote.dialects import check_chunk_is_known
from rollcast.policies.source import PolicySource, is_server_address
from rollcast.recording import run_folder as files
from rollcast.recording.formats import Description, is_of_first_release, stored_cases
from rollcast.recording.ledger import reading
from rollcast.recording.trust import Trust, code_in_video_options
from rollcast.rollout.pool import ActorPool
from rollcast.rollout.probing import ProbeScheduler
from rollcast.runtime.supervisor import ActorDiedError

MOST_POLICIES = 1000
DEFAULT_MOST_EPISODES = 1000  # with --until-decided


def check_can_decide(spec: RunSpec, settings: Settings, episodes: int | None, stored: Iterable[Group]) -> None:
    if episodes is None:
        raise InputError("--until-decided counts episodes. Give the most to play as --episodes, and not --steps.")
    if settings.policy.follow:
        raise InputError("--until-decided needs all its policies from the start. Leave out --follow.")
    if settings.env.seeding == "worker":
        raise InputError("--until-decided needs a seed for each episode. Leave out --seeding worker.")
    if Variation(settings.env.vary).lists:
        raise InputError("--until-decided cannot take the lists of --vary. Give a range, or each value as a case.")
    if len({case.episodes or episodes for case in spec.cases}) > 1:
        raise InputError("--until-decided plays all cases equally often. Give them the same number of episodes.")
    if any(len(spec.cases_of(label)) < len(spec.cases) for label in spec.policies):
        raise InputError(
            "--until-decided plays every policy in every case, but these policies have tasks of their own. "
            "Run one task at a time, and name the policies with --policy."
        )
    if len(spec.policies) > MOST_POLICIES:
        raise InputError(
            f"--until-decided takes up to {MOST_POLICIES:,} policies, not {len(spec.policies):,}. Give fewer."
        )
    if (labels := {group.policy_label for group in stored}) and labels != spec.policies.keys():
        raise InputError(
            f"The run's policies have changed, starting with {min(labels ^ spec.policies.keys())}, and the error "
            "rate of --until-decided is shared among a fixed set. Choose another --out."
        )
    if len(spec.policies) == 1:
        _check_one_policy(settings)
    elif settings.verdict.interval_width:
        raise InputError("--interval-width is for one policy. Several are played until one is better: leave it out.")
    verdict = settings.verdict
    is_by_return = verdict.measure == "return" or (len(spec.policies) == 1 and verdict.min_return is not None)
    if is_by_return and not verdict.return_range:
        raise InputError(NEEDS_RANGE)


def _check_one_policy(settings: Settings) -> None:
    verdict = settings.verdict
    thresholds = {"success": verdict.min_success, "return": verdict.min_return}
    given = {measure for measure, value in thresholds.items() if value is not None}
    if not (given or verdict.interval_width):
        raise InputError(
            "With one policy, --until-decided needs something to decide: give --min-success, --min-return or "
            "--interval-width. "
            "To choose among policies, repeat --policy."
        )
    if len(given | {verdict.measure} - {"auto"}) > 1:
        raise InputError("--until-decided settles either the success rate or the mean return. Ask about only one.")
    limits = verdict.return_range
    if limits and verdict.min_return is not None and not limits[0] <= verdict.min_return <= limits[1]:
        raise InputError(
            "--min-return lies outside --return-range, so there is nothing to decide. Correct one of them."
        )


class Preflight:
    """Checks a run's input. The constructor checks all that needs no actor, and `check_groups` does the rest."""

    @bad_paths_as_input_errors()
    def __init__(
        self,
        env: object,
        policy: object,
        options: Mapping[str, object],
        caller_waits: bool = False,
        caller_acts: bool = False,
    ) -> None:
        """`caller_waits` says that the caller runs none of its own code until the run is over."""
        if isinstance(env, list | tuple) and not caller_acts:
            env, options = as_tasks(env, options)
        self.suite = suite = None if caller_acts else find_suite(env)
        env, complete = (suite.env, suite.options) if suite else (env, dict)
        settings = Settings.from_keywords(complete(options))
        self.place = place = Place(settings.output.out, settings.output.resume, caller_waits)
        self.folder, self.is_resuming = place.folder, place.is_resuming
        stored = files.read_description(self.folder) if self.folder and self.is_resuming else None
        self.is_trusted = True  # whether the description will hold only what this user has named or trusted
        if stored and self.folder:
            files.check_writable(self.folder)
            inherited = {name: value for name, value in inherited_options(stored).items() if name not in options}
            if not settings.policy.trust_code:
                (trust := Trust(stored)).check(self.folder, code_in_video_options(inherited))
                is_here = stored["working_folder"] == os.getcwd() or place.upload
                is_plain = bool(is_here) and not any(code_in_video_options(stored["settings"]))
                self.is_trusted = trust.holds() or is_plain
            check_secrets_are_given(inherited, "--render-arg")
            settings = Settings.from_keywords(complete(inherited | dict(options)))
        elif self.folder:
            files.check_unused(self.folder)
        if caller_waits:
            refuse_tagged("rollout only", options, "is for a Rollout, which feeds your own loop. Leave it out.")
        else:
            refuse_tagged(
                "run only", options, "is for rollcast.run. In a Rollout, your own loop decides what is played."
            )
        check_each_has_effect(options, settings)
        for name in settings.output.track:
            plugins.load("sinks", name, "--track")
        self.settings, self.caller_waits = settings, caller_waits
        may_reseed = caller_waits or settings.actors.workers != 0
        self.warnings = Warnings(stored.get("warnings", ()) if stored else ())
        with self.warnings.current(), self._advising():
            self.spec = RunSpec(
                env,
                policy,
                settings,
                may_reseed,
                caller_acts,
                stored,
                self._stored_groups.values(),
                self._stored_cases(stored),
            )
        check_secrets_are_given(settings.policy.policy_args, "--policy-arg")
        check_secrets_are_given(self.spec.arguments(), "--env-arg")
        sent = {"secret": [os.environ.get(name, "") for name in settings.actors.send_env]}  # whatever their names
        self.warnings.scrubber = scrubber = Scrubber([self.spec.arguments(), sent])
        self.actor_config = ActorConfig.from_settings(settings)
        self.description = describe(self.spec.describe(), settings, self.spec.wrappers, scrubber)
        if suite:
            self.description["env"] = suite.label
            self.description["protocol"] = suite.describe(settings, self.spec)
        if place.job:
            self.description["job"] = place.job
        self._stored = stored = stored and with_paths_moved(stored, self.description)
        self._changes: ChangeCheck | None = None
        self.checksums = Checksums(self.spec, settings, stored.get("checksums", {}) if stored else {})
        if stored and self.folder:
            self._check_resume(self.folder, stored, self.description)
        self.description["checksums"] = self.checksums.current

    def _advising(self) -> contextlib.AbstractContextManager[None]:
        return self.suite.advising() if self.suite else contextlib.nullcontext()

    def _check_resume(self, folder: Path, stored: Description, new: Description) -> None:
        settings = self.settings
        if self.caller_waits and any(group.is_mixed for group in self._stored_groups.values()):
            raise InputError(
                f"{folder} holds a stream over cases, which only a Rollout can continue. Choose another --out."
            )
        check_keeps_live_videos(folder, stored, self._stored_groups.values(), settings)
        check_same_run(stored, new, settings)
        check_same_cycles(self.spec.cases, self._stored_groups)
        if settings.videos.wants_videos:
            check_same_look(folder, stored, new)
        check_agents_play_as_before(stored, self.spec.policies.values())
        check_audit_is_overruled(stored, settings)
        self.description = resumed_description(stored, new, settings.videos.wants_videos)
        self._changes = ChangeCheck(folder, stored, self._stored_groups, self.description, settings, self.warnings)
        self._changes.check_checksums(self.checksums)

    def _check_goal_is_not_lowered(self, episodes: int) -> None:
        """Short episodes end first, so the run would be called finished with gaps where the long ones are."""
        goal = self.description.get("goal", {})
        if not self.folder or episodes >= (goal.get("episodes") or 0) or "rounds" in goal:
            return
        is_finished = files.read_json(self.folder / files.SUMMARY).get("status") == "finished"
        if not is_finished and episodes < (reached := self._next_index()):
            raise InputError(
                f"This run has not finished its {goal['episodes']:,} episodes, so it cannot end at {episodes:,}. "
                f"Resume it without --episodes, or with at least {reached:,}."
            )

    def set_goal(self, episodes: int | None, steps: int | None) -> tuple[int | None, int | None]:
        """Gives the episodes and steps that the run is to reach. Given neither, a resumed run keeps its own."""
        episodes, steps = check_amount(episodes, steps)
        if steps and not self.spec.is_plain:
            raise InputError("With cases or checkpoints, give --episodes for each, and not --steps.")
        until_decided = self.settings.verdict.until_decided
        if "most_until_decided" in self.description and not (until_decided or episodes or steps):
            raise InputError("This run was played with --until-decided. Give that again, or give --episodes to go on.")
        if episodes and not until_decided:
            self._check_goal_is_not_lowered(episodes)
        stored_rounds = self.description.get("goal", {}).get("rounds", 0)
        if episodes or steps or "goal" not in self.description:
            default = DEFAULT_MOST_EPISODES if until_decided and not self.suite else self._default_episodes
            self.description["goal"] = {"episodes": episodes or (None if steps else default), "steps": steps}
        goal = self.description["goal"]
        count = goal["episodes"] or 0
        if self.suite:
            self.suite.check_episodes(count)
        if until_decided:
            check_can_decide(self.spec, self.settings, goal["episodes"], self._stored_groups.values())
            # A lower goal must not undo a decision that was made on the episodes that are there.
            goal["rounds"] = max(self.spec.cases[0].episodes or count, min(stored_rounds, self._next_index()))
            self.description["most_until_decided"] = count
        elif count >= self.description.get("most_until_decided", 0):
            self.description.pop("most_until_decided", None)  # that length was chosen before any result was seen
        return (goal["episodes"], goal["steps"]) if self.spec.is_plain else (None, None)

    @property
    def _default_episodes(self) -> int:
        return self.suite.episodes if self.suite else DEFAULT_EPISODES

    async def check_simulator(self, pool: ActorPool) -> None:
        """Compares a suite's simulator with the suite's fingerprints."""
        if not (self.suite and self.suite.stored_starts()):
            return
        specs = self.suite.start_specs(self.settings)
        with self._advising():
            starts = await pool.map(
                lambda worker, spec: worker.call(Actor.measure_start, pool.backend.put(spec)), specs
            )
        found = {}
        for spec, start in zip(specs, starts, strict=True):
            if isinstance(start, ActorDiedError):
                raise InputError(f"The case {spec.group.case!r} could not be built. {start}")
            found[spec.group.case] = start
        deviations = self.description["protocol"]["simulator"]
        differences = self.suite.compare_starts(found, self.settings.output.allow_changes)
        deviations += [each for each in differences if each not in deviations]

    def group_specs(self, policies: dict[str, PolicySource]) -> list[GroupSpec]:
        """With --until-decided, the groups get their episodes later, block by block."""
        if self.suite:
            policies = {label: self.suite.for_servers(policy) for label, policy in policies.items()}
        specs = self.spec.group_specs(
            policies, self.description.get("goal", {}).get("episodes") or self._default_episodes
        )
        return [replace(spec, episodes=0) for spec in specs] if self.settings.verdict.until_decided else specs

    async def check_groups(self, specs: list[GroupSpec], probes: ProbeScheduler) -> list[GroupSpec]:
        """Gives the specs as they are to be played."""
        with self._advising():
            checked = []
            policy = self.settings.policy
            probed = await probes.probe(specs)
        if self._changes:
            self._changes.check_probed(probed)
        for spec in probed:
            group, slot = spec.group, self.settings.videos.slot
            check_chunk_is_known(group.traits.server_metadata, policy.policy_args, policy.latency)
            if stored := self._stored_groups.get(group.name):
                self._check_new_look_renders(group)
                group = resumed_group(group, stored, self.settings.actors.envs_per_worker)
            if slot is not None and slot >= group.width:
                raise InputError(f"--slot {slot} is beyond the batch of {group.width}. Slots count from 0.")
            checked.append(replace(spec, group=group))
        return checked

    async def check_last_episode(self, specs: list[GroupSpec], pool: ActorPool) -> None:
        if self._changes:  # a Rollout's own loop may have normalised what the policy saw
            await self._changes.check_last_episode(specs, pool, with_policy=self.caller_waits)

    def _check_new_look_renders(self, group: Group) -> None:
        """Otherwise later resumes would inherit options that give no video."""
        if group.traits.render_problem and self._stored and changed_look(self._stored, self.description):
            raise InputError(f"The new video options give no frames. {group.traits.render_problem}")

    def note_findings(self, specs: list[GroupSpec], versions: dict[str, str]) -> None:
        """Adds what the probe found to the description. `versions` are of the packages that supply the environments."""
        servers = {
            policy.name: spec.group.traits.server_metadata
            for spec in specs
            if (policy := self.spec.policies.get(spec.group.policy_label)) and is_server_address(policy.name)
        }
        stored_versions = self.description["versions"]
        if self.is_resuming:
            warn_of_other_versions(self.description, versions)
            stored = (name for name, group in self._stored_groups.items() if group.policy_label)
            self.description["absent_groups"] = sorted(set(stored) - {spec.group.name for spec in specs})
        self.description["versions"] = versions | stored_versions if self.is_resuming else stored_versions | versions
        if servers:
            self.description["server_metadata"] = servers

    def _stored_cases(self, stored: Description | None) -> list[Case]:
        """The first release misread some files. In a later run, cases that differ have been edited."""
        if not (self.folder and stored and stored["cases_checksum"] and is_of_first_release(stored)):
            return []
        with reading(self.folder, untouched=True) as ledger:
            return stored_cases(self._stored_groups.values(), ledger.spans(), stored)

    def _next_index(self) -> int:
        if not (self.folder and self.is_resuming):
            return 0
        with reading(self.folder, untouched=True) as ledger:
            return ledger.next_index()

    @functools.cached_property
    def _stored_groups(self) -> dict[str, Group]:
        if not (self.folder and self.is_resuming):
            return {}
        with reading(self.folder, untouched=True) as ledger:
            return {group.name: group for group in ledger.groups().values()}
