"""The summary of a run, worked out from its ledger and its videos."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.core.records import Array
from rollcast.recording.gallery import filled_places
from rollcast.recording.ledger import OUTCOME, Ledger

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
    errors = ledger.totals()[1]
    videos = []
    for place in filled_places(folder):
        if row := ledger.row(place.episode):
            facts = {name: row[name] for name in ("return", "length", "score")}
            videos.append(place.describe() | facts | {"path": place.path.as_posix()})
    first_errors = itertools.islice(ledger.rows("error IS NOT NULL"), ERRORS_SHOWN) if errors else ()
    return Summary(
        env=description["env"],
        policy=description["policy"],
        seed=description["seed"],
        status="unfinished",
        errors=errors,
        steps_per_second=None,
        **_results(outcomes),
        success_when=description["settings"]["success_when"],
        videos=videos,
        missing_videos=[],
        first_errors=[{name: row[name] for name in ("episode", "seed", "error")} for row in first_errors],
    )


def _results(outcomes: Array) -> dict[str, Any]:
    known = (outcomes["success"] >= 0).any()
    return {
        "episodes": len(outcomes),
        "steps": int(outcomes["length"].sum()),
        "return": _spread(outcomes["return"]),
        "length": _spread(outcomes["length"]),
        # Where the signal exists at all, an episode that ends without it did not succeed.
        "success_rate": float((outcomes["success"] == 1).mean()) if known else None,
    }


def _spread(values: Array) -> dict[str, float | None]:
    measures: dict[str, Any] = {"mean": np.mean, "std": np.std, "min": np.min, "max": np.max}
    return {name: float(measure(values)) if len(values) else None for name, measure in measures.items()}
