"""The runs and comparisons under a folder, for the page that lists them."""

import os
from pathlib import Path
from typing import Any

from rollcast.core.errors import RollcastError
from rollcast.recording import run_folder as files
from rollcast.recording.counting import over_how_many
from rollcast.recording.evaluations import read_evaluations
from rollcast.recording.headline import headline
from rollcast.recording.report import comparison
from rollcast.recording.report.facts import state_of

DEEPEST, MOST_LISTED = 4, 1000


def entries_in(top: Path) -> list[dict[str, Any]]:
    """The runs and comparisons under a folder, newest first."""
    entries = []
    for parent, folders, names in os.walk(top):
        folder = Path(parent)
        marks = {files.DESCRIPTION, files.COMPARISON}.intersection(names)
        if marks and not any(path.is_symlink() for path in folder.glob("*.json")):
            entries.append({"path": folder.relative_to(top).as_posix(), **_entry(folder)})
        deep = marks or len(folder.relative_to(top).parts) >= DEEPEST
        folders[:] = [] if deep else [name for name in folders if not name.startswith(".")]
    return sorted(entries, key=lambda entry: -entry["started"])[:MOST_LISTED]


def _entry(folder: Path) -> dict[str, Any]:
    try:
        if not files.holds_run(folder):
            result, started = files.read_json(folder / files.COMPARISON), (folder / files.COMPARISON).stat().st_mtime
            names = {"env": result.get("env", ""), "policy": comparison.headline(result)}
            return {"state": "comparison", "started": started, **names}
        description = files.read_description(folder)
        summary, status = files.read_json(folder / files.SUMMARY), files.read_json(folder / files.STATUS)
        numbers = {
            "episodes": (summary or status).get("episodes"),
            "mean": summary["return"]["mean"] if summary else status.get("mean_return"),
            "success_rate": (summary or status).get("success_rate"),
        }
        stages = summary.get("evaluations") if summary else read_evaluations(folder)
        if stages or (summary and headline(summary)):  # its own estimates pool different policies
            last = (stages or [{}])[-1]
            numbers |= {name: last.get(name) for name in ("mean", "success_rate")}
        entry = {"env": description["env"], "policy": description["policy"], "started": float(description["started"])}
        entry |= {name: float(value) for name, value in numbers.items() if value is not None}
        extent = over_how_many((stages or [summary or status])[-1]) if "mean" in entry else ""
        return entry | {"state": state_of(summary, status), "extent": extent}
    except (RollcastError, OSError, LookupError, TypeError, ValueError):
        return {"state": "unreadable", "started": 0}
