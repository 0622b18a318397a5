"""Where a policy comes from: its algorithm, training seed, training steps and task, as its path tells them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

START, END = (
    r"(?<![^\W_])(?<!\d\.)",
    r"(?![^\W_]|\.\d)",
)  # of a word or a number, which may have an underscore beside it
COUNT = r"(\d{3,15}|0+|\d{1,6}(?:\.\d+)?[km])"
STEPS_PATTERNS = (
    rf"{START}{COUNT}[-_]?(?:time)?steps?{END}(?=[^/]*$)",
    rf"{START}(?<!n_)(?:time)?steps?[-_=]?{COUNT}{END}(?=[^/]*$)",
    rf"(?<![^/])(?:global_)?step[-_=]?{COUNT}(?=/)",
)
SEED_PATTERN = rf"{START}(?:seed|run|trial)[-_= ]?(\d+){END}"
MODEL_SUFFIX = r"\.(zip|onnx|pt2?|pth|safetensors)$"


@dataclass(frozen=True)
class Training:
    """Policies with the same algorithm and seed are checkpoints of one training run."""

    algorithm: str = ""
    seed: str | None = None
    steps: int | None = None
    task: str = ""
    folder: str | None = None  # where files whose names tell nothing may still be one run's checkpoints


def find_task(path: str, names: Iterable[str]) -> tuple[str, re.Match[str]] | None:
    """The longest of these names that the path holds as a word. Failing that, one with another version, or none."""
    names = sorted((name for name in names if len(name) > 1 and re.search(r"[^\W\d_]", name)), key=len, reverse=True)
    exact = [(name, re.escape(name)) for name in names]
    versioned = filter(None, (re.fullmatch(r"(.{2,})-v\d+", name) for name in names))
    any_version = [(each[0], re.escape(each[1]) + r"(?:-v\d+)?") for each in versioned]
    for name, pattern in (*exact, *any_version):
        # The RL Zoo puts the number of the training run after the task.
        if match := re.search(rf"{START}{pattern}(?:_(?P<run>\d{{1,3}})(?=/|$))?{END}", path, re.IGNORECASE):
            return name, match
    return None


def read_training(path: str, task: str, file_seed: int | None, file_steps: int | None, in_folder: bool) -> Training:
    """The algorithm is what remains of the path without the rest. `task` is the name of the one that is played."""
    rest, is_file = re.subn(MODEL_SUFFIX, "", path)
    seed = None
    while found := find_task(rest, [task]):
        rest, seed = _without(rest, found[1]), seed or found[1]["run"]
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
    parts = (re.sub(r"([-_ ])[-_ ]+", r"\1", part).strip("-_ .=:") for part in path.split("/"))
    return "/".join(filter(None, parts))
