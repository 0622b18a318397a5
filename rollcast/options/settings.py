"""Every option of a run, in small configs. Python keywords and command-line flags both end here.

The fields' names are the public keywords, and run.json's too. After a change, run `make options`.
"""

import inspect
import os
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, SupportsFloat, TypeVar

from rollcast.errors import InputError
from rollcast.options import readers as read
from rollcast.options.checks import flag, label, real_number, whole_number
from rollcast.options.declaration import Config, Option, Tag, check_keywords, declared_options, option
from rollcast.options.readers import MOST_VIDEOS, at_least, whole
from rollcast.options.secrets import is_secret_name

if TYPE_CHECKING:
    from rollcast.data.records import Array, Episode

Function = TypeVar("Function", bound=Callable[..., object])
DEFAULT_EPISODES = 100
MOST_EPISODES = 2**32  # as many as there are seeds
MOST_SLOTS = 65_536
ARGUMENTS = ("env_args", "policy_args", "render_args")  # the options that hold keywords for the user's code
NOT_FOR_EVALUATIONS = ("out", "resume", "cases", "case")  # they play the rollout's environment, into its folder
VIDEO_SUFFIXES = {"mp4": ".mp4", "gif": ".gif", "avi": ".avi", "png": ".frames"}  # by format; the last is a folder


def check_amount(episodes: int | None, steps: int | None) -> tuple[int | None, int | None]:
    if episodes is not None and steps is not None:
        raise InputError("Give --episodes or --steps, not both.")
    if episodes is not None:
        episodes = whole_number("episodes", episodes, 1, MOST_EPISODES)
    if steps is not None:
        steps = whole_number("steps", steps, 1, 10**15)
    return episodes, steps


def _emptied(value: object) -> object:
    return {} if isinstance(value, Mapping) else ()


def _plain_cases(cases: object) -> object:
    return os.fspath(cases) if isinstance(cases, str | os.PathLike) else cases and "<list>"


# fmt: off
@dataclass(frozen=True)
class EnvConfig(Config):
    """Which episodes are played, in which environments."""

    heading = "Environment"

    seed: int = option(
        0, "SEED", "The run's seed, from which each episode's seed is derived.",
        whole(0, 2**63 - 1), "fixed", "common", shown_default="0")
    env_args: Mapping[str, Any] = option(
        {}, "KEY=VALUE", "A keyword for the environment.",
        read.mapping, "fixed", "common", flag="--env-arg", plain=_emptied)
    cases: object = option(
        None, "FILE", "Scenarios to play, in a CSV, JSON, JSON Lines or YAML file.",
        None, "needs policy", plain=_plain_cases,
        takes="str | os.PathLike[str] | Sequence[Mapping[str, Any]] | Mapping[str, Any] | None")
    case: Sequence[str] = option(
        (), "NAME", "Play only this case of the file or the suite.", read.texts, "fixed", "needs policy", needs="cases")
    vary: Mapping[str, Any] = option(
        {}, "KEY=LOW:HIGH|A,B,C",
        "Give each episode its own value of an environment argument, or of options.KEY for reset, from a range or a "
        "list.",
        read.vary, "fixed", "needs policy", takes="Mapping[str, Any] | Sequence[str]")
    wrappers: Any = option(
        (), "'NAME(ARGS)'", "Atari, StackFrames, FlattenPaths, one of Gymnasium's, or file.py:name. Innermost first.",
        None, "fixed", flag="--wrapper", plain=lambda wrappers: (), takes="Sequence[Any] | Callable[..., Any]")
    max_steps: int | None = option(None, "N", "Truncate each episode after N steps.", whole(1, 2**62), "fixed")
    seeding: Literal["episode", "worker"] = option(
        "episode", "episode|worker", "Seed each episode, or each environment once.", None, "fixed", "needs policy")
    in_order: bool = option(
        False, "", "Play one copy of the environment, episode after episode, as a plain loop does.",
        None, "inherited", "fixed", "needs policy", shown_default="where episodes depend on earlier ones")
    python: str | os.PathLike[str] | None = option(
        None, "PATH", "Run the environment in this Python, which needs only NumPy.", read.interpreter, "needs policy")
    process_per_slot: bool = option(
        False, "", "With --python: a process for each environment.", None, "inherited", "needs policy")


@dataclass(frozen=True)
class PolicyConfig(Config):
    """How the policy is loaded and played."""

    heading = "Policy"

    policy_args: Mapping[str, Any] = option(
        {}, "KEY=VALUE", "A keyword for the policy.",
        read.mapping, "fixed", "needs policy", flag="--policy-arg", plain=_emptied)
    loader: str | Callable[[Any], object] | None = option(
        None, "FILE.py:NAME", "A function that turns the path of each of --policy's files into a policy.",
        None, "inherited", "needs policy", plain=label)
    deterministic: bool | None = option(
        None, "", "Play a model's most likely action, or sample one.",
        None, "needs policy", flag="--deterministic/--stochastic", shown_default="deterministic")
    trust_code: bool = option(
        False, "", "Let a model file, or a folder that is resumed, run its code.", None, "needs policy")
    follow: float | None = option(
        None, "SECONDS", "Keep evaluating new checkpoints; stop after SECONDS without one.",
        at_least(0), "needs policy", "run only")
    observe: Mapping[str, Any] = option(
        {}, "NAME=SOURCE",
        "Give the policy this image too, rendered only when the policy is asked. SOURCE is as for --picture.",
        read.named_sources, "fixed", "needs policy", plain=_emptied, takes="Mapping[str, Any] | Sequence[str]")
    latency: int = option(
        0, "STEPS", "Delay each of the policy's replies by this many steps.", whole(0, 10**6), "fixed", "needs policy")
    policy_for: Mapping[str, Any] = option(
        {}, "'AGENT=SPEC'", "Play some of several agents with another policy, such as 'adversary_*=chase.py:policy'.",
        read.agent_policies, "fixed", "needs policy", plain=_emptied, takes="Mapping[str, Any] | Sequence[str]")
    shared_inference: bool = option(
        False, "", "Keep one copy of the policy, in an actor that serves the workers.", None, "needs policy")
    inference_gpus: float | None = option(
        None, "N", "GPUs for --shared-inference.",
        at_least(0), "needs policy", needs="shared_inference", shown_default="1 where there is one")


@dataclass(frozen=True)
class ScoringOptions(Config):
    """How an episode's score and success are decided, and which of its values are recorded."""

    heading = "Scores"

    success: "str | float | Callable[[Episode], object] | None" = option(
        None, "WHAT", "What counts as success: an info key, a return to reach, or file.py:function.",
        read.success, "fixed", "common", plain=label, shown_default="info's is_success or success")
    success_when: Literal["auto", "end", "any"] = option(
        "auto", "end|any", "Count success at the last step, or at any.",
        None, "inherited", "fixed", shown_default="any for info's success, otherwise end")
    rank_by: "str | Callable[[Episode], SupportsFloat]" = option(
        "return", "WHAT", "What makes an episode the best: return, length, an info key, or file.py:function.",
        read.rank_by, "fixed", plain=label)
    record: Sequence[str] = option(
        (), "[start:|sum:][obs:]PATH", "Store values from info with each episode.", read.texts, "fixed")
    milestones: Sequence[str] = option(
        (), "KEY,KEY,...", "Keys of info, in the task's order: give the share of episodes that passed each.",
        read.milestones, "fixed")
    team: Sequence[str] = option(
        (), "AGENT", "Score only these agents, by name or pattern.",
        read.texts, "fixed", "needs policy", shown_default="all")
    no_audit: bool = option(
        False, "", "Do not check episodes by playing them again in a new environment.", None, "needs policy")


@dataclass(frozen=True)
class VerdictOptions(Config):
    """What policies are judged by, and whether the run stops once that is decided."""

    heading = "Decisions"

    min_success: float | None = option(
        None, "X", "The success rate to reach, from 0 to 1. Below it, the command exits with 3.",
        read.share, "needs policy")
    min_return: float | None = option(
        None, "X", "The mean return to reach. Below it, the command exits with 3.",
        real_number, "needs policy", "run only", needs="until_decided")
    until_decided: bool = option(
        False, "",
        "Stop once one policy is clearly the best, or a single policy is clearly above or below --min-success or "
        "--min-return. --episodes is then the most to play, by default 1,000.",
        None, "needs policy", "run only")
    interval_width: float | None = option(
        None, "X", "With --until-decided and one policy: stop once the interval is this narrow.",
        at_least(1e-12), "needs policy", "run only", needs="until_decided")
    return_range: tuple[float, float] | None = option(
        None, "LOW HIGH", "The lowest and highest possible return, which --until-decided needs to decide by return.",
        read.return_range, "needs policy", "run only", needs="until_decided", takes="Sequence[float] | None")
    measure: Literal["auto", "success", "return"] = option(
        "auto", "success|return", "What decisions, tables and curves go by.",
        None, "inherited", "needs policy", shown_default="success, if there is a signal")


@dataclass(frozen=True)
class VideoSelection(Config):
    """Which episodes and steps get a video. A resumed run inherits these, so that it loses no video by omission."""

    heading = "Which videos to keep"

    best: int = option(3, "K", "Keep videos of the best K episodes.", whole(0, MOST_VIDEOS), "inherited", "common")
    worst: int = option(0, "K", "Keep videos of the worst K episodes.", whole(0, MOST_VIDEOS), "inherited", "common")
    failed: int | Literal["all"] = option(
        0, "K|all", "Keep videos of K episodes that did not succeed.", read.count_or_all, "inherited", "common")
    every: int = option(0, "N", "Also keep a video of every N-th episode.", whole(0, MOST_EPISODES), "inherited")
    rank_every: int = option(1, "N", "Rank only every N-th episode.", whole(1, MOST_EPISODES), "inherited", "fixed")
    clip_when: int | str | Callable[[int], object] | None = option(
        None, "N|FILE.py:NAME", "Start a clip every N batch steps, or when a function says so.",
        read.trigger, "inherited", plain=label)
    clip_length: int = option(
        200, "FRAMES", "The length of each clip.", whole(1, 10**7), "inherited", needs="clip_when")
    slot: int | None = option(
        None, "S", "Take --every and clips from this slot alone.", whole(0, MOST_SLOTS - 1), "inherited")
    grid: bool = option(False, "", "Tile each clip's slots, and also each ranking, as one video.", None, "inherited")
    capture: Literal["auto", "reuse", "fresh", "live"] = option(
        "auto", "auto|reuse|fresh|live",
        "Render by replay, in a reused or a fresh environment, or live as episodes play.")

    def picks(self, episode: "int | Array", index: "int | Array", width: int) -> "bool | Array":
        """Whether `every` asks for an episode's video. It takes numbers or arrays, and needs `every` to be set."""
        if self.slot is None:
            return episode % self.every == 0
        return (index % width == self.slot) & (index // width % self.every == 0)

    @property
    def wants_episode_videos(self) -> bool:
        return bool(self.best or self.worst or self.failed or self.every)

    @property
    def wants_videos(self) -> bool:
        return self.wants_episode_videos or self.clip_when is not None


@dataclass(frozen=True)
class VideoOptions(Config):
    """What frames show, and how they are stored."""

    heading = "What videos show"

    picture: Sequence[Any] = option(
        ("render",), "SOURCE",
        "render, obs:PATH, camera:NAME, render()'s arguments as JSON, or file.py:function. It may end in ,flip "
        ",rotate=180 ,size=WIDTHxHEIGHT or ,pad=WIDTHxHEIGHT. Several are shown side by side.",
        read.image_sources, "inherited", plain=lambda sources: tuple(map(label, sources)), shown_default="render",
        takes="Sequence[Any] | Mapping[str, Any] | Callable[..., Any]")
    caption: bool = option(
        False, "", "Write the episode, step, return, case, prompt and outcome on each frame.", None, "inherited")
    size: tuple[int, ...] | None = option(
        None, "WIDTH[xHEIGHT]", "The size of each frame, in pixels.",
        read.read_size, "inherited", takes="int | str | Sequence[int] | None")
    fps: float | None = option(None, "X", "Frames a second.", read.frame_rate, "inherited", shown_default="real time")
    frame_every: int = option(1, "N", "Render only every N-th frame.", whole(1, 10**6), "inherited")
    video_format: Literal["mp4", "gif", "avi", "png"] = option(
        "mp4", "mp4|gif|avi|png", "png gives a folder of frames.", None, "inherited", "fixed")
    video_quality: Literal["fast", "full"] = option(
        "fast", "fast|full", "Without a GPU, draw MuJoCo's videos with cheaper effects, or with the simulator's own.",
        None, "inherited")
    render_args: Mapping[str, Any] = option(
        {}, "KEY=VALUE", "A keyword for render().", read.mapping, "inherited", flag="--render-arg", plain=_emptied)
    adjust_camera: str | Callable[[Any], object] | None = option(
        None, "FILE.py:NAME", "A function to call with the environment before each frame.",
        None, "inherited", plain=label)
    overlay: str | None = option(
        None, "EXTRA", "Draw one of the policy's extras as a heat map, such as attention.",
        read.text, "inherited", "needs policy")
    overlay_style: Literal["blend", "beside"] = option(
        "blend", "blend|beside", "Draw the map over the frame, or beside it.",
        None, "inherited", "needs policy", needs="overlay")
    bgr: bool = option(False, "", "The source gives blue, green, red, as OpenCV does.", None, "inherited")
    pixel_range: Sequence[float] | None = option(
        None, "LOW HIGH", "The pixel values of black and white.", read.pixel_range, "inherited")

    @property
    def suffix(self) -> str:
        return VIDEO_SUFFIXES[self.video_format]


@dataclass(frozen=True)
class WorkerConfig(Config):
    """Where the actors run, and what each one gets."""

    heading = "Workers and clusters"

    workers: int | None = option(
        None, "N", "How many worker processes play; 0 plays in this process.",
        whole(0, 10_000), "incidental", "common", shown_default="one for each core")
    address: str | None = option(
        None, "ADDRESS", "Join this Ray cluster, or stay on this machine with `local`.",
        read.text, "incidental", shown_default="$RAY_ADDRESS, or a SLURM job's nodes, or this machine")
    send_env: Sequence[str] = option((), "NAME", "Send this environment variable to other nodes.", read.variable_names)
    envs_per_worker: int | None = option(
        None, "N", "Environments in each worker, which is the policy's batch size.",
        whole(1, MOST_SLOTS), "needs policy", shown_default="16")
    cpus_per_worker: float = option(1, "N", "CPUs for each worker.", at_least(0))
    gpus_per_worker: float = option(0, "N", "GPUs for each worker; fractions work.", at_least(0))
    resources: Mapping[str, float] = option(
        {}, "KEY=VALUE", "A custom Ray resource for each worker.", read.resources, flag="--resource")
    hang_timeout: float = option(600, "SECONDS", "Replace a worker whose step takes longer.", at_least(0))


@dataclass(frozen=True)
class OutputConfig(Config):
    """Where results go: the run folder, the terminal, the user's sinks and a consumer."""

    heading = "Output"

    out: str | os.PathLike[str] | None = option(
        None, "DIR|URL", "The run folder, which may be in a store: s3://BUCKET/PATH.", read.path,
        "incidental", "common", plain=lambda out: out and os.fspath(out), shown_default="a new one under runs/")
    resume: bool = option(False, "", "Finish or extend the run in --out.", None, "incidental", needs="out")
    allow_changes: bool = option(
        False, "", "Go on although code, weights, files or a suite's simulator have changed. The summary says so.",
        None, "incidental")
    keep_actions: Literal["all", "ranked"] = option(
        "all", "all|ranked", "Which episodes can be replayed later.", None, "inherited")
    keep_observations: bool = option(
        False, "", "Store the observations, so that an export needs no replay.", None, "inherited")
    plot_interval: float = option(30, "SECONDS", "The time between updates of the plots and the page.", at_least(0.1))
    track: Sequence[str] = option(
        (), "mlflow|wandb", "Send the settings, curves, summary and videos to this tracker or plug-in.",
        read.texts, "inherited", "incidental")
    sinks: Sequence[Any] = option(
        (), "SINK", "Functions, or objects with add(row), that get each episode's row.",
        read.sinks, "incidental", "python only", plain=_emptied)
    progress: bool = option(
        False, "", "Show progress on standard error.",
        None, "incidental", "python only", shown_default="on in run, off in a Rollout")
    max_lag: int | None = option(
        None, "N", "At most N + 1 episodes or fragments are being played or waiting for your loop.",
        whole(0, 2**31), "incidental", "needs policy", "rollout only", "python only")
    drop_oldest: bool = option(
        False, "", "If your loop is slow, drop the oldest episodes or fragments, so that the workers never wait.",
        None, "incidental", "needs policy", "rollout only", "python only")
# fmt: on


CONFIGS = (
    EnvConfig,
    PolicyConfig,
    ScoringOptions,
    VerdictOptions,
    VideoSelection,
    VideoOptions,
    WorkerConfig,
    OutputConfig,
)
for _config in CONFIGS:
    _config.options = declared_options(_config)
OPTIONS: dict[str, Option] = {each.name: each for config in CONFIGS for each in config.options}


@dataclass(frozen=True)
class Settings:
    """All the configs of a run. Users give their fields as flat keywords."""

    env: EnvConfig = field(default_factory=EnvConfig)
    policy: PolicyConfig = field(default_factory=PolicyConfig)
    actors: WorkerConfig = field(default_factory=WorkerConfig)
    videos: VideoSelection = field(default_factory=VideoSelection)
    frames: VideoOptions = field(default_factory=VideoOptions)
    scoring: ScoringOptions = field(default_factory=ScoringOptions)
    verdict: VerdictOptions = field(default_factory=VerdictOptions)
    output: OutputConfig = field(default_factory=OutputConfig)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, object]) -> "Settings":
        check_keywords(keywords, OPTIONS)
        configs = {}
        for name, default in vars(cls()).items():
            configs[name] = type(default)(**{key: keywords[key] for key in vars(default) if key in keywords})
        return cls(**configs)

    def __post_init__(self) -> None:
        if self.verdict.min_success is not None and not (self.verdict.until_decided or self.env.vary):
            raise InputError("--min-success needs --until-decided or --vary. Add one of them, or leave it out.")
        for name in filter(is_secret_name, self.env.vary):
            raise InputError(
                f"{name} is named as a secret, and those are not stored. To vary it, give it another name."
            )
        if self.env.vary and self.env.seeding == "worker":
            raise InputError("--vary needs a seed for each episode. Leave out --seeding worker.")
        if self.env.in_order and self.videos.capture == "fresh":
            raise InputError("--in-order plays one copy, and --capture fresh a new one each time. Drop one of them.")
        if self.env.process_per_slot and self.env.python is None:
            raise InputError("--process-per-slot needs --python. To use this same interpreter, give its path.")
        if self.policy.policy_for and self.policy.shared_inference:
            raise InputError("--shared-inference serves one policy, so it cannot use --policy-for. Drop one of them.")
        if self.videos.slot is not None and not (self.videos.every or self.videos.clip_when):
            raise InputError("--slot limits --every and --clip-when to one slot. Give one of them too.")
        if self.actors.workers == 0 and self.actors.address:
            raise InputError("--workers 0 runs in this process, so it cannot use --address. Drop one of them.")
        if self.env.seeding == "worker" and self.videos.capture in ("reuse", "fresh"):
            raise InputError("--seeding worker records no seeds, so nothing can be replayed. Drop --capture.")

    def keywords(self) -> dict[str, Any]:
        return {name: value for config in vars(self).values() for name, value in vars(config).items()}

    def plain(self) -> "Settings":
        """A copy with none of the user's objects, fit for any process and for JSON."""
        return Settings(**{name: config.plain() for name, config in vars(self).items()})


def options_tagged(tag: Tag) -> list[str]:
    return [name for name, each in OPTIONS.items() if tag in each.tags]


def check_each_has_effect(given: Mapping[str, object], settings: Settings) -> None:
    """`settings` hold the options that were `given`, and those that a resumed run inherits."""
    values = settings.keywords()
    for each in map(OPTIONS.__getitem__, given):
        if each.needs and values[each.name] != each.default and not values[each.needs]:
            raise InputError(
                f"{each.flag} does nothing without {flag(each.needs)}. Add that, or leave {each.flag} out."
            )


def refuse_tagged(tag: Tag, given: Mapping[str, object], reason: str) -> None:
    for name in options_tagged(tag):
        if given.get(name, OPTIONS[name].default) != OPTIONS[name].default:
            raise InputError(f"{name} {reason}")


def lists_keywords(keywords: type) -> Callable[[Function], Function]:
    """Adds the options behind a function's `**options` to its docstring, for `help`."""

    def decorate(function: Function) -> Function:
        lines = (f"{name}: {each.description}" for name, each in OPTIONS.items() if name in keywords.__annotations__)
        listed = "\n".join(
            textwrap.fill(line, 110, initial_indent=" " * 4, subsequent_indent=" " * 8) for line in lines
        )
        function.__doc__ = f"{inspect.cleandoc(function.__doc__ or '')}\n\nKeywords:\n{listed}".lstrip()
        return function

    return decorate
