"""What it takes to replay a stored run's episodes: its environments, its camera, and trust in its code."""

import contextlib
import itertools
import logging
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollcast import usercode
from rollcast.actors.camera import Camera, replay_lacks_policy_draws
from rollcast.actors.probes.prober import NO_SEEDS
from rollcast.actors.replay import Replayer
from rollcast.data.groups import Group
from rollcast.data.records import ReplayJob
from rollcast.data.transitions import EpisodeArrays, KeptEpisodes
from rollcast.envs.external.batch import find_env
from rollcast.envs.group_spec import GroupSpec
from rollcast.envs.installed import blank_frames_advice
from rollcast.errors import InputError, RunError, brief
from rollcast.options.checks import is_label
from rollcast.options.readers import mapping
from rollcast.options.secrets import secrets_in, with_secrets
from rollcast.options.settings import OPTIONS, EnvConfig, VideoOptions
from rollcast.options.stored import is_nameless, typed_settings
from rollcast.recording import run_folder as files
from rollcast.recording.downloads import local_folder
from rollcast.recording.ledger import Ledger, reading
from rollcast.recording.trust import Trust, code_in_group, code_in_video_options
from rollcast.recording.videos import write_video
from rollcast.runtime.store import is_url, with_urls

log = logging.getLogger("rollcast")
MOST_OPEN_FILES, LARGEST_OPEN_FILE = 64, 2**23
OPENING_KEYWORDS = ("trust_code", "env_args", "policy_args")


class ReplayableRun:
    """The part of `Run` that replays need. `rollcast.open` explains the arguments."""

    def __init__(
        self,
        folder: Path,
        env: object = None,
        python: str | os.PathLike[str] | None = None,
        trust_code: bool = False,
        env_args: Mapping[str, object] | None = None,
        policy_args: Mapping[str, object] | None = None,
    ) -> None:
        self.folder = folder
        self.description = files.read_description(folder)
        self._env = env
        self._python = python
        self.trust = Trust(self.description)
        self.env_args, self.policy_args = dict[str, Any](), dict[str, Any]()
        self._open_files: dict[Path, KeptEpisodes] = {}  # the last that were read, since neighbours share them
        self._lacks_observations = is_url(with_urls(folder)) and self._settings["keep_observations"]
        self._accept(trust_code, env_args, policy_args)

    def _accept(self, trust_code: bool = False, env_args: object = None, policy_args: object = None) -> None:
        self.env_args |= mapping("env_args", env_args or {})
        self.policy_args |= mapping("policy_args", policy_args or {})
        if trust_code:
            self.trust.add()
            with reading(self.folder) as ledger:
                self.trust.add_groups(ledger.groups().values())
            if files.holds_run(stages := self.folder / files.EVALUATION) and not stages.is_symlink():
                ReplayableRun(stages, trust_code=True)

    def _others(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Takes those of a method's keywords that `rollcast.open` has too, and gives the rest."""
        others = dict(keywords)
        self._accept(*(others.pop(name, None) for name in OPENING_KEYWORDS))
        return others

    @property
    def env_config(self) -> EnvConfig:
        """Says in which interpreter the environment runs. One that is given as an object runs in this one."""
        stored = self._settings
        python = self._python or (stored["python"] if isinstance(self._env, str | None) else None)
        return EnvConfig(python=python, process_per_slot=stored["process_per_slot"])

    @property
    def _settings(self) -> dict[str, Any]:
        return typed_settings(self.description)

    def replay_job(self, ledger: Ledger, episode: int) -> ReplayJob:
        if replay_job := ledger.replay_job(episode):
            return replay_job
        dropped = self._settings["keep_actions"] == "ranked"
        why = "--keep-actions ranked dropped its actions"
        why = why if dropped else "a vector engine, or --seeding worker, records no seeds"
        raise InputError(
            f"Episode {episode} cannot be replayed: {why}. Only the ranked episodes have videos. To export every "
            "episode, run with --keep-observations."
        )

    def camera(self, video_format: str, **changes: object) -> Camera:
        options = self.video_options(video_format=video_format, **changes)
        return Camera.from_options(options, may_import=self.env_config.python is None)

    def video_options(self, **changes: object) -> VideoOptions:
        """The run's own, except for those in `changes`."""
        stored = {name: self._settings[name] for name in vars(VideoOptions()) if name not in changes}
        for name in (name for name, value in stored.items() if is_nameless(value)):
            raise InputError(
                f"The run's {name} was made from Python objects, which the folder cannot name. "
                f"Give it again: replay(episode, {name}=...), or {OPTIONS[name].flag}."
            )
        self.trust.check(self.folder, code_in_video_options(stored))
        stored = with_secrets(stored, self.env_args, "--env-arg")
        return VideoOptions.from_keywords(stored | changes)

    def write_result(self, name: str, result: Mapping[str, object], videos: Mapping[str, bytes] = {}) -> bool:
        """Adds a result to the folder and to its page. A folder that cannot be written gets only a warning."""
        from rollcast.report.pages import write_page  # slow to import

        try:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            for path, data in videos.items():
                write_video(self.folder / path, data)
            files.write_json(self.folder / name, result)
            write_page(self.folder)
        except OSError as error:
            log.warning(f"The result is not stored in {self.folder}: {error.strerror}.")
            return False
        return True

    def kept_files(self, ledger: Ledger, episodes: Sequence[int]) -> dict[int, Path]:
        """For those whose observations --keep-observations stored."""
        folder = self.folder / files.OBSERVATIONS
        if self._lacks_observations:
            self._lacks_observations = False
            local_folder(with_urls(self.folder), with_observations=True)
        names = ledger.observation_files(episodes) if folder.is_dir() else {}
        paths = {name: folder / name for name in set(names.values()) if (folder / name).is_file()}
        return {episode: paths[name] for episode, name in names.items() if name in paths}

    def kept_arrays(self, episode: int, path: Path) -> EpisodeArrays:
        try:
            kept = self._open_files.pop(path, None) or KeptEpisodes.from_npz(path, episode)
            arrays = kept.episode(episode)
        except Exception as error:
            raise InputError(
                f"{path} cannot be read ({brief(error)}). Restore it from a copy, or remove it to replay its episodes."
            ) from None
        if kept.arrays.observations.nbytes <= LARGEST_OPEN_FILE:
            self._open_files[path] = kept
        if len(self._open_files) > MOST_OPEN_FILES:
            del self._open_files[next(iter(self._open_files))]
        return arrays

    def check_may_render(self, group: Group) -> None:
        """Raises UntrustedError if that would run the folder's code unasked. It loads nothing."""
        self.trust.check(self.folder, code_in_video_options(self._settings))
        self._check_may_build(group)

    def _check_may_build(self, group: Group) -> None:
        python = self.env_config.python if self._python is None else None
        named = itertools.chain([str(python)] if python else [], code_in_group(group, with_env=self._env is None))
        self.trust.check(self.folder, named, group)

    def _with_given_arguments(self, group: Group) -> Group:
        """Those of the user's that supply no secret are keywords for the environment."""
        stored = {name: getattr(group, name) for name in ("env_args", "wrappers", "options")}
        secrets = {name for name, _ in secrets_in([stored, group.fields, self._settings["render_args"]])}
        filled = with_secrets(stored, self.env_args, "--env-arg")
        others = {name: value for name, value in self.env_args.items() if name not in secrets}
        return replace(group, **filled | {"env_args": filled["env_args"] | others})

    def spec(self, group: Group) -> GroupSpec:
        """The group with the code that replays it."""
        stored = group
        if self._env is not None:  # the caller's factory supplies what could not be stored
            group = replace(group, env_args={}) if is_nameless(group.env_args) else group
            group = replace(group, wrappers=()) if is_nameless(group.wrappers) else group
        elif is_label(group.env) or is_nameless([group.env_args, group.wrappers]):
            raise InputError(
                f"The run's environment {group.env} was made from Python objects, which the folder cannot name. "
                "Give it again, with its wrappers: rollcast.open(folder, env=...), or --env file.py:name."
            )
        self._check_may_build(stored)
        group, folder = self._with_given_arguments(group), None
        if self._env is None and self.trust.holds():
            usercode.add_to_path(Path(folder := self.description["working_folder"]))  # for `module:name`
        if self._env is None and (file := group.env.rpartition(":")[0]).endswith(".py") and not Path(file).exists():
            raise InputError(f"There is no file {file}. If the environment has moved, give --env FILE.py:NAME.")
        return GroupSpec(group, find_env(group.env if self._env is None else self._env, self.env_config, folder))


def why_it_cannot_replay(group: Group) -> str:
    """By what the run's probe found. Empty if it can."""
    if replay_lacks_policy_draws(group.traits):
        return f"{group.env} and the policy draw on one global generator. Give the policy a generator of its own."
    if group.traits.is_vector_env:
        return f"{group.env} steps a whole batch, and cannot start one episode from a seed. Run a single environment."
    if group.traits.replay_problem == NO_SEEDS:
        return f"Its {NO_SEEDS}. Run it without --seeding worker."
    if group.traits.replay_problem:
        return (
            f"In {group.env}, {group.traits.replay_problem}. Make reset(seed=) decide the whole episode, and run again."
        )
    return ""


def render(spec: GroupSpec, replay_job: ReplayJob, camera: Camera) -> bytes:
    """In this process."""
    with contextlib.closing(Replayer(threading.Event())) as replayer:
        video = replayer.render(spec, replay_job, camera)
    if video.problem:
        raise (InputError if video.bad_input else RunError)(f"Episode {video.episode} cannot be shown. {video.problem}")
    log.info(f"Video of episode {video.episode}: {video.pace}")
    if video.blank:
        log.warning(f"Every frame of that video is blank. {blank_frames_advice()}")
    return video.data
