"""What makes a score comparable with a published one: its protocol's deviations, and its normalised form."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from rollcast.analysis.benchmark import Played, reference_scores
from rollcast.data.entries import GroupResults, Normalised, Protocol
from rollcast.errors import InputError, first_few
from rollcast.recording.formats import StoredProtocol
from rollcast.stats.intervals import has_too_many_errors, interquartile_mean

NAMED = 5


def protocol_of(stored: StoredProtocol, groups: Sequence[GroupResults]) -> Protocol:
    """`stored` is from the run's description."""
    deviations = [*_by_episodes(stored["episodes"], groups), *stored["deviations"], *stored["simulator"]]
    return {"name": stored["name"], "source": stored["source"], "deviations": deviations}


def _by_episodes(wanted: Mapping[str, int], groups: Sequence[GroupResults]) -> Iterator[str]:
    groups = [group for group in groups if group["case"] in wanted]
    if len(cases := list(dict.fromkeys(group["case"] for group in groups))) < len(wanted):
        yield f"It plays {len(cases):,} of the {len(wanted):,} cases: {first_few(cases, NAMED)}."
    by_count = defaultdict(list)
    for group in groups:
        if (played := group["episodes"] + group["errors"]) != wanted[group["case"]]:
            by_count[played, wanted[group["case"]]].append(group["name"])
    for (played, usual), names in by_count.items():
        which = "each case" if len(names) == len(groups) else first_few(names, NAMED)
        yield f"It has {played:,} episode(s) of {which}, and the protocol {usual:,}."
    if errors := sum(group["errors"] for group in groups):
        yield f"{errors:,} episode(s) are errors, which count as failures and are in no mean return."


def normalised(played: Sequence[Played]) -> Normalised | None:
    """For one policy, if each case has `score_low` and `score_high`, and a mean return that can be compared."""
    scores = {}
    for group, results in played:
        with contextlib.suppress(InputError):  # for a lone policy, those names may be free fields
            scale, mean = reference_scores(group.case, group.fields), results["return"]["mean"]
            if scale and mean is not None and not has_too_many_errors(results["episodes"], results["errors"]):
                scores[group.case] = (mean - scale[0]) / (scale[1] - scale[0])
    if not scores or len(scores) < len(played):
        return None
    values = np.sort(list(scores.values()))
    iqm, _ = interquartile_mean(values)
    return {"mean": float(values.mean()), "median": float(np.median(values)), "iqm": iqm, "cases": scores}
