"""`rollcast compare`: two runs, episode by episode."""

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.core.checks import whole_number
from rollcast.core.errors import InputError, RollcastError
from rollcast.core.statistics import difference_interval, mean_interval
from rollcast.core.storable import stored_settings
from rollcast.media.video import together
from rollcast.recording import run_folder as files
from rollcast.recording.caveats import find_caveats
from rollcast.recording.ledger import reading
from rollcast.recording.report.charts import bins
from rollcast.recording.report.pages import write_page
from rollcast.recording.summary import Summary
from rollcast.workflows.stored import Run, open_run

log = logging.getLogger("rollcast")
LISTED = 10
Key = tuple[str, int]  # the case, and the seed


def compare(
    a: str | os.PathLike[str], b: str | os.PathLike[str], *, videos: int = 3, out: Any = None, env: Any = None
) -> Summary:
    """B minus A, over the episodes that share a seed. `out` gets a page, and the worst changes side by side."""
    whole_number("videos", videos, 0, 1000)
    runs = open_run(a, env), open_run(b, env)
    _check_same_envs(runs)
    for name in ("env_args", "wrappers", "max_steps", "cases_checksum"):
        values = [(run.description | stored_settings(run.description)).get(name) for run in runs]
        if values[0] != values[1]:
            log.warning(
                f"The runs differ in {name.removesuffix('_checksum')} too: {values[0]!r:.40} and {values[1]!r:.40}."
            )
    first, second = map(_scores, runs)
    shared = [key for key in first if key in second and key[1] >= 0]
    result = Summary(
        a=str(a), b=str(b), paired=bool(shared), pairs=len(shared), unpaired=len(first) + len(second) - 2 * len(shared)
    )
    before, after = (np.array([scores[key][1] for key in shared or scores]) for scores in (first, second))
    if shared:
        change = after - before
        interval = mean_interval(change)
        result.update(wins=int((change > 0).sum()), losses=int((change < 0).sum()), ties=int((change == 0).sum()))
        result["changes"] = dict(zip(("counts", "edges"), bins(change), strict=True))
        order = [place for place in np.argsort(change, kind="stable")[: max(LISTED, videos)] if change[place] < 0]
        result["worst"] = [_pair(shared[place], first, second) for place in order]
    else:
        log.warning(
            "These runs cannot be paired: they share no seed. They are compared as unrelated samples, which is less "
            "sharp. Run both with the same --seed, --cases and --seeding episode."
        )
        interval = difference_interval(before, after)
        result.update(wins=None, losses=None, ties=None, worst=[])
    if any(map(_has_copies, runs)):
        log.warning(
            "A run's episodes are copies of each other, as its summary says, so the difference has no interval."
        )
        interval = None
    low, high = interval or (None, None)
    result["difference"] = {"mean": float(after.mean() - before.mean()), "low": low, "high": high}
    result["means"] = {"a": float(before.mean()), "b": float(after.mean())}
    result["env"] = runs[0].description["env"]
    result["policies"] = {side: run.description["policy"] for side, run in zip("ab", runs, strict=True)}
    if out is not None or videos:
        _write(result, runs, videos, out)
    return result


def _check_same_envs(runs: tuple[Run, Run]) -> None:
    played = []
    for run in runs:
        with reading(run.folder) as ledger:
            played.append({group.case: group.env for group in ledger.groups().values()})
    pairs = [(played[0][case], played[1][case]) for case in played[0].keys() & played[1].keys()]
    for a, b in pairs or [(runs[0].description["env"], runs[1].description["env"])]:
        if a.rpartition(":")[2] != b.rpartition(":")[2]:  # a file may have moved
            raise InputError(f"These runs cannot be paired or compared: one plays {a}, and the other {b}.")


def _has_copies(run: Run) -> bool:
    with reading(run.folder) as ledger:
        return bool(find_caveats(ledger.groups().values(), np.concatenate(list(ledger.outcomes()))).dependent)


def _scores(run: Run) -> dict[Key, tuple[int, float]]:
    """Each episode's number and return. One with no seed gets a negative stand-in, which pairs with nothing."""
    with reading(run.folder) as ledger:
        groups = ledger.groups()
        if len({group.case for group in groups.values()}) < len(groups):
            raise InputError(f"{run.folder} holds several policies, so its episodes cannot be paired. Run each alone.")
        scores = {
            (groups[group].case, -1 - episode if seed is None else seed): (episode, total)
            for page in ledger.pages('"group", seed, return', "error IS NULL")
            for episode, group, seed, total in page
        }
    if not scores:
        raise InputError(f"{run.folder} has no finished episode to compare.")
    return scores


def _pair(key: Key, first: dict[Key, tuple[int, float]], second: dict[Key, tuple[int, float]]) -> dict[str, Any]:
    (episode_a, a), (episode_b, b) = first[key], second[key]
    episodes = {"episode_a": episode_a, "episode_b": episode_b}
    return {
        "case": key[0],
        "seed": key[1],
        **episodes,
        "return_a": a,
        "return_b": b,
        "difference": b - a,
        "video": None,
    }


def _write(result: Summary, runs: tuple[Run, Run], videos: int, out: Any) -> None:
    try:
        folder = files.new_folder("compare") if out is None else Path(out).expanduser()
        if folder.exists() and any(folder.iterdir()):
            raise InputError(f"{folder} is not empty. Choose another --out.")
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"The comparison's folder cannot be made: {error}. Choose another --out.") from None
    for rank, pair in enumerate(result["worst"][:videos], 1):
        try:
            clips = [run.video_bytes(pair[f"episode_{side}"]) for run, side in zip(runs, "ab", strict=True)]
        except RollcastError as error:
            log.warning(f"No side-by-side video for seed {pair['seed']}: {error}")
            continue
        pair["video"] = f"{rank}-seed-{pair['seed']}.mp4"
        with files.replacing(folder / pair["video"]) as file:
            file.write(together(clips, [f"{side.upper()}: {pair[f'return_{side}']:.1f}" for side in "ab"], row=True))
    result["folder"] = str(folder)
    files.write_json(folder / files.COMPARISON, result)
    write_page(folder)
