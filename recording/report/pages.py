"""Whole pages, each one file with its style and its script. Every value is escaped."""

import base64
import functools
import hashlib
import os
import re
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from rollcast.core.errors import RollcastError
from rollcast.recording import run_folder as files
from rollcast.recording.headline import headline
from rollcast.recording.report import charts, comparison
from rollcast.recording.report.facts import gather, state_of
from rollcast.recording.report.table import shortened

HERE = Path(__file__).parent
DEEPEST, MOST_LISTED, EMBEDDED_BYTES = 4, 1000, 3 * 2**20


def _number(value: float | None, form: str = ",.2f") -> str:
    return "-" if value is None else format(value, form if abs(value) < 1e12 else ".3g")


@functools.cache
def _templates() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(HERE)
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    script = (HERE / "page.js").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    templates.globals.update(script=Markup(script), digest=digest, style=Markup((HERE / "page.css").read_text("utf-8")))
    templates.filters.update(
        number=_number,
        count=lambda value: _number(value, ",.0f"),
        percent=lambda value: _number(value, ".1%"),
        shortened=lambda text, *most: shortened(str(text), *most),
        last_part=lambda name: shortened(re.sub(r"(^|(?<=, ))/[^,]*/", "", str(name)), 80),  # of absolute paths
        url=lambda path: "./" + quote(str(path), errors="replace"),  # never another site, whatever a folder says
        date=lambda seconds: time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds)),
    )
    return templates


def load_templates() -> None:
    """Compiles those of a run's page, which takes longer than writing one."""
    for name in ("run.html", "base.html", "parts.html", "causes.html"):
        _templates().get_template(name)


def _render(template: str, **values: Any) -> bytes:
    return _templates().get_template(template).render(values).encode(errors="replace")


def page_of(folder: Path, served: bool = False, nested: bool = False) -> bytes:
    """For a run, a comparison, or a folder that holds some. `nested` adds a link to the top."""
    if files.holds_run(folder):
        return _render("run.html", nested=nested, **gather(folder, served))
    if result := files.read_json(folder / files.COMPARISON):
        changes = result.get("changes")
        chart = changes and charts.histogram(changes["counts"], changes["edges"], "B's return minus A's", "pairs")
        return _render("comparison.html", nested=nested, result=result, words=comparison, chart=chart, data={})
    data = {"served": served, "state": "running"}
    return _render("listing.html", nested=nested, name=folder.resolve().name, entries=entries_in(folder), data=data)


def write_page(folder: Path) -> None:
    page = page_of(folder)
    with files.replacing(folder / files.PAGE, durable=False) as file:
        file.write(page)


def notebook_card(folder: Path) -> str:
    """The figures and the first videos. A notebook cannot reach the folder, so they are embedded, up to a few MB."""
    facts, room, shown = gather(folder, served=True), EMBEDDED_BYTES, []
    for video in [video for subfolder in facts["subfolders"] for video in subfolder["videos"] if "episode" in video][
        :6
    ]:
        path = folder / video["path"]
        if path.suffix in (".mp4", ".gif") and not path.is_symlink() and (room := room - path.stat().st_size) >= 0:
            shown.append(video | {"data": base64.b64encode(path.read_bytes()).decode()})
    return _render("notebook.html", videos=shown, **facts).decode()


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
            return {"state": "comparison", "env": f"{result['a']} and {result['b']}", "started": started}
        description = files.read_description(folder)
        summary, status = files.read_json(folder / files.SUMMARY), files.read_json(folder / files.STATUS)
        numbers = {
            "episodes": (summary or status).get("episodes"),
            "mean": summary["return"]["mean"] if summary else status.get("mean_return"),
            "success_rate": summary.get("success_rate"),
        }
        if summary and headline(summary):  # its own estimates pool different policies
            last = (summary.get("evaluations") or [{}])[-1]
            numbers |= {name: last.get(name) for name in ("mean", "success_rate")}
        entry = {"env": description["env"], "policy": description["policy"], "started": float(description["started"])}
        entry |= {name: float(value) for name, value in numbers.items() if value is not None}
        return entry | {"state": state_of(summary, status)}
    except (RollcastError, OSError, LookupError, TypeError, ValueError):
        return {"state": "unreadable", "started": 0}
