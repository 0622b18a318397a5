"""Where a policy comes from: its algorithm, training seed, training steps and task, as its path tells them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# The start and the end of a word or a number, which may have an underscore beside it.
START = r"(?<![^\W_])(?<!\d\.)"
END = r"(?![^\W_]|\.\d)"
COUNT = r"(\d{3,15}|0+|\d{1,6}(?:\.\d+)?[km])"
STEPS_PATTERNS = (
    rf"{START}{COUNT}[-_]?(?:time)?steps?{END}(?=[^/]*$)",
    rf"{START}(?<!n_)(?:time)?steps?[-_=]?{COUNT}{END}(?=[^/]*$)",
    rf"(?<![^/])(?:global_)?step[-_=]?{COUNT}(?=/)",
)
SEED_PATTERN = rf"{START}(?:seed|run|trial)[-_= ]?(\d+){END}"
MODEL_SUFFIX = r"\.(zip|onnx|pt2?|pth|safetensors)$"


@dataclass(frozen=True)
class SavedTraining:
    """What a policy's file says of its training."""

    seed: int | None = None
    steps: int | None = None
    started: int | None = None  # the time, which the files of one training run share
    settings: dict[str, Any] = field(default_factory=dict)  # the algorithm and its hyperparameters


@dataclass(frozen=True)
class Training:
    """Policies with the same algorithm and seed are checkpoints of one training run."""

    algorithm: str = ""
    seed: str | None = None
    steps: int | None = None
    task: str = ""
    folder: str | None = None  # where files whose names tell nothing may still be one run's checkpoints
    saved: SavedTraining = field(default_factory=SavedTraining)

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Training":
        known = {name: stored[name] for name in vars(cls()) if name != "saved"}
        return cls(**known, saved=SavedTraining(**stored["saved"]))


class TaskMatch(NamedTuple):
    """Where a path names a task."""

    task: str
    match: re.Match[str]
    doubt: int  # 0 for a whole folder or file name; 1 between underscores; 2 beside a hyphen, as in reach-wall

    @property
    def depth(self) -> int:
        return self.match.string.count("/", 0, self.match.start())


def find_task(path: str, names: Iterable[str]) -> TaskMatch | None:
    """The name that the path holds most plainly as a word. It may have another version there, or none."""
    names = sorted((name for name in names if len(name) > 1 and re.search(r"[^\W\d_]", name)), key=len, reverse=True)
    exact = [(name, re.escape(name)) for name in names]
    versioned = filter(None, (re.fullmatch(r"(.{2,})-v\d+", name) for name in names))
    any_version = [(each[0], re.escape(each[1]) + r"(?:-v\d+)?") for each in versioned]
    found: list[TaskMatch] = []
    for name, pattern in (*exact, *any_version):
        # The RL Zoo puts the number of the training run after the task.
        for match in re.finditer(rf"{START}{pattern}(?:_(?P<run>\d{{1,3}})(?=/|$))?{END}", path, re.IGNORECASE):
            if not any(each.match.start() <= match.start() and match.end() <= each.match.end() for each in found):
                found.append(TaskMatch(name, match, _doubt(match)))
    return min(found, key=lambda each: each.doubt, default=None)


def _doubt(match: re.Match[str]) -> int:
    """How likely it is that the match is only a part of another task's name."""
    before, after = match.string[: match.start()].rpartition("/")[2], match.string[match.end() :].partition("/")[0]
    has_version = re.search(r"-v\d", match[0]) is not None  # which ends a name
    after = "" if has_version else re.sub(MODEL_SUFFIX, "", after)
    for pattern in (*STEPS_PATTERNS, SEED_PATTERN):
        before, after = (re.sub(pattern, "", each, flags=re.IGNORECASE) for each in (before, after))
    if re.search(r"[^\W\d_]-$", before) or re.match(r"-[^\W\d_]", after):
        return 2
    return int(not has_version and re.search(r"[^\W\d_]", before + after) is not None)


def read_training(path: str, task: str, saved: SavedTraining, in_folder: bool) -> Training:
    """The algorithm is what remains of the path without the rest. `task` is the name of the one that is played."""
    rest, is_file = re.subn(MODEL_SUFFIX, "", path)
    file_seed, file_steps, seed = saved.seed, saved.steps, None
    # Above the task's own folder, its name is part of an algorithm's, as in push_pretrained/push.
    above = rest[: first.match.start()] if (first := find_task(rest, [task])) else ""
    rest = rest.removeprefix(above)
    while found := find_task(rest, [task]):
        rest, seed = _without(rest, found.match), seed or found.match["run"]
    rest = above + rest
    rest, named_steps = _take(rest, STEPS_PATTERNS)
    steps = read_count(named_steps) if named_steps and file_steps is None else file_steps
    if file_steps is not None and named_steps is None:
        rest, _ = _take(rest, [rf"{START}(?<!seed[-_=])(0*{file_steps}){END}" + ("" if file_steps else "(?!.*/)")])
    # A bare number is the seed if the file says so too, or if it names a folder and the file has no seed.
    numbered_folder = r"(?<![^/])(\d{1,3})" + ("(?=/)" if is_file else "(?=/|$)")
    bare = numbered_folder if file_seed is None else rf"{START}s?({file_seed}){END}"
    rest, named_seed = _take(rest, [SEED_PATTERN] if seed else [SEED_PATTERN, bare])
    seed = named_seed or seed or (None if file_seed is None else str(file_seed))
    return Training(
        algorithm=_tidied(rest),
        seed=seed and str(int(seed)),
        steps=steps,
        folder=_tidied(rest.rpartition("/")[0]) if in_folder and is_file else None,
        saved=saved,
    )


def read_count(text: str) -> int:
    """From a text such as 5000, 50k or 1.5M."""
    scale = {"k": 10**3, "m": 10**6}.get(text[-1].lower())
    return round(float(text[:-1]) * scale) if scale else int(text)


def _take(text: str, patterns: Iterable[str]) -> tuple[str, str | None]:
    """Removes the last match of the first pattern that has one, and gives its group."""
    for pattern in patterns:
        if matches := list(re.finditer(pattern, text, re.IGNORECASE)):
            return _without(text, matches[-1]), matches[-1][1]
    return text, None


def _without(text: str, match: re.Match[str]) -> str:
    return text[: match.start()] + text[match.end() :]


def _tidied(path: str) -> str:
    path = re.sub(r"(?<![^/,])\w*=(?![^/,])", "", path)  # a key whose value was taken
    parts = (re.sub(r"([-_ ,])[-_ ,]+", r"\1", part).strip("-_ .=:,") for part in path.split("/"))
    return "/".join(filter(None, parts))
