"""`rollcast.compare`: puts a comparison together."""

import functools
import itertools
import json
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from rollcast.analysis.results import Comparison
from rollcast.data.entries import Change, Changes, ComparedErrors, ErrorEntry, Pair, Winner
from rollcast.data.records import Array
from rollcast.errors import InputError, RollcastError, first_few
from rollcast.media.video import together
from rollcast.options.checks import whole_number
from rollcast.options.readers import texts
from rollcast.recording import run_folder as files
from rollcast.report.charts import bins
from rollcast.report.pages import write_page
from rollcast.stats.intervals import MOST_ERRORS
from rollcast.tools.compare.estimates import Samples, average_over_cases, case_rows, winner_of
from rollcast.tools.compare.sides import (
    Side,
    check_same_envs,
    check_same_teams,
    describe_differences,
    different_success_rules,
    read_sides,
)
from rollcast.tools.stored import open_run

log = logging.getLogger("rollcast")
VIDEO_PREFIXES = {"lost": "lost-", "gained": "gained-", "worst": ""}  # by list of pairs
NAMED = 5
LISTED, MOST_PAIRS = 10, 200


def write_comparison(
    result: Comparison, sides: tuple[Side, Side], videos: int, out: str | os.PathLike[str] | None
) -> None:
    try:
        folder = files.new_folder("compare") if out is None else files.out_path(out)
        if folder.exists() and any(folder.iterdir()):
            raise InputError(f"{folder} is not empty. Choose another --out.")
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"The comparison's folder cannot be made: {error}. Choose another --out.") from None
    made: dict[int, str | None] = {}  # by B's episode, since a pair may be in two lists
    problems = defaultdict[str, list[str]](list)  # the seeds that each concerns
    for kind, prefix in VIDEO_PREFIXES.items():
        for rank, pair in enumerate(result[kind][:videos], 1):
            if pair["episode_b"] not in made:
                made[pair["episode_b"]], path = None, folder / f"{prefix}{rank}-seed-{pair['seed']}.mp4"
                try:
                    made[pair["episode_b"]] = _write_video(path, pair, sides)
                except RollcastError as error:
                    problems[str(error)].append(str(pair["seed"]))
            pair["video"] = made[pair["episode_b"]]
    for problem, seeds in problems.items():
        log.warning(f"No side-by-side video for seed {first_few(seeds, 3)}: {problem}")
    result["folder"] = str(folder)
    result["runs"] = {
        name: {
            "path": os.path.relpath(side.run.folder.resolve(), folder.resolve()),
            "started": side.run.description["started"],
            "policy": side.label,
        }
        for name, side in zip("ab", sides, strict=True)
    }
    files.write_json(folder / files.COMPARISON, result)
    write_page(folder)


def _write_video(path: Path, pair: Pair, sides: tuple[Side, Side]) -> str:
    clips = [sides[0].run.video_bytes(pair["episode_a"]), sides[1].run.video_bytes(pair["episode_b"])]
    outcomes = {None: "", True: "success, ", False: "failure, "}
    results = ("A", pair["success_a"], pair["return_a"]), ("B", pair["success_b"], pair["return_b"])
    labels = [f"{name}: {outcomes[success]}{total:.1f}" for name, success, total in results]
    with files.replacing(path) as file:
        file.write(together(clips, labels, row=True))
    return path.name


def decide(samples: Samples, returns: Change, average: Changes | None) -> dict[str, object]:
    """Gives the "success", "verdict" and "notes" of a comparison. `average` is that over the cases."""
    by_success, notes = goes_by_success(samples)
    other_rules = different_success_rules(*samples.sides)
    if samples.stopped_early:
        notes.append("A run was played with --until-decided, so the intervals and the p-value are anytime-valid.")
    if samples.repeats_seeds:
        notes.append("Several episodes share each seed, so the intervals and the p-value take a seed as their unit.")
    success = samples.success() if by_success else None
    winner = winner_of(success or returns)
    by = "success" if success else "return"
    if objections := list(filter(None, [other_rules, *_objections(samples, winner, by, average)])):
        winner = None
    elif success:
        notes += _about_returns(success, returns)
    unfinished = " ".join(_unfinished(*samples.sides))
    notes += [*objections, *filter(None, [unfinished]), *_about_changes(*samples.sides)]
    notes += [*_about_cases(samples, by_success), *_about_milestones(*samples.sides)]
    verdict = {"winner": winner, "by": by}
    reasons = {"different_rules": other_rules or None, "unfinished": unfinished or None}
    return {"success": success, "verdict": verdict, "notes": notes, **reasons}


def _unfinished(a: Side, b: Side) -> Iterator[str]:
    for name, side in (("A", a), ("B", b)):
        if files.read_json(side.run.folder / files.SUMMARY).get("status") != "finished":
            yield f"{name} is not finished, so only a part of it is compared. Wait for it, or finish it with --resume."


def _about_changes(a: Side, b: Side) -> Iterator[str]:
    for name, side in (("A", a), ("B", b)):
        if side.run.description.get("changed"):
            yield f"{name} went on with --allow-changes, so its episodes may be of two kinds. Its summary says why."


def _objections(samples: Samples, winner: Winner, by: str, average: Changes | None) -> Iterator[str]:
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
        and winner_of(average["success"] if by == "success" else average["return"]) != winner
    ):
        yield "The runs play their cases in different proportions, and the average over cases has no such winner."


def _mix_cases_alike(samples: Samples) -> bool:
    a, b = (Counter(cases.tolist()) for cases in samples.values("case"))
    return all(a[case] * b.total() == b[case] * a.total() for case in a | b)


def _about_cases(samples: Samples, by_success: bool) -> Iterator[str]:
    (a, b), compared = samples.sides, samples.by_case
    if missing := [case for case in a.groups if case and case in b.groups and case not in compared]:
        yield f"The table leaves out {first_few(missing, NAMED)}, where a side has no finished episode to compare."
    with_signal = a.cases_with_signal | b.cases_with_signal
    if by_success and (silent := [case for case in compared if case not in with_signal]):
        yield f"No episode in {first_few(silent, NAMED)} has a success signal, so the success rates leave that out."


def _about_milestones(a: Side, b: Side) -> Iterator[str]:
    for name, side, other in (("A", a, b), ("B", b, a)):
        if own := [each for each in side.milestones if each not in other.milestones]:
            listed = f"milestone{'s' if len(own) > 1 else ''} {first_few(own, NAMED)}"
            yield f"Only {name} has the {listed}. To compare milestones, run both with the same --milestones."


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


def _about_returns(success: Change, returns: Change) -> list[str]:
    in_returns, in_success = returns["difference"] or 0, success["difference"] or 0
    higher = "B" if in_returns > 0 else "A"
    if in_success * in_returns < 0 and (winner_of(success) or winner_of(returns)):
        return [
            f"Returns point the other way: {higher} has the higher mean return, but succeeds less often. "
            "Failures that run longer can collect more reward."
        ]
    if winner_of(returns) and not winner_of(success):
        return [f"{higher} has the clearly higher mean return, but the verdict is by success."]
    return []


def compare(
    a: str | os.PathLike[str],
    b: str | os.PathLike[str] | None = None,
    *,
    videos: int = 3,
    out: str | os.PathLike[str] | None = None,
    env: object = None,
    policy: str | Sequence[str] = (),
    team: str | Sequence[str] = (),
    trust_code: bool = False,
    env_args: Mapping[str, object] | None = None,
    policy_args: Mapping[str, object] | None = None,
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
    shared = samples.counts[0] if samples.is_paired else 0
    pairs = (samples if by_success else samples.finished).counts[0] if shared else 0
    has_verdict = not (different_success_rules(*sides) or any(side.has_learned for side in sides))
    average = average_over_cases(samples, by_success)
    result = Comparison(
        a=str(a),
        b=str(a if b is None else b),
        env=first_few(list(dict.fromkeys(group.env for group in sides[0].groups.values())), NAMED),
        policies={name: side.policy for name, side in zip("ab", sides, strict=True)},
        **({"team": team_of_b} if (team_of_b := sorted({*itertools.chain(*sides[1].teams.values())})) else {}),
        **decide(samples, returns, average),
        **({"milestones": milestones} if (milestones := samples.milestones()) else {}),
        differences=differences,
        paired=samples.is_paired,
        pairs=pairs,
        unpaired=sum(len(side.outcomes) for side in sides) - 2 * shared,
        difference={"mean": returns["difference"], "low": returns["low"], "high": returns["high"]},
        means={"a": returns["a"], "b": returns["b"]},
        means_extent=returns.get("extent"),
        errors=_errors(samples),
    )
    result.update(_changed_pairs(samples.finished, by_success, max(MOST_PAIRS, videos)))
    result.cases, result.average = case_rows(samples, by_success, has_verdict), average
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


def _errors(samples: Samples) -> ComparedErrors:
    in_both = samples.errors[0] & samples.errors[1] if samples.is_paired else np.False_
    a, b = (outcomes[is_error & ~in_both] for outcomes, is_error in zip(samples.outcomes, samples.errors, strict=True))
    first = list[ErrorEntry]()
    for name, side, own in zip("ab", samples.sides, (a, b), strict=True):
        for episode, case in own[["episode", "case"]][:LISTED].tolist():
            row = side.run.row(episode)
            error = ErrorEntry(episode=episode, seed=row["seed"], error=row["error"] or "")
            first.append({"side": name, "case": side.texts[case], **error})
    return ComparedErrors(
        both=int(in_both.sum()), a=len(a), b=len(b), too_many=samples.has_too_many_errors, first=first
    )


def _changed_pairs(samples: Samples, by_success: bool, most: int) -> dict[str, object]:
    if not samples.is_paired:
        return {"wins": None, "losses": None, "ties": None, "worst": [], "lost": [], "gained": []}
    before, after = samples.values("return")
    a_succeeded, b_succeeded = samples.values("success")
    change, cases = after - before, samples.values("case")[0]
    worse = np.flatnonzero(change < 0)

    def listed(rows: Array) -> list[Pair]:
        return [_pair(samples, row, by_success) for row in rows[:most].tolist()]

    return {
        "wins": int((change > 0).sum()),
        "losses": len(worse),
        "ties": int((change == 0).sum()),
        "changes": dict(zip(("counts", "edges"), bins(change), strict=True)),
        "worst": listed(worse[np.argsort(change[worse], kind="stable")]),
        "lost": listed(_across_cases(np.flatnonzero(a_succeeded & ~b_succeeded & by_success), cases)),
        "gained": listed(_across_cases(np.flatnonzero(b_succeeded & ~a_succeeded & by_success), cases)),
    }


def _across_cases(rows: Array, cases: Array) -> Array:
    """Each case's first comes before any case's second, so that a few videos show several cases."""
    by_case = rows[np.argsort(cases[rows], kind="stable")]
    ranks = np.arange(len(rows)) - np.searchsorted(cases[by_case], cases[by_case])
    return by_case[np.lexsort((by_case, ranks))]


def _pair(samples: Samples, row: int, by_success: bool) -> Pair:
    texts, (a, b) = samples.sides[0].texts, (outcomes[row] for outcomes in samples.outcomes)
    pair = Pair(
        case=texts[a["case"]],
        seed=int(a["seed"]),
        episode_a=int(a["episode"]),
        return_a=float(a["return"]),
        success_a=bool(a["success"]) if by_success else None,
        episode_b=int(b["episode"]),
        return_b=float(b["return"]),
        success_b=bool(b["success"]) if by_success else None,
        difference=float(b["return"] - a["return"]),
        video=None,
    )
    if a["values"]:
        pair["values"] = json.loads(texts[a["values"]])
    return pair
