"""The few figures that stand for a run. None of them pools the episodes of different policies."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rollcast.analysis.counting import over_how_many
from rollcast.analysis.results import Summary
from rollcast.data.entries import Curve, Decision, GroupResults, Interval, Results
from rollcast.data.groups import GENERATION, STAGES
from rollcast.errors import first_few
from rollcast.stats.intervals import has_too_many_errors

MEASURES = {"success": ("success rate", ".1%"), "return": ("mean return", ",.2f")}

MOST_STOPS = 10


class Figure(NamedTuple):
    """A number, with what it is and whose it is."""

    label: str
    value: float | None
    interval: Interval = None
    form: str = ",.2f"
    note: str = ""
    extent: str = ""  # for a mean over fewer episodes than were played


def headline(summary: Summary) -> list[Figure]:
    """Empty for a run of one policy, whose own estimates are its headline. It reads summaries of any release."""
    if stages := summary.get("evaluations"):
        last, label = stages[-1], stages[-1].get("label")
        note = label if isinstance(label, str) else f"after {last['steps']:,} steps"
        has_only_errors = last.get("errors") and not last["episodes"]
        extent = f"all {last['errors']:,} episodes were errors" if has_only_errors else over_how_many(last)
        note = "; ".join(filter(None, [note, extent]))
        figures = [Figure("Last evaluation", last["mean"], last.get("interval"), note=note)]
        if last.get("success_rate") is not None:
            figures.append(Figure("Its success", last["success_rate"], last["success_interval"], ".1%"))
        return figures
    groups = [] if summary.get("refusal") else summary["groups"]
    if (count := len({group["policy"] for group in groups})) > 1:
        return [Figure("Policies", count, form=",.0f"), *_leader(summary)]
    if individuals := [each for each in groups if each["shelf"].startswith((GENERATION, STAGES)) and each["episodes"]]:
        last_ones = [each for each in individuals if each["shelf"] == individuals[-1]["shelf"]]
        return _highest(last_ones, "return", "Best of the last generation" if len(last_ones) > 1 else "Last stage")
    return []


def _leader(summary: Summary) -> list[Figure]:
    if decision := summary.get("decision"):
        words, form = MEASURES[decision["by"]]
        return [
            Figure(
                f"The winner's {words}",
                *_estimate(each, decision["by"]),
                form,
                each["name"],
                _extent(each, decision["by"]),
            )
            for each in summary["policies"]
            if each["name"] == decision["winner"]
        ]
    if benchmark := summary.get("benchmark"):
        ranked = sorted(
            (each for each in benchmark["algorithms"] if each["iqm"]), key=lambda each: -each["iqm"]["value"]
        )
        if len(ranked) < len(benchmark["algorithms"]):  # one that has no aggregates may be the best
            return []
        return [Figure("Highest IQM", **each["iqm"], form=".3f", note=each["name"]) for each in ranked[:1]]
    groups = summary["groups"]
    if len({group["case"] for group in groups}) > 1:
        return []
    measure = "success" if any(group["success_rate"] is not None for group in groups) else "return"
    return _highest(groups, measure, f"Highest {MEASURES[measure][0]}")


def _estimate(results: Results, measure: str) -> tuple[float | None, Interval]:
    if measure == "success":
        return results["success_rate"], results["success_interval"]
    return results["return"]["mean"], results["return"]["intervals"]["mean"]


def _extent(results: Mapping[str, object], measure: str) -> str:
    return over_how_many(results) if measure == "return" else ""


def _highest(groups: Sequence[GroupResults], measure: str, label: str) -> list[Figure]:
    """The highest of several is partly luck, so it gets no interval."""
    rivals = [each for each in groups if _estimate(each, measure)[0] is not None]
    if measure == "return" and len(groups) > 1:
        rivals = [each for each in rivals if not has_too_many_errors(each["episodes"], each["errors"])]
    if not rivals:
        return []
    best = max(rivals, key=lambda group: _estimate(group, measure)[0] or 0)
    value, interval = _estimate(best, measure)
    interval = interval if len(groups) == 1 else None
    return [Figure(label, value, interval, MEASURES[measure][1], best["name"], _extent(best, measure))]


def success_words(results: Summary, when: str) -> str:
    """At which step a success rate counts, and the other rate if that differs. `when` is the summary's."""
    words = {"end": "at the end", "any": "at any step", "auto": "by each task's own rule"}
    others = [
        f"{rate:.1%} {words[step]}" for step, rate in (results.get("success_rates") or {}).items() if step != when
    ]
    used = results.get("success_episodes")
    played = results["episodes"] + results["errors"]
    extent = [f"over {used:,} of {played:,} episodes"] if used and used < played else []
    return "; ".join([words[when], *others, *extent])


def why_no_estimate(summary: Summary) -> str:
    """For a run of one policy that has episodes, but no mean return."""
    if not summary["episodes"] or summary["return"]["mean"] is not None:
        return ""
    if summary.get("refusal"):
        return "the run was refused"
    return "short episodes end first, so it needs a whole batch of episodes with the same weights, in every case"


def _assumed_checkpoints(curves: Sequence[Curve]) -> list[str]:
    """A note, if a curve joins files that might be of different training runs."""
    files = list(dict.fromkeys(file for curve in curves for file in curve["assumed_from"]))
    note = "The curves take these files for one run's checkpoints, since their folder, seed and settings match: {}."
    return [note.format(first_few(files, 5))] if files else []


def notes(summary: Summary) -> list[str]:
    """The notes on the tables or the decision, and those on the curves."""
    judged = summary.get("benchmark") or summary.get("decision") or {}
    return [*judged.get("notes", ()), *_assumed_checkpoints(summary.get("curves") or ())]


def decision_sentence(decision: Decision) -> str:
    early = [each for each in decision["policies"] if each["beaten_by"] and each["episodes"] < decision["episodes"]]
    stops = [f"{each['name']}, beaten by {each['beaten_by']} after {each['episodes']:,} episodes" for each in early]
    more = f"; and {len(stops) - MOST_STOPS:,} more" if len(stops) > MOST_STOPS else ""
    ending = (
        f" Stopped early: {'; '.join(stops[:MOST_STOPS])}{more}. Episodes under way were finished." if stops else ""
    )
    return _outcome_sentence(decision, "each that remained" if stops else "each") + ending


def _outcome_sentence(decision: Decision, whose: str) -> str:
    words, form = MEASURES[decision["by"]]
    count = f"{decision['episodes']:,} episodes"
    remaining = [each["name"] for each in decision["policies"] if each["beaten_by"] is None]
    if decision["outcome"] == "winner":
        best = "better" if len(decision["policies"]) == 2 else "the best"
        return f"{decision['winner']} is {best} by {decision['by']}, after {count} of {whose}."
    if decision["outcome"] == "narrow":
        return f"The interval of the {words} is as narrow as asked, after {count}."
    if decision["outcome"]:
        return f"The {words} is {decision['outcome']} {decision['threshold']:{form}}, settled after {count}."
    if decision.get("problem"):
        return "No decision can be made."
    if len(remaining) > 1:
        return (
            f"Undecided by {decision['by']} after {count} of {whose}: {first_few(remaining, 5)} cannot be told apart."
        )
    return f"Undecided after {count}."
