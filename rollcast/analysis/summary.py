"""The summary of a run, worked out from its ledger and its videos."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from rollcast.analysis.benchmark import Played, Score, benchmark, learning_curves, read_scores, without_a_score
from rollcast.analysis.counting import Counting, over_how_many, policy_of, split_by_policy, success_when
from rollcast.analysis.decision import decide
from rollcast.analysis.estimates import Estimator
from rollcast.analysis.failures import varied_results
from rollcast.analysis.protocol import normalised, protocol_of
from rollcast.analysis.results import Summary
from rollcast.data.agents import matches, returns_in
from rollcast.data.entries import AgentResults, Decision, GroupResults, PolicyResults
from rollcast.data.groups import Group
from rollcast.data.milestones import kind_of_failure
from rollcast.options.stored import stored_settings
from rollcast.recording.evaluations import read_evaluations
from rollcast.recording.formats import Description
from rollcast.recording.ledger import Ledger
from rollcast.recording.run_folder import PLOTS
from rollcast.recording.videos import episode_videos, montages

ERRORS_SHOWN = 10
UNFINISHABLE = "{} was only partly played and is gone, so it has no score. To finish it, put it back and resume."


def agent_means(ledger: Ledger, counting: Counting) -> list[AgentResults]:
    """For each policy of the run and each agent: its mean, and whether it counts towards the episode's return."""
    by_number = {number: group for number, group in counting.groups.items() if group.traits.agents}
    by_policy = split_by_policy(by_number.values())
    counted = {episode for own in by_policy.values() for episode in counting.counted(own)["episode"].tolist()}
    totals = defaultdict[tuple[str, str, bool], list[float]](lambda: [0.0, 0])
    if by_number:
        for page in ledger.pages('"group", info', "error IS NULL"):
            for group, info in ((by_number[number], info) for episode, number, info in page if episode in counted):
                for agent, total in returns_in(json.loads(info), group.traits.agents).items():
                    in_team = not group.team or any(matches(agent, pattern) for pattern in group.team)
                    sums = totals[policy_of(group), agent, in_team]
                    sums[0], sums[1] = sums[0] + total, sums[1] + 1
    return [
        AgentResults(
            policy=policy,
            name=agent,
            in_team=in_team,
            mean=total / count,
            mean_episodes=int(count),
            episodes=len(counting.of(by_policy[policy])),
        )
        for (policy, agent, in_team), (total, count) in totals.items()
    ]


def agent_table(agents: list[AgentResults]) -> list[list[str]]:
    """For people to read. Its first row is the heading."""
    rows = [["Agent", "Mean return", "In the team"]]
    for agent in agents:
        name = "/".join(filter(None, (agent["policy"], agent["name"])))
        rows.append([name, f"{agent['mean']:,.2f} {over_how_many(agent)}".strip(), "yes" if agent["in_team"] else "no"])
    return [row[:2] for row in rows] if all(agent["in_team"] for agent in agents) else rows


def summarise(folder: Path, ledger: Ledger, description: Description) -> Summary:
    """The part of the summary that follows from the folder. The caller adds the status and the timings."""
    counting = Counting(ledger, description)
    videos = []
    for place in episode_videos(folder):
        if row := ledger.row(place.episode):
            facts = {name: row[name] for name in ("return", "length", "score")} | kind_of_failure(row)
            videos.append({**place.describe(), **facts, "path": place.path.as_posix()})
    return Summary(
        env=description["env"],
        policy=description["policy"],
        policy_details=description["policy_details"],
        **({"policy_for": named} if (named := description["settings"].get("policy_for")) else {}),
        seed=description["seed"],
        status="unfinished",
        steps_per_second=None,
        **estimates(ledger, counting, description),
        decision=None if counting.refusal else decision_of(ledger, description),
        evaluations=read_evaluations(folder),
        tables=[],
        **_requests(ledger),
        plots=plots(folder),
        videos=videos,
        **montages(folder),
        missing_videos=[],
    )


def decision_of(ledger: Ledger, description: Description) -> Decision | None:
    return decide(ledger, description) if stored_settings(description)["until_decided"] and ledger.groups() else None


def _requests(ledger: Ledger) -> dict[str, object]:
    """Nothing for a policy that is simply called at every step."""
    episodes, requests, seconds = ledger.request_totals()
    return {"requests": {"per_episode": requests / episodes, "latency": seconds / requests}} if requests else {}


def plots(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in (folder / PLOTS).glob("*.png"))


def estimates(ledger: Ledger, counting: Counting, description: Description) -> dict[str, object]:
    settings, groups = stored_settings(description), counting.groups.values()
    estimator = Estimator(ledger, counting, description)
    named = [group for group in groups if group.name]
    results = estimator.results(groups)
    first = ledger.search("error IS NOT NULL", (), "episode", ERRORS_SHOWN) if results["errors"] else ()
    by_group, by_policy = _results_by_group_and_policy(named, estimator)
    played = _played(named, by_group)
    scores = read_scores(played, settings["measure"])
    # Policies that were beaten early have too few episodes for a table.
    table = None if estimator.anytime_valid else benchmark(scores, without_a_score(played))
    return {
        **results,
        "success_when": success_when(counting, groups, settings),
        "refusal": counting.refusal or None,
        **({"protocol": protocol_of(description["protocol"], by_group)} if "protocol" in description else {}),
        **({"normalised": found} if (found := normalised(played)) else {}),
        "audit": description.get("audit"),
        "groups": by_group,
        "policies": by_policy,
        "benchmark": table,
        "curves": learning_curves(scores),
        **({"agents": agents} if (agents := agent_means(ledger, counting)) else {}),
        "varied": varied_results(estimator, settings),
        "warnings": [
            *dict.fromkeys([*description.get("warnings", ()), *estimator.warnings]),
            *map(UNFINISHABLE.format, counting.unfinishable),
            *(table["warnings"] if table else ()),
        ],
        "first_errors": [{name: row[name] for name in ("episode", "seed", "error")} for row in first],
    }


def scores_of(groups: Iterable[Group], results: list[GroupResults], measure: str) -> list[Score]:
    return [score for score in read_scores(_played(groups, results), measure) if not math.isnan(score.value)]


def _played(groups: Iterable[Group], results: list[GroupResults]) -> list[Played]:
    by_name = {group.name: group for group in groups}
    return [(by_name[each["name"]], each) for each in results]


def _results_by_group_and_policy(
    groups: list[Group], estimator: Estimator
) -> tuple[list[GroupResults], list[PolicyResults]]:
    """For each case, checkpoint or individual; and, where there are several policies, for each over its cases."""
    results = estimator.results
    by_group = dict[str, GroupResults]()
    policies = defaultdict(list)
    for group in groups:
        by_group[group.name] = {
            "name": group.name,
            "case": group.case,
            "policy": group.policy_label,
            "shelf": group.subfolders[-1],
            **results([group]),
        }
        policies[group.policy_label].append(group)
    several = policies if len(policies) > 1 else {}
    return list(by_group.values()), [{"name": label, **results(own)} for label, own in several.items()]
