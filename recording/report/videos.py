"""The videos that a run's page shows, in one list for each case, policy, generation or stage."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rollcast.core.groups import GENERATION, STAGES, Group
from rollcast.recording.ledger import Ledger
from rollcast.recording.montage import montages
from rollcast.recording.report.groups import generation_name
from rollcast.recording.video_store import episode_videos

MOST_VIDEOS, MOST_OF_A_KIND = 300, 12


def video_lists(
    folder: Path, ledger: Ledger, listed: Sequence[Group], table: Mapping[str, Any] | None, prefix: str = ""
) -> list[dict[str, Any]]:
    """The whole run's come first, and the others in the order of `listed`. `table` has those groups' results.

    `prefix` leads from the page to the folder.
    """
    kinds = itertools.groupby(episode_videos(folder), lambda place: (place.subfolder, place.kind))
    places = [place for _, same in kinds for place in itertools.islice(same, MOST_OF_A_KIND)]
    subfolders = dict.fromkeys(itertools.chain([""], *(group.subfolders for group in listed)))
    order = {subfolder: place for place, subfolder in enumerate(subfolders)}
    places.sort(key=lambda place: order.get(place.subfolder, len(order)))
    places, found = places[:MOST_VIDEOS], defaultdict[str, list[dict[str, Any]]](list)
    rows = {row["episode"]: row for row in ledger.chosen([place.episode for place in places])}
    for place in (place for place in places if place.episode in rows):
        facts = {"return": rows[place.episode]["return"], "path": prefix + place.path.as_posix()}
        found[place.subfolder].append(place.describe() | facts)
    for kind, paths in montages(folder).items():
        found[kind] += [
            {"path": prefix + path, "label": path.removeprefix("videos/")} for path in paths[-MOST_OF_A_KIND:]
        ]
    by_number = {row["group"]: row for row in table["rows"]} if table else {}
    is_stages = bool(table and table["column"] == "Stage")
    results = {
        each.subfolders[-1]: by_number.get(each.number) for each in listed if is_stages or each.individual is None
    }
    policies = {each.subfolders[1]: each.policy_label for each in listed if each.policy_label}
    return [
        {
            "key": prefix + subfolder,
            "name": row["name"] if (row := results.get(subfolder)) else policies.get(subfolder) or _name_of(subfolder),
            "results": row,
            "videos": videos,
            "folder": prefix,
        }
        for subfolder, videos in found.items()
        if videos
    ]


def _name_of(subfolder: str) -> str:
    if subfolder.removeprefix(GENERATION).isdecimal():
        return generation_name(subfolder)
    return subfolder.removeprefix("checkpoints/").removeprefix("cases/").removeprefix(STAGES)
