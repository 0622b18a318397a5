"""`rollcast.compare`: puts a comparison together."""

import functools
import itertools
import json
import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rollcast.core.checks import whole_number
from rollcast.core.errors import InputError
from rollcast.options.readers import texts
from rollcast.recording.report.charts import bins
from rollcast.results import Comparison
from rollcast.workflows.compare.differences import (
    check_same_envs,
    check_same_teams,
    describe_differences,
    different_success_rules,
)
from rollcast.workflows.compare.estimates import Samples, case_table
from rollcast.workflows.compare.output import write_comparison
from rollcast.workflows.compare.sides import Key, read_sides
from rollcast.workflows.compare.verdict import decide, goes_by_success
from rollcast.workflows.stored import open_run

log = logging.getLogger("rollcast")
LISTED = 10


def compare(
    a: str | os.PathLike[str],
    b: str | os.PathLike[str] | None = None,
    *,
    videos: int = 3,
    out: Any = None,
    env: Any = None,
    policy: str | Sequence[str] = (),
    team: str | Sequence[str] = (),
    trust_code: bool = False,
    env_args: Mapping[str, Any] | None = None,
    policy_args: Mapping[str, Any] | None = None,
) -> Comparison:
    """B minus A, over the episodes that share a seed. `out` gets a page, and changed episodes side by side.

    Where a run has several policies, `policy` names one for both sides, or A's and then B's. Without `b`, both sides
    come from run `a`. With several agents, `team` names those whose returns are compared, in place of the runs' own.
    The last three are as for `rollcast.open`.
    """
    whole_number("videos", videos, 0, 1000)
    names = [policy] if isinstance(policy, str) else policy
    if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        raise InputError(f"policy takes the name of one of a run's policies, or a list of two; not {policy!r}.")
    opened = functools.partial(open_run, env=env, trust_code=trust_code, env_args=env_args, policy_args=policy_args)
    sides = read_sides(list(map(opened, [a] if b is None else [a, b])), names, texts("team", team))
    check_same_envs(*sides)
    check_same_teams(*sides)
    samples, differences = Samples.of(*sides), describe_differences(*sides)
    _warn(samples, differences)
    returns, by_success = samples.returns(), goes_by_success(samples)[0]
    shared = len(samples.keys[0]) if samples.is_paired else 0
    pairs = len((samples if by_success else samples.finished).keys[0]) if shared else 0
    table = case_table(samples, by_success, has_verdict=not different_success_rules(*sides))
    result = Comparison(
        a=str(a),
        b=str(a if b is None else b),
        env=sides[0].run.description["env"],
        policies={name: side.policy for name, side in zip("ab", sides, strict=True)},
        **({"team": team_of_b} if (team_of_b := sorted({*itertools.chain(*sides[1].teams.values())})) else {}),
        **decide(samples, returns, table),
        differences=differences,
        paired=samples.is_paired,
        pairs=pairs,
        unpaired=sum(len(side.outcomes) for side in sides) - 2 * shared,
        difference={"mean": returns["difference"], "low": returns["low"], "high": returns["high"]},
        means={name: returns[name] for name in "ab"},
        means_extent=returns.get("extent"),
        errors=_errors(samples),
    )
    result.update(_changed_pairs(samples.finished, by_success, max(LISTED, videos)) | table)
    if out is not None or videos:
        write_comparison(result, sides, videos, out)
    return result


def _warn(samples: Samples, differences: list[str]) -> None:
    for difference in differences[:LISTED]:
        log.warning(f"The runs differ in more than their policies: {difference}.")
    if len(differences) > LISTED:
        log.warning(f"They differ in {len(differences) - LISTED:,} more ways. --json lists all.")
    if not samples.is_paired:
        log.warning(
            "These runs cannot be paired: no episodes have the same seed and values. They are compared as independent "
            "samples, "
            "which gives wider intervals. Run both with the same --seed, --cases, --vary and --seeding episode."
        )
    if not samples.has_intervals:
        log.warning(
            "A run's episodes are no independent samples, as its summary says, so the difference has no interval."
        )


def _errors(samples: Samples) -> dict[str, Any]:
    """How many there are in A alone, in B alone and in both, and the first of each side's own."""
    in_both = set(samples.errors[0]) & set(samples.errors[1]) if samples.is_paired else set()
    counts, first = {"both": len(in_both)}, []
    for place, (name, side) in enumerate(zip("ab", samples.sides, strict=True)):
        keys = [key for key in samples.errors[place] if key not in in_both]
        counts[name] = len(keys)
        for key in keys[:LISTED]:
            row = side.run.row(side.errors[key])
            first.append({"side": name, "case": key[0], **{each: row[each] for each in ("episode", "seed", "error")}})
    return counts | {"too_many": samples.has_too_many_errors, "first": first}


def _changed_pairs(samples: Samples, by_success: bool, most: int) -> dict[str, Any]:
    if not samples.is_paired:
        return {"wins": None, "losses": None, "ties": None, "worst": [], "lost": [], "gained": []}
    (before, after), (a_succeeded, b_succeeded) = samples.values("return_"), samples.values("success")
    change, keys = after - before, samples.keys[0]

    def listed(chosen: list[Key]) -> list[dict[str, Any]]:
        return [_pair(samples, key, by_success) for key in chosen[:most]]

    return {
        "wins": int((change > 0).sum()),
        "losses": int((change < 0).sum()),
        "ties": int((change == 0).sum()),
        "changes": dict(zip(("counts", "edges"), bins(change), strict=True)),
        "worst": listed([keys[place] for place in np.argsort(change, kind="stable")[:most] if change[place] < 0]),
        "lost": listed(_across_cases(itertools.compress(keys, a_succeeded & ~b_succeeded & by_success))),
        "gained": listed(_across_cases(itertools.compress(keys, b_succeeded & ~a_succeeded & by_success))),
    }


def _across_cases(keys: Iterable[Key]) -> list[Key]:
    """Each case's first comes before any case's second, so that a few videos show several cases."""
    counters = defaultdict[str, Iterator[int]](itertools.count)
    return sorted(keys, key=lambda key: next(counters[key[0]]))


def _pair(samples: Samples, key: Key, by_success: bool) -> dict[str, Any]:
    pair: dict[str, Any] = {"case": key[0], "seed": key[1]} | ({"values": json.loads(key[2])} if key[2] else {})
    for name, side in zip("ab", samples.sides, strict=True):
        episode, total, success = side.outcomes[key]
        pair |= {
            f"episode_{name}": episode,
            f"return_{name}": total,
            f"success_{name}": success if by_success else None,
        }
    return pair | {"difference": pair["return_b"] - pair["return_a"], "video": None}
