"""The summary of a run, worked out from its ledger and its videos."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.core.errors import brief
from rollcast.core.groups import Group
from rollcast.core.records import Array
from rollcast.core.statistics import ESTIMATES, describe, wilson_interval
from rollcast.recording.caveats import find_caveats
from rollcast.recording.ledger import OUTCOME, Ledger
from rollcast.recording.montage import montages
from rollcast.recording.run_folder import PLOTS
from rollcast.recording.video_store import episode_videos

ERRORS_SHOWN = 10


class Summary(dict[str, Any]):
    """The content of summary.json. Keys are attributes too: `summary.episodes`."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def summarise(folder: Path, ledger: Ledger, description: dict[str, Any]) -> Summary:
    """All that does not depend on how the run was carried out."""
    outcomes = np.concatenate([np.empty(0, OUTCOME), *ledger.outcomes()])
    errors = ledger.totals().errors
    videos = []
    for place in episode_videos(folder):
        if row := ledger.row(place.episode):
            facts = {name: row[name] for name in ("return", "length", "score")}
            videos.append(place.describe() | facts | {"path": place.path.as_posix()})
    return Summary(
        env=description["env"],
        policy=description["policy"],
        policy_details=description["policy_details"],
        seed=description["seed"],
        status="unfinished",
        steps_per_second=None,
        **estimates(ledger, ledger.groups().values(), outcomes, errors),
        **_requests(ledger),
        success_when=description["settings"]["success_when"],
        plots=plots(folder),
        videos=videos,
        **montages(folder),
        missing_videos=[],
    )


def _requests(ledger: Ledger) -> dict[str, Any]:
    """Nothing for a policy that is simply called at every step."""
    episodes, requests, seconds = ledger.request_totals()
    return {"requests": {"per_episode": requests / episodes, "latency": seconds / requests}} if requests else {}


def plots(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in (folder / PLOTS).glob("*.png"))


def estimates(
    ledger: Ledger, groups: Collection[Group], outcomes: Array, errors: int, last_groups: int = 0
) -> dict[str, Any]:
    """With `last_groups`, the earlier groups get no results of their own."""
    first = ledger.search("error IS NOT NULL", (), "episode", ERRORS_SHOWN) if errors else ()
    warnings, dependent = find_caveats(groups, outcomes)
    named = [group for group in groups if group.name][-last_groups:]
    return {
        "errors": errors,
        **_results(outcomes, not dependent, warnings),
        "groups": _group_results(ledger, named, outcomes, dependent, warnings),
        "warnings": list(dict.fromkeys(warnings)),
        "first_errors": [{name: row[name] for name in ("episode", "seed", "error")} for row in first],
    }


def _described(values: Array, independent: bool, warnings: list[str]) -> dict[str, Any]:
    try:
        found = describe(values)
    except Exception as error:  # the rest of the summary matters more
        warnings.append(f"Some statistics could not be computed ({brief(error)}).")
        found, independent = dict.fromkeys(ESTIMATES), False
        found |= {name: float(getattr(values, name)()) if len(values) else None for name in ("mean", "min", "max")}
    return found if independent else found | {"intervals": dict.fromkeys(ESTIMATES)}


def _results(outcomes: Array, independent: bool, warnings: list[str]) -> dict[str, Any]:
    has_success = bool((outcomes["success"] >= 0).any())
    # Where the signal exists at all, an episode that ends without it did not succeed.
    successes, count = int((outcomes["success"] == 1).sum()), len(outcomes)
    return {
        "episodes": count,
        "steps": int(outcomes["length"].sum()),
        "return": _described(outcomes["return"], independent, warnings),
        "length": _described(outcomes["length"], independent, warnings),
        "success_rate": successes / count if has_success and count else None,
        "success_interval": wilson_interval(successes, count) if has_success and count and independent else None,
    }


def _group_results(
    ledger: Ledger, groups: list[Group], outcomes: Array, dependent: set[int], warnings: list[str]
) -> list[dict[str, Any]]:
    """For each case, checkpoint or individual. A plain run has none."""
    if not groups:
        return []
    errors = Counter(group for page in ledger.pages('"group"', "error IS NOT NULL") for _, group in page)
    outcomes = outcomes[np.argsort(outcomes["group"], kind="stable")]
    results = []
    for group in groups:
        own = outcomes[slice(*np.searchsorted(outcomes["group"], [group.number, group.number + 1]))]
        names = {"name": group.name, "case": group.case, "policy": group.policy_label, "shelf": group.subfolders[-1]}
        results.append(
            names | {"errors": errors[group.number]} | _results(own, group.number not in dependent, warnings)
        )
    return results
