"""Which side is better, and what a reader must know beside that."""

from typing import Any

from rollcast.workflows.compare.differences import define_success_alike
from rollcast.workflows.compare.estimates import Estimate, Samples, winner_of


def decide(samples: Samples, returns: Estimate) -> dict[str, Any]:
    """Gives the "success", "verdict" and "notes" of a comparison. `returns` is the estimate over all samples."""
    by_success, notes = _goes_by_success(samples)
    if samples.stopped_early:
        notes.append("A run was played with --until-decided, so the intervals and the p-value are anytime-valid.")
    if samples.has_grid:
        notes.append("The cells of --vary share their seeds, so the intervals and the p-value count each seed once.")
    if not by_success:
        return {"success": None, "verdict": {"winner": winner_of(returns), "by": "return"}, "notes": notes}
    success = samples.success()
    winner = winner_of(success)
    if winner and not samples.wins_despite_errors(winner):
        notes.append(f"{winner.upper()} succeeds more often, but not clearly once its errors count as failures.")
        winner = None
    else:
        notes += _about_returns(success, returns)
    success["difference_if_errors_of_b_fail"] = samples.success(errors_fail=1)["difference"]
    return {"success": success, "verdict": {"winner": winner, "by": "success"}, "notes": notes}


def _goes_by_success(samples: Samples) -> tuple[bool, list[str]]:
    a, b = samples.sides
    if a.has_success == b.has_success:
        return a.has_success, []
    silent = "B" if a.has_success else "A"
    same_wrappers = all(a.groups[case].wrappers == b.groups[case].wrappers for case in a.groups.keys() & b.groups)
    if define_success_alike(a, b) and same_wrappers:  # some environments set the key only when they succeed
        return True, [f"No episode of {silent} ended with a success signal, so all count as failures."]
    return False, [f"{silent} has no success signal, so the verdict is by return. Run both with the same --success."]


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
