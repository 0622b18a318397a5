"""The decision of --until-decided. It follows from the ledger alone, so a resumed run comes to the same one."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from rollcast.analysis.counting import Counting, find_caveats, split_by_policy, unbroken_count
from rollcast.data.entries import Contender, Decision
from rollcast.data.groups import Group, uses_index
from rollcast.data.records import Array
from rollcast.options.stored import stored_settings
from rollcast.recording.formats import Description
from rollcast.recording.ledger import Ledger
from rollcast.stats.stopping import Betting, Progress, choose_best, settle

NEEDS_RANGE = (
    "To decide by return, --until-decided must know how bad a rare episode can be. Give the lowest and the highest "
    "possible return as --return-range LOW HIGH."
)
BY_INDEX = (
    "The episodes vary with {index}. The decision holds only if their order has nothing to do with their outcome."
)
VARIED = "The decision is about the average over the varied values, which are spread evenly and not drawn at random."
COPIES = "The episodes are no independent samples, so they cannot decide anything. The summary's warning has the fix."
BY_RETURN = (
    "No episode had a success signal. If the environment gives one only when it succeeds, use --measure success."
)
NO_SIGNAL = "No episode had a success signal, so all count as failures. Check --success."


def shares_seeds(groups: Collection[Group]) -> bool:
    """Whether two cases of one policy play the same seeds, so that their episodes may go together."""
    firsts = Counter((group.policy_label, group.first_seed) for group in groups if group.first_seed is not None)
    return any(count > 1 for count in firsts.values())


def decide(ledger: Ledger, description: Description, most_rounds: int | None = None) -> Decision:
    """The summary's "decision". With `most_rounds`, it is the decision as it stood after so many."""
    settings = stored_settings(description)
    groups = ledger.groups().values()
    by_policy = split_by_policy(sorted(groups, key=lambda group: group.number))
    most_rounds = most_rounds or description["goal"]["rounds"]
    counting = Counting(ledger, description, below_index=most_rounds)
    has_signal = bool(counting.with_signal)
    by = _measure(settings, has_signal, len(by_policy))
    if by == "success" and has_signal:  # a task with no signal is left out
        for label, own in by_policy.items():
            by_policy[label] = [each for each in own if each.number in counting.with_signal] or own
    played = [_read_rounds(counting, own) for own in by_policy.values()]
    bounds = (0, 1) if by == "success" else settings["return_range"]
    low, high = bounds or (0, 1)
    method = Betting(low, high, shares_seeds(groups))
    problem: str | None
    if not bounds:
        values, problem = [each["return"][:0] for each in played], NEEDS_RANGE
    elif find_caveats(ledger, groups, counting).dependent:
        values, problem = [each["return"][:0] for each in played], COPIES
    else:
        values, problem = _usable_values(played, by, bounds)
    if len(values) > 1:
        progress = choose_best(values, method, most_rounds)
    else:
        progress = settle(values[0], method, most_rounds, settings[f"min_{by}"], settings["interval_width"])
    policies = _describe_policies(list(by_policy), values, progress, method)
    remaining = [place for place in range(len(values)) if place not in progress.defeats]
    is_held_up = not progress.outcome and any(len(values[place]) < len(played[place]) for place in remaining)
    notes = {
        NO_SIGNAL: by == "success" and not has_signal,
        BY_RETURN: by == "return" and settings["measure"] == "auto" and not bounds and settings["min_return"] is None,
        BY_INDEX: any(uses_index([group.env_args, group.options, group.fields]) for group in groups),
        VARIED: any(group.varied for group in groups),
        f"Errors count as {'failures' if by == 'success' else 'the lowest return'}.": bool(bounds)
        and any(np.isnan(each["return"]).any() for each in played),
    }
    return {
        "winner": policies[remaining[0]]["name"] if progress.outcome == "winner" else None,
        "episodes": progress.rounds * values[0].shape[1],
        "outcome": progress.outcome,
        "by": by,
        "method": "betting",
        "threshold": settings[f"min_{by}"] if len(values) == 1 else None,
        "policies": policies,
        "notes": [note for note, applies in notes.items() if applies],
        "problem": problem if is_held_up else None,
    }


def _read_rounds(counting: Counting, groups: list[Group]) -> Array:
    """One policy's episodes, as (rounds, cases), up to the first round that is not whole."""
    cases = [np.sort(counting.of([group]), order="index") for group in groups]
    whole = min(unbroken_count(rows["index"], 0) for rows in cases)
    return np.stack([rows[:whole] for rows in cases], axis=1)


def _measure(settings: Mapping[str, object], has_signal: bool, policies: int) -> str:
    if settings["measure"] != "auto":
        return str(settings["measure"])
    for measure in ("success", "return"):
        if policies == 1 and settings[f"min_{measure}"] is not None:
            return measure
    return "success" if has_signal or settings["success"] is not None else "return"


def _usable_values(played: list[Array], by: str, bounds: Sequence[float]) -> tuple[list[Array], str | None]:
    """An error counts as the worst value. A policy's rounds end before the first that the method cannot take."""
    if by == "success":
        return [(each["success"] == 1).astype(float) for each in played], None
    values, problems = [], []
    for each in played:
        returns = np.where(np.isnan(each["return"]), bounds[0], each["return"])
        for index, case in np.argwhere((returns < bounds[0]) | (returns > bounds[1]))[:1]:
            problems.append((index, _problem(each["episode"][index, case], returns[index, case])))
            returns = returns[:index]
        values.append(returns)
    return values, min(problems)[1] if problems else None


def _problem(episode: int, value: float) -> str:
    return (
        f"Episode {episode} has the return {value:g}, outside --return-range. Widen that, and continue with --resume."
    )


def _describe_policies(names: list[str], values: list[Array], progress: Progress, method: Betting) -> list[Contender]:
    described: list[Contender] = []
    for place, name in enumerate(names):
        defeat = progress.defeats.get(place)
        used = values[place][: defeat.rounds if defeat else progress.rounds]
        described.append(
            {
                "name": name,
                "episodes": used.size,
                "mean": float(used.mean()) if used.size else None,
                "interval": method.interval(used) if used.size else None,
                "beaten_by": names[defeat.by] if defeat else None,
            }
        )
    return described
