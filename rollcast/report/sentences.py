"""Results in words, for the terminal and for the page: of --vary, `branch`, `verify` and `compare`."""

import bisect
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from rollcast.analysis.results import Branching, Comparison, Verification
from rollcast.data.entries import Band, Condition, ErrorRegion, Region, Varied, VariedPolicy
from rollcast.data.variation import shown_value
from rollcast.recording import run_folder as files
from rollcast.report import charts

MOST_CARDS = 12
MOST_ROWS = 50
CAUSES = {
    "change": "a change of behaviour",
    "rounding": "rounding noise that grows",
    "unclear": "either a change or rounding noise",
    "unrepeatable": "an environment that differs from one replay to the next",
}


def varied_sentences(varied: Varied) -> Iterator[str]:
    if varied["cells_played"] < varied["cells"]:
        yield "Only {cells_played:,} of the {cells:,} combinations have a result. Raise --episodes.".format(**varied)
    for policy in varied["policies"]:
        threshold = varied["threshold"]
        results = _about_returns(policy) if threshold is None else _about_regions(policy["regions"], threshold)
        for sentence in itertools.chain(map(_about_errors, policy["error_regions"]), results):
            yield f"{policy['name']}: {sentence}" if policy["name"] else sentence


def _about_errors(region: ErrorRegion) -> str:
    counts = "{errors:,} of {episodes:,} episodes".format(**region)
    return f"Where {conditions(region)}, {counts} are errors, which count as failures, and which means leave out."


def _about_regions(regions: list[Region], threshold: float) -> Iterator[str]:
    share = f"{100 * threshold:g}%"
    if not any(region["is_clear"] for region in regions):
        yield f"Success is nowhere clearly below {share}."
    for place, region in enumerate(regions):
        bounds = conditions(region)
        where = f"where {bounds}" if bounds else "at all other values" if place else "at all values"
        noun = "other episodes" if place else "episodes"
        rate = f"{region['success_rate']:.0%} in {region['episodes']:,} {noun}"
        if not region["is_clear"]:
            yield f"Success is {rate} {where}, which may be chance."
            continue
        elsewhere = region["success_rate_elsewhere"]
        against = "" if elsewhere is None else f", against {elsewhere:.0%} in the rest"
        yield f"{'It also' if place else 'Success'} falls below {share} {where}: it is {rate}{against}."


def conditions(region: Region | ErrorRegion) -> str:
    return " and ".join(itertools.starmap(_condition, region["where"].items()))


def _condition(key: str, bound: Condition) -> str:
    if isinstance(bound, list):
        return f"{key} is {' or '.join(map(shown_value, bound))}"
    if bound["low"] is None or bound["high"] is None:
        return f"{key} is below {bound['high']:g}" if bound["low"] is None else f"{key} is above {bound['low']:g}"
    return f"{key} is between {bound['low']:g} and {bound['high']:g}"


def _about_returns(policy: VariedPolicy) -> Iterator[str]:
    for curve in policy["curves"]:
        played = sorted((each for each in curve["bins"] if each["episodes"]), key=lambda each: each["mean"] or 0)
        low, high = played[0], played[-1]
        if low["interval"] and high["interval"] and low["interval"][1] < high["interval"][0]:
            yield (
                f"The mean return is lowest, at {low['mean']:,.2f}, where {curve['key']} is {low['label']}, and "
                f"highest, at {high['mean']:,.2f}, where it is {high['label']}."
            )
        else:
            yield f"The mean return does not clearly change with {curve['key']}."


def branch_sentences(result: Branching) -> Iterator[str]:
    rates = {point["step"]: point["success_rate"] for point in result["points"]}
    saved = result["last_saved_step"]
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


def branch_cards(folder: Path) -> list[dict[str, object]]:
    """The latest first. Links are not followed, since the folder may be someone else's."""
    paths = folder.resolve().glob(f"{files.BRANCHES}/*/{files.BRANCH}")
    results = filter(None, (Branching(files.read_json(path)) for path in paths if path.resolve() == path))
    return list(map(_card, sorted(results, key=lambda result: -result["time"])[:MOST_CARDS]))


def _card(result: Branching) -> dict[str, object]:
    by_success = result["points"][0]["success_rate"] is not None
    value, interval = ("success_rate", "success_interval") if by_success else ("return", "return_interval")
    points = [point for point in result["points"] if point[value] is not None]
    curve = charts.band(*([point[key] for point in points] for key in ("step", value, interval)))
    options = {"height": 190, "xrange": (0, result["video_steps"])} | ({"range": (0, 1)} if by_success else {})
    words = "chance of success" if by_success else "mean return"
    reseeded = "with" if result.reseed_env else "without"
    return result | {
        "svg": charts.bands({0: curve}, "step of the branch", words, **options),
        "detail": _near_the_loss(result, curve, words, options),
        "who": f"{Path(result['policy']).name}, {reseeded} new randomness in the environment",
        "last_point": 0 if points[0]["step"] else points[-1]["step"],
        "sentences": list(branch_sentences(result)),
    }


def _near_the_loss(result: Branching, curve: Band, words: str, options: Mapping[str, object]) -> str:
    """A second chart, where the steps that decide take too small a part of the first."""
    steps = curve["steps"]
    first, last = result["largest_drop"] or (0, result["length"])
    margin = 5 * (last - first)
    near = slice(bisect.bisect_left(steps, first - margin), bisect.bisect_right(steps, last + margin))
    if 10 * (last - first) > result["length"] or len(steps[near]) < 2:
        return ""
    part: Any = {key: values[near] for key, values in cast(Mapping[str, list[float]], curve).items()}
    return charts.bands(
        {0: part},
        "step of the branch, near the loss",
        words,
        **{**options, "xrange": (steps[near][0], steps[near][-1])},
    )


def verification_sentences(result: Verification) -> Iterator[str]:
    differing = result["differing"]
    checked = "1 episode" if result["checked"] == 1 else f"{result['checked']:,} episodes"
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


def difference_rows(result: Verification, most: int) -> list[list[str]]:
    """The headings, and then the episodes that differ, the earliest first."""
    rows = [["Episode", "Step", "Difference", "Evidence", "Sum of rewards", "Now"]]
    for each in sorted(result["differing"], key=lambda each: each["step"])[:most]:
        totals = (each[side]["reward_sum"] for side in ("stored", "replayed"))
        sums = ("not finite" if total is None else f"{total:,.6g}" for total in totals)
        evidence = f"{each['cause'].capitalize()}. {each['evidence']}"
        rows.append([str(each["episode"]), f"{each['step']:,}", each["detail"], evidence, *sums])
    return rows


def verification_section(folder: Path) -> dict[str, object] | None:
    if not (result := Verification(files.read_json(folder / files.VERIFICATION))):
        return None
    where = f"Replayed in {result['env']}" + (f", under {result['python']}." if result["python"] else ".")
    return {
        "time": result["time"],
        "sentences": [*verification_sentences(result), where],
        "rows": difference_rows(result, MOST_ROWS),
        "hidden": max(0, len(result["differing"]) - MOST_ROWS),
    }


def headline(result: Comparison) -> str:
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


def about_errors(result: Comparison) -> str:
    errors = result.get("errors", {})
    places = (
        {"a": "in A alone", "b": "in B alone", "both": "in both"} if result["paired"] else {"a": "in A", "b": "in B"}
    )
    counts = [f"{errors[name]:,} {where}" for name, where in places.items() if errors.get(name)]
    rule = "which count as failures, and which the mean returns" if "too_many" in errors else "which the figures"
    return f"Errors, {rule} leave out: {', '.join(counts)}." if counts else ""


def change(estimate: Mapping[str, object], form: str) -> str:
    """B minus A, with its interval if it has one."""
    interval = "" if estimate["low"] is None else f" [{estimate['low']:+{form}}, {estimate['high']:+{form}}]"
    return f"{estimate['difference']:+{form}}{interval}"


def case_rows(result: Comparison) -> list[list[str]]:
    """The table by case, in the measure of the verdict: its headings, the cases, and their average."""
    if not result.get("cases"):
        return []
    measure, form = ("success", ".1%") if result["success"] else ("return", ",.2f")

    def cells(estimate: Mapping[str, object] | None) -> list[str]:
        if not estimate or estimate["difference"] is None:
            return ["-"] * 3
        difference = f"{change(estimate, form)} {estimate.get('extent', '')}".strip()
        return [format(estimate["a"], form), format(estimate["b"], form), difference]

    rows = [["Case", "Pairs" if result["paired"] else "Episodes", "A", "B", "B minus A", "Better"]]
    for case in result["cases"]:
        counts = " and ".join(f"{count:,}" for count in dict.fromkeys(case["episodes"].values()))
        rows.append([case["case"], counts, *cells(case[measure]), (case["winner"] or "").upper() * bool(case[measure])])
    return [*rows, ["Average over cases", "", *cells(result["average"][measure]), ""]]
