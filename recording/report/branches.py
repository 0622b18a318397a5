"""The results of `rollcast branch` in words, for the terminal, and as cards on the page."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rollcast.recording import run_folder as files
from rollcast.recording.report import charts

MOST_CARDS = 12


def branch_sentences(result: Mapping[str, Any]) -> Iterator[str]:
    rates, saved = {point["step"]: point["success_rate"] for point in result["points"]}, result["last_saved_step"]
    if rates[0] is None:
        return
    if saved is None:
        yield "No try succeeded, even from step 0."
    elif saved == result["length"] - 1:
        yield f"The policy recovered even from the last step, {saved:,}, in {rates[saved]:.0%} of the tries."
    else:
        tries = f"{round(rates[saved] * result['tries']):,} of {result['tries']:,}"
        yield f"The latest step from which the policy recovered is {saved:,}, in {tries} tries."
    if result["largest_drop"] and result["largest_drop"][0] != saved:
        first, second = result["largest_drop"]
        yield f"Success falls most from step {first:,} to {second:,}: from {rates[first]:.0%} to {rates[second]:.0%}."


def branch_cards(folder: Path) -> list[dict[str, Any]]:
    """The latest first. Links are not followed, since the folder may be someone else's."""
    paths = folder.resolve().glob(f"{files.BRANCHES}/*/{files.BRANCH}")
    results = filter(None, (files.read_json(path) for path in paths if path.resolve() == path))
    return list(map(_card, sorted(results, key=lambda result: -result["time"])[:MOST_CARDS]))


def _card(result: dict[str, Any]) -> dict[str, Any]:
    by_success = result["points"][0]["success_rate"] is not None
    value, interval = ("success_rate", "success_interval") if by_success else ("return", "return_interval")
    points = [point for point in result["points"] if point[value] is not None]
    curve = charts.band(*([point[key] for point in points] for key in ("step", value, interval)))
    options = {"height": 190, "xrange": (0, result["video_steps"])} | ({"range": (0, 1)} if by_success else {})
    words = "chance of success" if by_success else "mean return"
    return result | {
        "svg": charts.bands({0: curve}, "step of the branch", words, **options),
        "last_point": 0 if points[0]["step"] else points[-1]["step"],
        "sentences": list(branch_sentences(result)),
    }
