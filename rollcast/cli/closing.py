"""The summary as a person reads it."""

import os
import shlex
from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from rollcast.cli.options import printable

LISTED = 12


def short_path(path: str | Path) -> str:
    relative = os.path.relpath(path)
    return str(path) if relative.startswith("..") else relative


def closing_lines(summary: Mapping[str, Any]) -> Iterator[str]:
    folder = short_path(summary["folder"])
    state = "" if summary["status"] == "finished" else f"{summary['status'].capitalize()} after "
    pace = f" in {summary['seconds']:.1f} s ({summary['steps_per_second']:,.0f} steps/s)" if summary["seconds"] else ""
    yield f"{state}{summary['episodes']:,} episodes, {summary['steps']:,} steps{pace}"
    if summary["episodes"]:
        yield "Return   {mean:,.2f} ± {std:,.2f}, from {min:,.2f} to {max:,.2f}".format(**summary["return"])
    if summary["success_rate"] is not None:
        when = "at any step" if summary["success_when"] == "any" else "at the end"
        yield f"Success  {summary['success_rate']:.1%} {when}"
    if summary["errors"]:
        command = f"rollcast episodes {shlex.quote(folder)} --errors"
        yield f"Errors   {summary['errors']:,} episode(s) could not be played. See: {command}"
    if shares := [f"{name} {share:.0%}" for name, share in summary["time_shares"].items() if share >= 0.005]:
        yield f"Time     {', '.join(shares)}"
    if summary["hint"]:
        yield f"Hint     {summary['hint']}"
    yield from _video_lines(summary, folder)
    yield f"Run      {folder}" + " (continue it with --resume)" * (summary["status"] == "interrupted")


def _video_lines(summary: Mapping[str, Any], folder: str) -> Iterator[str]:
    videos = summary["videos"]
    for video in videos[:LISTED]:
        label = f"{video['kind'].capitalize()} {video['rank']}"
        yield f"{label:<8} {printable(Path(folder, video['path']))}  (return {video['return']:,.2f})"
    if len(videos) > LISTED:
        yield f"         and {len(videos) - LISTED:,} more under {Path(folder, 'videos')}"
    for reason, missing in groupby(summary["missing_videos"][:LISTED], key=lambda video: video["reason"]):
        yield f"No video of episode {', '.join(str(video['episode']) for video in missing)}: {reason}"
