"""Which side is better, and what a reader must know beside that."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from rollcast.core.errors import first_few
from rollcast.core.statistics import MOST_ERRORS
from rollcast.workflows.compare.differences import different_success_rules
from rollcast.workflows.compare.estimates import Estimate, Samples, winner_of

CASES_NAMED = 5


def decide(samples: Samples, returns: Estimate, table: dict[str, Any]) -> dict[str, Any]:
    """Gives the "success", "verdict" and "notes" of a comparison, from the returns' estimate and the table by case."""
    by_success, notes = goes_by_success(samples)
    other_rules = different_success_rules(*samples.sides)
    if samples.stopped_early:
        notes.append("A run was played with --until-decided, so the intervals and the p-value are anytime-valid.")
    if samples.repeats_seeds:
        notes.append("Several episodes share each seed, so the intervals and the p-value take a seed as their unit.")
    success = samples.success() if by_success else None
    winner, by = winner_of(success or returns), "success" if success else "return"
    if objections := list(filter(None, [other_rules, *_objections(samples, winner, by, table["average"])])):
        winner = None
    elif success:
        notes += _about_returns(success, returns)
    notes += [*objections, *_about_cases(samples, by_success)]
    verdict = {"winner": winner, "by": by}
    return {"success": success, "verdict": verdict, "different_rules": other_rules or None, "notes": notes}


def _objections(samples: Samples, winner: str | None, by: str, average: dict[str, Any] | None) -> Iterator[str]:
    """The reasons why no side wins, whatever the interval says."""
    for name, side in zip("AB", samples.sides, strict=True):
        if side.has_learned:
            yield (
                f"The weights of {name} changed as it played, so its episodes are of no one policy. Evaluate the "
                "trained policy with `rollcast run ENV --policy ...`, and compare that run."
            )
    if by == "return" and samples.has_too_many_errors:
        yield f"Over {MOST_ERRORS:.0%} of a side's episodes are errors, so its mean return can decide nothing."
    if (
        winner
        and average
        and not samples.is_paired
        and not _mix_cases_alike(samples)
        and (not average[by] or winner_of(average[by]) != winner)
    ):
        yield "The runs play their cases in different proportions, and the average over cases has no such winner."


def _mix_cases_alike(samples: Samples) -> bool:
    a, b = (Counter(key[0] for key in keys) for keys in samples.keys)
    return all(a[case] * b.total() == b[case] * a.total() for case in a | b)


def _about_cases(samples: Samples, by_success: bool) -> Iterator[str]:
    (a, b), compared = samples.sides, samples.by_case()
    if missing := [case for case in a.groups if case and case in b.groups and case not in compared]:
        yield f"The table leaves out {first_few(missing, CASES_NAMED)}, where a side has no finished episode to compare."
    with_signal = a.cases_with_signal | b.cases_with_signal
    if by_success and (silent := [case for case in compared if case not in with_signal]):
        yield f"No episode in {first_few(silent, CASES_NAMED)} has a success signal, so the success rates leave that out."


def goes_by_success(samples: Samples) -> tuple[bool, list[str]]:
    """With the notes that explain it."""
    a, b = samples.sides
    if different_success_rules(a, b):
        return False, []
    if a.has_success == b.has_success:
        return a.has_success, []
    silent = "B" if a.has_success else "A"
    same_wrappers = all(a.groups[case].wrappers == b.groups[case].wrappers for case in a.groups.keys() & b.groups)
    if same_wrappers:  # some environments set the key only when they succeed
        return True, [f"No episode of {silent} ended with a success signal, so all count as failures."]
    return False, [f"{silent} has no success signal, so the verdict is by return. Run both with the same wrappers."]


def _about_returns(success: Estimate, returns: Estimate) -> list[str]:
    higher = "B" if returns["difference"] > 0 else "A"
    if success["difference"] * returns["difference"] < 0 and (winner_of(success) or winner_of(returns)):
        return [
            f"Returns point the other way: {higher} has the higher mean return, but succeeds less often. "
            "Failures that run longer can collect more reward."
        ]
    if winner_of(returns) and not winner_of(success):
        return [f"{higher} has the clearly higher mean return, but the verdict is by success."]
    return []
