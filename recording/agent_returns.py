"""Each agent's mean return, where an environment has several."""

import json
from collections import defaultdict
from typing import Any

from rollcast.core.agents import matches, returns_in
from rollcast.recording.counting import Counting, over_how_many, policy_of, split_by_policy
from rollcast.recording.ledger import Ledger


def agent_means(ledger: Ledger, counting: Counting) -> list[dict[str, Any]]:
    """For each policy of the run and each agent: its mean, and whether it counts towards the episode's return."""
    by_number = {number: group for number, group in counting.groups.items() if group.traits.agents}
    by_policy = split_by_policy(by_number.values())
    counted = {episode for own in by_policy.values() for episode in counting.counted(own)["episode"].tolist()}
    totals = defaultdict[tuple[str, str, bool], list[float]](lambda: [0.0, 0])
    for page in ledger.pages('"group", info', "error IS NULL") if by_number else ():
        for group, info in ((by_number[number], info) for episode, number, info in page if episode in counted):
            for agent, total in returns_in(json.loads(info), group.traits.agents).items():
                in_team = not group.team or any(matches(agent, pattern) for pattern in group.team)
                sums = totals[policy_of(group), agent, in_team]
                sums[0], sums[1] = sums[0] + total, sums[1] + 1
    return [
        {"policy": policy, "name": agent, "in_team": in_team, "mean": total / count}
        | {"mean_episodes": count, "episodes": len(counting.of(by_policy[policy]))}
        for (policy, agent, in_team), (total, count) in totals.items()
    ]


def agent_table(agents: list[dict[str, Any]]) -> list[list[str]]:
    """For people to read. Its first row is the heading."""
    rows = [["Agent", "Mean return", "In the team"]]
    for agent in agents:
        name = "/".join(filter(None, (agent["policy"], agent["name"])))
        rows.append([name, f"{agent['mean']:,.2f} {over_how_many(agent)}".strip(), "yes" if agent["in_team"] else "no"])
    return [row[:2] for row in rows] if all(agent["in_team"] for agent in agents) else rows
