"""A comparison in words, for its page and for the terminal. One from the first release has no verdict or errors."""

from collections.abc import Mapping
from typing import Any


def headline(result: Mapping[str, Any]) -> str:
    estimate = result.get("success") or result["difference"]
    if result.get("different_rules"):
        return "No verdict: the success rules differ"
    if estimate["low"] is None:
        if winner := result.get("verdict", {}).get("winner"):
            return f"B is {'better' if winner == 'b' else 'worse'}, by return"
        if result.get("errors", {}).get("too_many") and not result.get("success"):
            return "No verdict: too many errors"
        is_unchanged = result["paired"] and result["ties"] == result["pairs"] and not result.get("success")
        return "No change in any return" if is_unchanged else "Too few independent episodes to tell"
    by_interval = "b" if estimate["low"] > 0 else "a" if estimate["high"] < 0 else None
    winner = result["verdict"]["winner"] if "verdict" in result else by_interval
    words = {"b": "B is better", "a": "B is worse", None: "No verdict" if by_interval else "No clear change"}[winner]
    return f"{words}, by {'success' if result.get('success') else 'return'}"


def about_errors(result: Mapping[str, Any]) -> str:
    errors = result.get("errors", {})
    places = (
        {"a": "in A alone", "b": "in B alone", "both": "in both"} if result["paired"] else {"a": "in A", "b": "in B"}
    )
    counts = [f"{errors[name]:,} {where}" for name, where in places.items() if errors.get(name)]
    rule = "which count as failures, and which the mean returns" if "too_many" in errors else "which the figures"
    return f"Errors, {rule} leave out: {', '.join(counts)}." if counts else ""


def change(estimate: Mapping[str, Any], form: str) -> str:
    """B minus A, with its interval if it has one."""
    interval = "" if estimate["low"] is None else f" [{estimate['low']:+{form}}, {estimate['high']:+{form}}]"
    return f"{estimate['difference']:+{form}}{interval}"


def case_rows(result: Mapping[str, Any]) -> list[list[str]]:
    """The table by case, in the measure of the verdict: its headings, the cases, and their average."""
    if not result.get("cases"):
        return []
    measure, form = ("success", ".1%") if result["success"] else ("return", ",.2f")

    def cells(estimate: Mapping[str, Any] | None) -> list[str]:
        if not estimate or estimate["difference"] is None:
            return ["-"] * 3
        difference = f"{change(estimate, form)} {estimate.get('extent', '')}".strip()
        return [format(estimate["a"], form), format(estimate["b"], form), difference]

    rows = [["Case", "Pairs" if result["paired"] else "Episodes", "A", "B", "B minus A", "Better"]]
    for case in result["cases"]:
        counts = " and ".join(f"{count:,}" for count in dict.fromkeys(case["episodes"].values()))
        rows.append([case["case"], counts, *cells(case[measure]), (case["winner"] or "").upper() * bool(case[measure])])
    return [*rows, ["Average over cases", "", *cells(result["average"][measure]), ""]]
