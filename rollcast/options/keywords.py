"""The options as typed keywords. `make options` writes this file from settings.py, so do not edit it."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, SupportsFloat, TypedDict

from rollcast.data.records import Episode


class _Seed(TypedDict, total=False):
    seed: int
    """The run's seed, from which each episode's seed is derived. Default: 0."""
    wrappers: Sequence[Any] | Callable[..., Any]
    """Atari, StackFrames, FlattenPaths, one of Gymnasium's, or file.py:name. Innermost first."""
    max_steps: int | None
    """Truncate each episode after N steps."""
    success: str | float | Callable[[Episode], object] | None
    """What counts as success: an info key, a return to reach, or file.py:function. Default: info's is_success or
    success."""
    success_when: Literal["auto", "end", "any"]
    """Count success at the last step, or at any. Default: any for info's success, otherwise end."""
    rank_by: str | Callable[[Episode], SupportsFloat]
    """What makes an episode the best: return, length, an info key, or file.py:function. Default: return."""
    record: Sequence[str]
    """Store values from info with each episode."""
    milestones: Sequence[str]
    """Keys of info, in the task's order: give the share of episodes that passed each."""
    best: int
    """Keep videos of the best K episodes. Default: 3."""
    worst: int
    """Keep videos of the worst K episodes."""
    failed: int | Literal["all"]
    """Keep videos of K episodes that did not succeed."""
    every: int
    """Also keep a video of every N-th episode."""
    rank_every: int
    """Rank only every N-th episode. Default: 1."""
    clip_when: int | str | Callable[[int], object] | None
    """Start a clip every N batch steps, or when a function says so."""
    clip_length: int
    """The length of each clip. Default: 200."""
    slot: int | None
    """Take --every and clips from this slot alone."""
    grid: bool
    """Tile each clip's slots, and also each ranking, as one video."""
    capture: Literal["auto", "reuse", "fresh", "live"]
    """Render by replay, in a reused or a fresh environment, or live as episodes play. Default: auto."""
    cpus_per_worker: float
    """CPUs for each worker. Default: 1."""
    gpus_per_worker: float
    """GPUs for each worker; fractions work."""
    resources: Mapping[str, float]
    """A custom Ray resource for each worker."""
    hang_timeout: float
    """Replace a worker whose step takes longer. Default: 600."""
    allow_changes: bool
    """Go on although code, weights, files or a suite's simulator have changed. The summary says so."""
    keep_actions: Literal["all", "ranked"]
    """Which episodes can be replayed later. Default: all."""
    keep_observations: bool
    """Store the observations, so that an export needs no replay."""
    plot_interval: float
    """The time between updates of the plots and the page. Default: 30."""
    track: Sequence[str]
    """Send the settings, curves, summary and videos to this tracker or plug-in."""
    sinks: Sequence[Any]
    """Functions, or objects with add(row), that get each episode's row."""
    progress: bool
    """Show progress on standard error. Default: on in run, off in a Rollout."""


class _EnvArgs(TypedDict, total=False):
    env_args: Mapping[str, Any]
    """A keyword for the environment."""


class _Cases(TypedDict, total=False):
    cases: str | os.PathLike[str] | Sequence[Mapping[str, Any]] | Mapping[str, Any] | None
    """Scenarios to play, in a CSV, JSON, JSON Lines or YAML file."""
    case: Sequence[str]
    """Play only this case of the file or the suite."""


class _Vary(TypedDict, total=False):
    vary: Mapping[str, Any] | Sequence[str]
    """Give each episode its own value of an environment argument, or of options.KEY for reset, from a range or a
    list."""
    seeding: Literal["episode", "worker"]
    """Seed each episode, or each environment once. Default: episode."""
    in_order: bool
    """Play one copy of the environment, episode after episode, as a plain loop does. Default: where episodes
    depend on earlier ones."""
    python: str | os.PathLike[str] | None
    """Run the environment in this Python, which needs only NumPy."""
    process_per_slot: bool
    """With --python: a process for each environment."""
    loader: str | Callable[[Any], object] | None
    """A function that turns the path of each of --policy's files into a policy."""
    deterministic: bool | None
    """Play a model's most likely action, or sample one. Default: deterministic."""
    observe: Mapping[str, Any] | Sequence[str]
    """Give the policy this image too, rendered only when the policy is asked. SOURCE is as for --picture."""
    latency: int
    """Delay each of the policy's replies by this many steps."""
    policy_for: Mapping[str, Any] | Sequence[str]
    """Play some of several agents with another policy, such as 'adversary_*=chase.py:policy'."""
    shared_inference: bool
    """Keep one copy of the policy, in an actor that serves the workers."""
    inference_gpus: float | None
    """GPUs for --shared-inference. Default: 1 where there is one."""
    team: Sequence[str]
    """Score only these agents, by name or pattern. Default: all."""
    no_audit: bool
    """Do not check episodes by playing them again in a new environment."""
    min_success: float | None
    """The success rate to reach, from 0 to 1. Below it, the command exits with 3."""
    measure: Literal["auto", "success", "return"]
    """What decisions, tables and curves go by. Default: success, if there is a signal."""
    envs_per_worker: int | None
    """Environments in each worker, which is the policy's batch size. Default: 16."""


class _PolicyArgs(TypedDict, total=False):
    policy_args: Mapping[str, Any]
    """A keyword for the policy."""
    trust_code: bool
    """Let a model file, or a folder that is resumed, run its code."""


class _Follow(TypedDict, total=False):
    follow: float | None
    """Keep evaluating new checkpoints; stop after SECONDS without one."""
    min_return: float | None
    """The mean return to reach. Below it, the command exits with 3."""
    until_decided: bool
    """Stop once one policy is clearly the best, or a single policy is clearly above or below --min-success or
    --min-return. --episodes is then the most to play, by default 1,000."""
    interval_width: float | None
    """With --until-decided and one policy: stop once the interval is this narrow."""
    return_range: Sequence[float] | None
    """The lowest and highest possible return, which --until-decided needs to decide by return."""


class _Picture(TypedDict, total=False):
    picture: Sequence[Any] | Mapping[str, Any] | Callable[..., Any]
    """render, obs:PATH, camera:NAME, render()'s arguments as JSON, or file.py:function. It may end in ,flip
    ,rotate=180 ,size=WIDTHxHEIGHT or ,pad=WIDTHxHEIGHT. Several are shown side by side. Default: render."""
    caption: bool
    """Write the episode, step, return, case, prompt and outcome on each frame."""
    size: int | str | Sequence[int] | None
    """The size of each frame, in pixels."""
    fps: float | None
    """Frames a second. Default: real time."""
    frame_every: int
    """Render only every N-th frame. Default: 1."""
    video_format: Literal["mp4", "gif", "avi", "png"]
    """png gives a folder of frames. Default: mp4."""
    video_quality: Literal["fast", "full"]
    """Without a GPU, draw MuJoCo's videos with cheaper effects, or with the simulator's own. Default: fast."""
    render_args: Mapping[str, Any]
    """A keyword for render()."""
    adjust_camera: str | Callable[[Any], object] | None
    """A function to call with the environment before each frame."""
    bgr: bool
    """The source gives blue, green, red, as OpenCV does."""
    pixel_range: Sequence[float] | None
    """The pixel values of black and white."""


class _Overlay(TypedDict, total=False):
    overlay: str | None
    """Draw one of the policy's extras as a heat map, such as attention."""
    overlay_style: Literal["blend", "beside"]
    """Draw the map over the frame, or beside it. Default: blend."""


class _Workers(TypedDict, total=False):
    workers: int | None
    """How many worker processes play; 0 plays in this process. Default: one for each core."""
    address: str | None
    """Join this Ray cluster, or stay on this machine with `local`. Default: $RAY_ADDRESS, or a SLURM job's nodes,
    or this machine."""
    send_env: Sequence[str]
    """Send this environment variable to other nodes."""


class _Out(TypedDict, total=False):
    out: str | os.PathLike[str] | None
    """The run folder, which may be in a store: s3://BUCKET/PATH. Default: a new one under runs/."""
    resume: bool
    """Finish or extend the run in --out."""


class _MaxLag(TypedDict, total=False):
    max_lag: int | None
    """At most N + 1 episodes or fragments are being played or waiting for your loop."""
    drop_oldest: bool
    """If your loop is slow, drop the oldest episodes or fragments, so that the workers never wait."""


class RunOptions(_Seed, _EnvArgs, _Cases, _Vary, _PolicyArgs, _Follow, _Picture, _Overlay, _Workers, _Out):
    """The keywords of `rollcast.run`."""


class RolloutOptions(_Seed, _EnvArgs, _Cases, _Vary, _PolicyArgs, _Picture, _Overlay, _Workers, _Out, _MaxLag):
    """The keywords of `Rollout`."""


class EvaluationOptions(_Seed, _EnvArgs, _Vary, _PolicyArgs, _Picture, _Overlay, _Workers):
    """The keywords of `Rollout.evaluate`."""


class VectorOptions(_Seed, _EnvArgs, _Picture, _Workers, _Out):
    """The keywords of `make_vec`."""


class ReplayOptions(_EnvArgs, _PolicyArgs, _Picture, _Overlay):
    """The keywords of `Run.replay`."""


class OpeningOptions(_EnvArgs, _PolicyArgs):
    """The keywords of all that builds a stored run's environment."""


class PoolOptions(_Workers):
    """The keywords of all that starts workers for a stored run."""
