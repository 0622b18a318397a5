"""Whole pages, each one file with its style and its script. Every value is escaped."""

import base64
import functools
import hashlib
import os
import re
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from rollcast.analysis.counting import over_how_many
from rollcast.analysis.results import Comparison, Summary
from rollcast.errors import RollcastError, first_few
from rollcast.recording import run_folder as files
from rollcast.recording.evaluations import read_evaluations
from rollcast.recording.ledger import reading
from rollcast.recording.videos import episode_videos
from rollcast.report import charts, sentences
from rollcast.report.episode_table import shortened
from rollcast.report.facts import gather, state_of
from rollcast.report.headline import headline, success_words, why_no_estimate

DEEPEST, MOST_LISTED = 4, 1000
LISTS = {
    "lost": "Successes that became failures",
    "gained": "Failures that became successes",
    "worst": "The largest falls in return",
}
HERE = Path(__file__).parent
SCRIPTS = ("common", "address", "update", "videos", "search", "tables", "player", "page")  # each uses those before
ENVS_NAMED = 3
EMBEDDED_VIDEOS, EMBEDDED_BYTES = 6, 3 * 2**20


def entries_in(top: Path) -> list[dict[str, Any]]:
    """The runs and comparisons under a folder, newest first."""
    entries = []
    for parent, folders, names in os.walk(top):
        folder = Path(parent)
        marks = {files.DESCRIPTION, files.COMPARISON}.intersection(names)
        if marks and not any(path.is_symlink() for path in (*folder.glob("*.json"), folder / files.LEDGER)):
            entries.append({"path": folder.relative_to(top).as_posix(), **_entry(folder)})
        deep = marks or len(folder.relative_to(top).parts) >= DEEPEST
        folders[:] = [] if deep else [name for name in folders if not name.startswith(".")]
    return sorted(entries, key=lambda entry: -entry["started"])[:MOST_LISTED]


def _entry(folder: Path) -> dict[str, Any]:
    try:
        if not files.holds_run(folder):
            result, started = files.read_json(folder / files.COMPARISON), (folder / files.COMPARISON).stat().st_mtime
            names = {"env": result.get("env", ""), "policy": sentences.headline(Comparison(result))}
            return {"state": "comparison", "started": started, **names}
        description = files.read_description(folder)
        summary, status = Summary(files.read_json(folder / files.SUMMARY)), files.read_status(folder)
        numbers = {
            "episodes": (summary or status).get("episodes"),
            "mean": summary["return"]["mean"] if summary else status.get("mean_return"),
            "success_rate": (summary or status).get("success_rate"),
        }
        stages = summary.get("evaluations") if summary else read_evaluations(folder)
        if stages or (summary and headline(summary)):  # its own estimates pool different policies
            last = (stages or [{}])[-1]
            numbers |= {name: last.get(name) for name in ("mean", "success_rate")}
        envs = [description["env"]]
        if description["cases_checksum"]:
            with reading(folder) as ledger:
                envs = ledger.envs_of_cases() or envs
        entry = {"env": _env_names(envs), "policy": description["policy"], "started": float(description["started"])}
        entry |= {name: float(value) for name, value in numbers.items() if value is not None}
        extent = over_how_many((stages or [summary or status])[-1]) if "mean" in entry else ""
        return entry | {"state": state_of(summary, status), "extent": extent}
    except (RollcastError, OSError, LookupError, TypeError, ValueError):
        return {"state": "unreadable", "started": 0}


def compared_runs(folder: Path) -> dict[str, Path]:
    """The folders of runs A and B, if they are still at the paths that the comparison recorded.

    A run must also have the recorded start time. That rules out another run in the same folder, and a private run
    whose path was written into a comparison that someone sent.
    """
    found = {}
    for side, run in files.read_json(folder / files.COMPARISON).get("runs", {}).items():
        path = (folder.resolve() / run["path"]).resolve()
        if files.read_json(path / files.DESCRIPTION).get("started", "") == float(run["started"]):
            found[side] = path
    return found


def comparison_facts(folder: Path, result: Comparison, top: Path | None) -> dict[str, object]:
    """`top` is the folder that is served, if any."""
    runs, changes = compared_runs(folder), result.get("changes")
    links = {
        side: f"./-/{side}/"
        if top and not run.is_relative_to(top)
        else f"./{quote(os.path.relpath(run, folder.resolve()), errors='replace')}/"
        for side, run in runs.items()
    }
    stored = {
        side: {place.episode: place.path.as_posix() for place in episode_videos(run)} for side, run in runs.items()
    }
    lists = {kind: result.get(kind) or [] for kind in LISTS}
    listed = sorted((pair for own in lists.values() for pair in own), key=lambda pair: bool(pair["video"]))
    pairs = {pair["episode_b"]: _playable(pair, stored) for pair in listed}  # one may be in two lists
    return {
        "result": dict(result),  # so that a key which an earlier release lacks is undefined
        "links": links,
        "lists": [(kind, LISTS[kind], listed) for kind, listed in lists.items() if listed],
        "chart": changes and charts.histogram(changes["counts"], changes["edges"], "B's return minus A's", "pairs"),
        "data": {
            "identity": (folder / files.COMPARISON).stat().st_mtime,
            "name": folder.resolve().name,
            "served": top is not None,
            "links": links,
            "pairs": pairs,
        },
    }


def _playable(pair: Mapping[str, Any], stored: Mapping[str, Mapping[int, str]]) -> dict[str, object]:
    sides = [
        {
            "side": side,
            "episode": pair[f"episode_{side}"],
            "return": pair[f"return_{side}"],
            "success": pair.get(f"success_{side}"),
            "video": stored.get(side, {}).get(pair[f"episode_{side}"]),
        }
        for side in "ab"
    ]
    return {"case": shortened(pair["case"]), "seed": str(pair["seed"]), "video": pair["video"], "sides": sides}


def _number(value: float | None, form: str = ",.2f") -> str:
    return "-" if value is None else format(value, form if abs(value) < 1e12 else ".3g")


def _last_part(name: object) -> str:
    """Of absolute paths."""
    return shortened(re.sub(r"(^|(?<=, ))/[^,]*/", "", str(name)), 80)


def _env_names(envs: Iterable[str]) -> str:
    return first_few(list(map(_last_part, envs)), ENVS_NAMED)


@functools.cache
def _templates() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(HERE / "templates")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    script = "\n".join((HERE / "scripts" / f"{name}.js").read_text("utf-8") for name in SCRIPTS)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    templates.globals.update(script=Markup(script), digest=digest, style=Markup((HERE / "page.css").read_text("utf-8")))
    templates.filters.update(
        number=_number,
        over_how_many=over_how_many,
        success_words=success_words,
        why_no_estimate=why_no_estimate,
        count=lambda value: _number(value, ",.0f"),
        percent=lambda value: _number(value, ".1%"),
        shortened=lambda text, *most: shortened(str(text), *most),
        last_part=_last_part,
        env_names=_env_names,
        url=lambda path: "./" + quote(str(path), errors="replace"),  # never another site, whatever a folder says
        date=lambda seconds: time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds)),
    )
    return templates


def load_templates() -> None:
    """Compiles those of a run's page, which takes longer than writing one."""
    for name in set(_templates().list_templates()) - {"best.html", "comparison.html", "listing.html", "notebook.html"}:
        _templates().get_template(name)


def _render(template: str, **values: object) -> bytes:
    return _templates().get_template(template).render(values).encode(errors="replace")


def page_of(folder: Path, top: Path | None = None) -> bytes:
    """For a run, a comparison, or a folder that holds some. `top` is the folder that is served, if any."""
    served = top is not None
    in_list = top is not None and top != folder and not files.holds_run(top)
    if files.holds_run(folder):
        return _render("run.html", in_list=in_list, **gather(folder, served, may_leave_folder=folder != top))
    if result := Comparison(files.read_json(folder / files.COMPARISON)):
        return _render("comparison.html", in_list=in_list, words=sentences, **comparison_facts(folder, result, top))
    if best := files.read_json(folder / files.BEST):
        data = {"identity": "best", "served": served}
        return _render("best.html", in_list=in_list, name=folder.resolve().name, data=data, **best)
    data = {"identity": "list", "served": served, "state": "running"}
    return _render("listing.html", in_list=in_list, name=folder.resolve().name, entries=entries_in(folder), data=data)


def run_page(folder: Path) -> tuple[bytes, Summary]:
    """A run's page, and the summary that it shows."""
    facts = gather(folder, served=False)
    return _render("run.html", in_list=False, **facts), facts["summary"]


def write_page(folder: Path) -> None:
    """For a comparison, or for a stored run that has no recorder."""
    page = page_of(folder)
    with files.replacing(folder / files.PAGE, durable=False) as file:
        file.write(page)


def notebook_card(folder: Path) -> str:
    """The figures and the first videos. A notebook cannot reach the folder, so they are embedded, up to a few MB."""
    facts, room, shown = gather(folder, served=True), EMBEDDED_BYTES, []
    videos = [video for each in facts["video_lists"] for video in each["videos"] if "episode" in video]
    for video in videos[:EMBEDDED_VIDEOS]:
        path = folder / video["path"]
        if path.suffix in (".mp4", ".gif") and not path.is_symlink() and (room := room - path.stat().st_size) >= 0:
            shown.append(video | {"data": base64.b64encode(path.read_bytes()).decode()})
    return _render("notebook.html", videos=shown, **facts).decode()
