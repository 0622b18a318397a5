"""Where a policy breaks, in words, from the part "varied" of a summary."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from rollcast.core.variation import shown_value


def varied_sentences(varied: Mapping[str, Any]) -> Iterator[str]:
    if varied["cells_played"] < varied["cells"]:
        yield "Only {cells_played:,} of the {cells:,} combinations have a result. Raise --episodes.".format(**varied)
    for policy in varied["policies"]:
        by_success = varied["measure"] == "success"
        results = _about_regions(policy["regions"], varied["threshold"]) if by_success else _about_returns(policy)
        for sentence in itertools.chain(map(_about_errors, policy["error_regions"]), results):
            yield f"{policy['name']}: {sentence}" if policy["name"] else sentence


def _about_errors(region: Mapping[str, Any]) -> str:
    counts = "{errors:,} of {episodes:,} episodes".format(**region)
    return f"Where {_conditions(region)}, {counts} are errors, which count as failures, and which means leave out."


def _about_regions(regions: list[dict[str, Any]], threshold: float) -> Iterator[str]:
    share = f"{100 * threshold:g}%"
    if not any(region["is_clear"] for region in regions):
        yield f"Success is nowhere clearly below {share}."
    for place, region in enumerate(regions):
        conditions = _conditions(region)
        where = f"where {conditions}" if conditions else "at all other values" if place else "at all values"
        noun = "other episodes" if place else "episodes"
        rate = f"{region['success_rate']:.0%} in {region['episodes']:,} {noun}"
        if not region["is_clear"]:
            yield f"Success is {rate} {where}, which may be chance."
            continue
        elsewhere = region["success_rate_elsewhere"]
        against = "" if elsewhere is None else f", against {elsewhere:.0%} in the rest"
        yield f"{'It also' if place else 'Success'} falls below {share} {where}: it is {rate}{against}."


def _conditions(region: Mapping[str, Any]) -> str:
    return " and ".join(itertools.starmap(_condition, region["where"].items()))


def _condition(key: str, bound: Any) -> str:
    if isinstance(bound, list):
        return f"{key} is {' or '.join(map(shown_value, bound))}"
    if bound["low"] is None or bound["high"] is None:
        return f"{key} is below {bound['high']:g}" if bound["low"] is None else f"{key} is above {bound['low']:g}"
    return f"{key} is between {bound['low']:g} and {bound['high']:g}"


def _about_returns(policy: Mapping[str, Any]) -> Iterator[str]:
    for curve in policy["curves"]:
        played = sorted((each for each in curve["bins"] if each["episodes"]), key=lambda each: each["mean"])
        low, high = played[0], played[-1]
        if low["interval"] and high["interval"] and low["interval"][1] < high["interval"][0]:
            yield (
                f"The mean return is lowest, at {low['mean']:,.2f}, where {curve['key']} is {low['label']}, and "
                f"highest, at {high['mean']:,.2f}, where it is {high['label']}."
            )
        else:
            yield f"The mean return does not clearly change with {curve['key']}."
