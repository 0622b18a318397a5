"""The actor behind a vector environment: its slots step with the caller's actions."""

import contextlib
import pickle
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from rollcast.actors.actions import ActionSource
from rollcast.actors.camera import EpisodeProgress, plan_capture
from rollcast.actors.episodes import CallersStart
from rollcast.actors.hooks import ClipRecorder
from rollcast.actors.messages import ActorConfig, SampleReport
from rollcast.actors.playback import Difference
from rollcast.actors.players import Failure, StepPlayer
from rollcast.actors.replay import Replayer
from rollcast.actors.sampler import Sampler
from rollcast.data.arrays import DEEPEST
from rollcast.data.groups import generator_state
from rollcast.data.records import UNKNOWN, Array, Jobs, ReplayJob, Traces
from rollcast.envs.batch import EpisodeEnd
from rollcast.envs.group_spec import GroupSpec
from rollcast.envs.installed import prepare_rendering
from rollcast.envs.kinds import open_batch
from rollcast.envs.raw_score import LostLife, game_with_lives
from rollcast.envs.single_batch import SingleEnvBatch
from rollcast.errors import InputError, RunError, explain
from rollcast.runtime.watchdog import watchdog
from rollcast.standalone.any_api import RAW_RETURN
from rollcast.usercode import Portable

NUMBER_TYPES: tuple[type, ...] = (float, bool, int, *(np.dtype(code).type for code in "bhilBHILefd"))
TYPE_CODES = {kind: code for code, kind in enumerate(NUMBER_TYPES)}  # a type itself is slow to pickle
# A pickle of the dicts. Or, in the usual case of the same numbers in each: by key, their type's code and their bytes.
PackedInfos = bytes | dict[str, tuple[int, bytes]]
STEPS = 50
ResetArguments = tuple[int | None, dict[str, Any] | None]  # a seed, and options


def pack_infos(infos: Sequence[Mapping[str, Any]]) -> PackedInfos:
    keys = list(infos[0])
    values: list[Any] = []
    for info in infos:
        if list(info) != keys:
            return pickled(infos)
        values += info.values()
    kinds = list(map(type, values))
    if kinds != kinds[: len(keys)] * len(infos):
        return pickled(infos)
    try:
        return {
            key: (TYPE_CODES[kinds[place]], np.array(values[place :: len(keys)], kinds[place]).tobytes())
            for place, key in enumerate(keys)
        }
    except (KeyError, OverflowError):  # no number, or too large a one
        return pickled(infos)


def pickled(value: object) -> bytes:
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception:
        return bytes(cloudpickle.dumps(list(map(_sendable, value)) if isinstance(value, list) else _sendable(value)))


def _sendable(value: object, depth: int = 0) -> Any:
    """None in place of whatever cannot leave the process."""
    if isinstance(value, dict) and depth < DEEPEST:
        return {key: _sendable(part, depth + 1) for key, part in value.items()}
    try:
        cloudpickle.dumps(value)
    except Exception:
        return None
    return value


def unpack_infos(packed: PackedInfos, count: int) -> list[dict[str, Any]]:
    """One dict for each of the shard's `count` slots."""
    if isinstance(packed, bytes):
        return list(pickle.loads(packed))
    columns = {}
    for key, (code, data) in packed.items():
        columns[key] = list(map(NUMBER_TYPES[code], np.frombuffer(data, NUMBER_TYPES[code]).tolist()))
    return [{key: values[slot] for key, values in columns.items()} for slot in range(count)]


def batch_infos(shards: Sequence[PackedInfos]) -> dict[str, Any] | None:
    """As Gymnasium batches them, at a fraction of its cost. None unless all shards have the same numbers."""
    numbers = [shard for shard in shards if isinstance(shard, dict)]
    if len(numbers) < len(shards) or any(shard.keys() != numbers[0].keys() for shard in numbers):
        return None
    batched: dict[str, Any] = {}
    for key, (code, _) in numbers[0].items():
        codes, parts = zip(*[shard[key] for shard in numbers], strict=True)
        if codes.count(code) < len(codes):
            return None
        if key != RAW_RETURN:
            batched[key] = np.frombuffer(bytearray().join(parts), NUMBER_TYPES[code])
            batched[f"_{key}"] = np.frombuffer(bytearray(b"\1" * len(batched[key])), np.bool_)
    return batched


def _shortened(spec: GroupSpec) -> GroupSpec:
    return spec.with_group(max_steps=min(STEPS, spec.group.max_steps or STEPS), build_seed=0).narrowed(1)


class StepResult(NamedTuple):
    """One shard's answer to a step or a reset."""

    observations: Array | bytes  # the array's bytes, unless it holds objects
    rewards: list[float]
    ends: list[EpisodeEnd]
    infos: PackedInfos
    # By slot: the last observation of an episode whose slot was reset in the same step, and a pickle of its last info.
    finals: dict[int, tuple[Any, bytes]]


class VectorActor:
    """Holds a shard of the vector environment's slots, which it counts from 0. It drives the player itself."""

    def __init__(self, config: ActorConfig) -> None:
        prepare_rendering()
        self._config = config

    def start_watchdog(self, crash_log: Path) -> None:
        watchdog.start(self._config.settings.actors.hang_timeout, crash_log)

    def play_trial(self, spec: GroupSpec) -> ReplayJob | None:
        """A short episode, for other nodes to replay. None if it does not come to its end."""
        with contextlib.closing(open_batch(_shortened(spec))) as batch:
            actions, steps = batch.action_layout.random(STEPS, 0), np.arange(STEPS)
            blank = np.zeros((STEPS, 0))  # asks for a fingerprint at each step
            trace = Traces(steps[:1], np.array([STEPS]), actions, np.zeros(STEPS), blank)
            trace = replace(trace, interim_steps=steps, interim_fingerprints=blank)
            job = ReplayJob(0, spec.group.number, 0, 0, trace)
            result = Replayer(threading.Event()).measure(batch, job, self._config.scoring)
        if not result.has_ended:
            return None
        length = len(result.rewards)
        fingerprints = np.array(list(result.fingerprints.values()))
        played = replace(trace, actions=actions[:length], rewards=np.array(result.rewards), lengths=np.array([length]))
        played = replace(played, interim_steps=steps[:length], interim_fingerprints=fingerprints)
        return replace(job, trace=played, success=result.success, terminated=result.terminated)

    def replay_trial(self, spec: GroupSpec, job: ReplayJob) -> Difference | None:
        with contextlib.closing(Replayer(threading.Event())) as replayer:
            return replayer.verify(_shortened(spec), job, self._config.scoring)

    def build(self, spec: GroupSpec, slots: range) -> dict[str, Any]:
        """Builds the environments of these slots of the whole, and gives their metadata."""
        self._group, self._first_slot = spec.group, slots.start
        batch = self._batch = SingleEnvBatch(spec.with_traits(width=len(slots)), render=True)
        for slot, slot_in_whole in enumerate(slots):
            env = batch.env(slot, slot_in_whole)
            if (env.observation_space, env.action_space) != (batch.env(0).observation_space, batch.env(0).action_space):
                raise InputError(
                    f"Environments {slots.start} and {slot_in_whole} have different spaces. "
                    "Give all environments the same observation space and action space."
                )
        self._slots_with_lives = [slot for slot in range(len(slots)) if game_with_lives(batch.env(slot))]
        batch.global_generators.seed_anew()  # all actors have imported the same file, which may have seeded them
        return dict(batch.env(0).metadata)

    def start(self, series: Jobs, steps_so_far: int) -> None:
        """Starts the sampler. `series` has the numbers of each slot's episodes."""
        plan = plan_capture(self._group, self._config.settings.videos)
        self._clips = ClipRecorder(self._config, self._first_slot, steps_so_far) if plan.records_clips else None
        self._sampler = Sampler(
            self._batch, self._config, ActionSource(self._batch), "nothing", self._clips, self._group.width
        )
        assert isinstance(self._sampler.player, StepPlayer)
        self._player = self._sampler.player
        self._sampler.submit(series)
        self._sampler.capture_as(plan)
        self._ended: list[int] = []  # the slots that the next step resets
        self._between_lives: dict[int, LostLife] = {}  # the slots whose reset the caller has yet to see
        watchdog.idle = True
        watchdog.switch(True)

    def reset(self, arguments: Portable) -> StepResult:
        starts: Mapping[int, ResetArguments] = arguments.value
        self._ended = [slot for slot in self._ended if slot not in starts]
        with watchdog.busy():
            for slot, (seed, options) in starts.items():
                if (life := self._between_lives.pop(slot, None)) and seed is None and not options:
                    self._batch.infos[slot] = life.reset_info
                else:
                    self._begin(slot, seed, options)
        infos: list[Any] = [info if slot in starts else {} for slot, info in enumerate(self._batch.infos)]
        return StepResult(self._observations(), [0.0] * len(infos), [], pack_infos(infos), {})

    def _observations(self) -> Array | bytes:
        observations = self._batch.observations
        for slot, life in self._between_lives.items():
            observations = observations.copy()
            self._batch.observation_layout.put(observations, slot, life.final_observation)
        return observations.copy() if observations.dtype.hasobject else observations.tobytes()

    def _begin(self, slot: int, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        sampler, jobs = self._sampler, self._sampler.jobs
        if self._player.source.active[slot]:  # an episode that is cut short is not recorded, and leaves its number
            self._collect()
            episode, _, _ = job = jobs.head(slot)
            self._player.drop(slot)
            sampler.episodes.drop(slot, episode)
        else:
            episode, _, _ = job = (jobs.ahead[slot] or jobs.look_ahead(slot)).pop()
        try:
            state = generator_state(self._batch.env(slot, episode).unwrapped.np_random)
            self._batch.reset_with(slot, seed, options, episode)
        except Exception as error:
            self._player.fail(Failure(slot, error))
            self._collect()
            raise self._failure(slot, "reset", error) from None
        sampler.episodes.callers_starts[episode] = CallersStart(
            UNKNOWN if seed is None or seed >= 2**63 else seed, state
        )
        self._player.begin({slot: job})

    def _collect(self) -> None:
        self._sampler.collect(self._player.take_block())

    def step(self, action_bytes: bytes, are_wide: bool, resets_in_same_step: bool) -> StepResult:
        """Its arguments are of the plainest types, since the caller waits while they are pickled."""
        batch, layout, finals = self._batch, self._batch.action_layout, {}
        dtype = layout.wide_dtype if are_wide else layout.dtype
        actions = np.frombuffer(action_bytes, dtype).reshape(-1, *layout.shape)
        with watchdog.busy():
            if self._slots_with_lives:
                self._player.source.waiting = list(self._between_lives)
            rewards, ends = self._player.step_for_caller(actions, are_wide)
            if self._player.is_full:
                self._collect()
            for end in ends:
                if end.error:
                    raise self._failure(end.slot, "step", end.error)
            due, self._ended = self._ended, [end.slot for end in ends]
            if resets_in_same_step:
                due, self._ended = self._ended, []
                for slot in due:
                    (final,) = batch.observation_layout.split(batch.observations[slot : slot + 1])
                    finals[slot] = final, pickled(dict(batch.infos[slot]))
            if self._slots_with_lives:
                ends = ends + self._end_lives({end.slot for end in ends}, finals if resets_in_same_step else None)
            for slot in due:
                self._begin(slot)
        return StepResult(self._observations(), rewards.tolist(), ends, pack_infos(batch.infos), finals)

    def _end_lives(self, ended: set[int], finals: dict[int, tuple[Any, bytes]] | None) -> list[EpisodeEnd]:
        """A lost life is an end for the caller, while the recorded game goes on. `finals` is for same-step mode."""
        batch, layout, ends = self._batch, self._batch.observation_layout, []
        for slot in list(self._between_lives):
            batch.infos[slot] = self._between_lives.pop(slot).reset_info
        for slot in self._slots_with_lives:
            game = game_with_lives(batch.env(slot))
            assert game
            life, game.lost_life = game.lost_life, None
            if not life or slot in ended:
                continue
            ends.append(EpisodeEnd(slot, True, False))
            if finals is None:
                self._between_lives[slot] = life
            else:
                layout.put(final := layout.blank(1), 0, life.final_observation)
                finals[slot] = layout.split(final)[0], pickled(batch.infos[slot] | {RAW_RETURN: None})
                batch.infos[slot] = life.reset_info
        return ends

    def _failure(self, slot: int, method: str, error: Exception) -> RunError:
        return RunError(f"Environment {self._first_slot + slot} failed in {method}():\n{explain(error)}")

    def apply(self, function: Portable, arguments: Portable) -> bytes:
        """A pickle of what `function(env, argument)` gives for some slots, or of the AttributeError that it raised."""
        try:
            with watchdog.busy():
                envs = {slot: self._batch.env(slot, self._first_slot + slot) for slot in arguments.value}
                results = [function.value(env, arguments.value[slot]) for slot, env in envs.items()]
                return bytes(cloudpickle.dumps(results))
        except AttributeError as error:  # callers test for it
            return pickle.dumps(AttributeError(str(error)))
        except Exception as error:
            raise RunError(f"The call failed, or its result cannot be sent:\n{explain(error)}") from None

    def render(self, args_by_slot: Portable) -> list[Array | str]:
        """For some slots, the image, or the reason why there is none."""
        camera, images = self._config.camera, list[Array | str]()
        camera = replace(camera, options=replace(camera.options, caption=False, video_quality="full"))
        for slot, args in args_by_slot.value.items():
            try:
                with watchdog.busy():
                    images.append(camera.frame(self._batch, slot, EpisodeProgress(), **args).copy())
            except RunError as error:
                images.append(str(error))
        return images

    def report(self, last: bool) -> SampleReport:
        """Its `next_indices` include the episodes in play, whose numbers a new actor would use again."""
        if last and self._clips:
            self._clips.finish()
        self._collect()
        report, jobs = self._sampler.flush()[0], self._sampler.jobs
        report = replace(report, next_indices=report.next_indices - jobs.stride * jobs.in_play)
        if report.rows:
            report.rows.table["slot"] += np.int32(self._first_slot)
        return report

    def close(self) -> None:
        if hasattr(self, "_sampler"):
            self._player.drop_all()
        if hasattr(self, "_batch"):
            self._batch.close()
