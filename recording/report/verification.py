"""A verification in words, for the terminal and for the page."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rollcast.recording import run_folder as files

MOST_ROWS = 50
CAUSES = {
    "change": "a change of behaviour",
    "rounding": "rounding noise that grows",
    "unclear": "either a change or rounding noise",
    "unrepeatable": "an environment that differs from one replay to the next",
}


def verification_sentences(result: Mapping[str, Any]) -> Iterator[str]:
    differing, checked = (
        result["differing"],
        "1 episode" if result["checked"] == 1 else f"{result['checked']:,} episodes",
    )
    if differing:
        first = min(differing, key=lambda each: each["step"])
        yield f"{len(differing):,} of {checked} {'differs' if len(differing) == 1 else 'differ'} from the run's."
        yield "The earliest difference is seen at step {step:,} of episode {episode}: {detail}.".format(**first)
        yield f"Likely causes: {', '.join(f'{CAUSES[cause]} ({n:,})' for cause, n in result['causes'].items())}."
    else:
        yield f"No difference in {checked}."
    changes = [f"{name} from {each['run']} to {each['now']}" for name, each in result["versions"].items()]
    yield (
        f"Versions that changed: {', '.join(changes)}." if changes else "No version that the run recorded has changed."
    )
    for reason, count in result["skipped"].items():
        yield f"{count:,} cannot be checked. {reason}"


def difference_rows(result: Mapping[str, Any], most: int) -> list[list[str]]:
    """The headings, and then the episodes that differ, the earliest first."""
    rows = [["Episode", "Step", "Difference", "Evidence", "Sum of rewards", "Now"]]
    for each in sorted(result["differing"], key=lambda each: each["step"])[:most]:
        totals = (each[side]["reward_sum"] for side in ("stored", "replayed"))
        sums = ("not finite" if total is None else f"{total:,.6g}" for total in totals)
        evidence = f"{each['cause'].capitalize()}. {each['evidence']}"
        rows.append([str(each["episode"]), f"{each['step']:,}", each["detail"], evidence, *sums])
    return rows


def verification_section(folder: Path) -> dict[str, Any] | None:
    if not (result := files.read_json(folder / files.VERIFICATION)):
        return None
    where = f"Replayed in {result['env']}" + (f", under {result['python']}." if result["python"] else ".")
    return {
        "time": result["time"],
        "sentences": [*verification_sentences(result), where],
        "rows": difference_rows(result, MOST_ROWS),
        "hidden": max(0, len(result["differing"]) - MOST_ROWS),
    }
