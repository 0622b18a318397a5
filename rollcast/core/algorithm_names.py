"""Settles the algorithms' names for a set of policies. Those with one name are pooled as its seeds and checkpoints."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rollcast.core.training import Training

GENERIC = re.compile(r"(rl_|final_)?models?|final|last|checkpoints?|ckpt|policy|agent|actor", re.IGNORECASE)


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
    counts, new_names = Counter(each.algorithm for each in trainings), dict[str, str]()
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
    for own in (own for own in runs.values() if len(own) > 1):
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
