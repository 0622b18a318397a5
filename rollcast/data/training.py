"""Where a policy comes from, as its path and its file tell: algorithm, training seed, steps and task."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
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
MODEL_SUFFIX = r"\.(zip|onnx|pt2?|pth|safetensors|cleanrl_model|ckpt|pkl|npz|msgpack)$"
GENERIC = re.compile(r"(rl_|final_)?models?|final|last|checkpoints?|ckpt|policy|agent|actor", re.IGNORECASE)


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
    before = match.string[: match.start()].rpartition("/")[2]
    after = match.string[match.end() :].partition("/")[0]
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


def name_algorithms(policies: Sequence[tuple[str, Training]]) -> list[Training]:
    """Each policy comes with its label, once for each task."""
    trainings = [training for _, training in policies]
    trainings = _renamed(trainings, _names_of_whole_runs(trainings))
    trainings = _disambiguated([label for label, _ in policies], trainings)
    return _renamed(trainings, _short_names({each.algorithm for each in trainings}))


def _renamed(trainings: list[Training], names: Mapping[str, str]) -> list[Training]:
    return [replace(each, algorithm=names.get(each.algorithm, each.algorithm)) for each in trainings]


def _names_of_whole_runs(trainings: list[Training]) -> dict[str, str]:
    """One name for files such as checkpoints/model_500_steps.zip and final.zip, if they say they are of one run."""
    runs = defaultdict[tuple[Any, ...], list[Training]](list)
    for each in trainings:
        if each.saved.started and each.folder is not None and not _is_best_model(each.algorithm):
            runs[each.saved.started, each.seed, each.task].append(each)
    joined: list[set[str]] = []
    for files in runs.values():
        names = {each.algorithm for each in files}
        if 1 < len(names) <= len({each.steps for each in files}):
            overlapping = [each for each in joined if each & names]
            joined = [each for each in joined if each not in overlapping] + [names.union(*overlapping)]
    counts = Counter(each.algorithm for each in trainings)
    new_names = dict[str, str]()
    for names in joined:
        folder = os.path.commonpath(sorted(names))
        others = (other for other in counts.keys() - names if not _is_best_model(other))
        is_shared = not folder or any(f"{other}/".startswith(f"{folder}/") for other in others)
        new_names |= dict.fromkeys(names, max(sorted(names), key=counts.__getitem__) if is_shared else folder)
    return new_names


def _is_best_model(name: str) -> bool:
    """It was chosen by its score, so it is no ordinary checkpoint."""
    return "best" in name.rpartition("/")[2].lower()


def _disambiguated(labels: list[str], trainings: list[Training]) -> list[Training]:
    """Policies that nothing else tells apart go by their labels, so that none stands in for another."""
    runs = defaultdict[tuple[Any, ...], list[tuple[str, Training]]](list)
    for label, each in zip(labels, trainings, strict=True):
        runs[each.algorithm, each.seed, each.task].append((label, each))
    unclear = set()
    for own in runs.values():
        if len(own) == 1:
            continue
        origins = defaultdict[int | None, set[Any]](set)
        for label, each in own:
            origins[each.steps].add(each.saved.started or label)
        unclear |= {
            label for label, each in own if each.steps is None or len(origins[each.steps]) > 1 or len(origins) == 1
        }
    return [
        replace(each, algorithm=label) if label in unclear else each
        for label, each in zip(labels, trainings, strict=True)
    ]


def _short_names(names: set[str]) -> dict[str, str]:
    """Without the folders and the file name that all the paths share, and without endings such as /model."""
    paths = {name: name.split("/") for name in names if "/" in name}
    for end in (0, -1):
        while len(paths) > 1 and min(map(len, paths.values())) > 1 and len({each[end] for each in paths.values()}) == 1:
            for parts in paths.values():
                parts.pop(end)
    short = {name: "/".join(paths.get(name, [name])) or "policy" for name in names}
    for parts in paths.values():
        while len(parts) > 1 and GENERIC.fullmatch(parts[-1]):
            parts.pop()
    shorter = short | {name: "/".join(parts) for name, parts in paths.items()}
    return next((each for each in (shorter, short) if len(set(each.values())) == len(names)), {})
