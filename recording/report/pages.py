"""Whole pages, each one file with its style and its script. Every value is escaped."""

import base64
import functools
import hashlib
import re
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from rollcast.recording import run_folder as files
from rollcast.recording.counting import over_how_many
from rollcast.recording.headline import success_words, why_no_estimate
from rollcast.recording.report import comparison
from rollcast.recording.report.comparison_facts import comparison_facts
from rollcast.recording.report.facts import gather
from rollcast.recording.report.listing import entries_in
from rollcast.recording.report.table import shortened

HERE = Path(__file__).parent
SCRIPTS = ("common", "address", "update", "videos", "search", "tables", "player", "page")  # each uses those before
EMBEDDED_VIDEOS, EMBEDDED_BYTES = 6, 3 * 2**20


def _number(value: float | None, form: str = ",.2f") -> str:
    return "-" if value is None else format(value, form if abs(value) < 1e12 else ".3g")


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
        last_part=lambda name: shortened(re.sub(r"(^|(?<=, ))/[^,]*/", "", str(name)), 80),  # of absolute paths
        url=lambda path: "./" + quote(str(path), errors="replace"),  # never another site, whatever a folder says
        date=lambda seconds: time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds)),
    )
    return templates


def load_templates() -> None:
    """Compiles those of a run's page, which takes longer than writing one."""
    for name in set(_templates().list_templates()) - {"comparison.html", "listing.html", "notebook.html"}:
        _templates().get_template(name)


def _render(template: str, **values: Any) -> bytes:
    return _templates().get_template(template).render(values).encode(errors="replace")


def page_of(folder: Path, top: Path | None = None) -> bytes:
    """For a run, a comparison, or a folder that holds some. `top` is the folder that is served, if any."""
    served, in_list = top is not None, top is not None and top != folder and not files.holds_run(top)
    if files.holds_run(folder):
        return _render("run.html", in_list=in_list, **gather(folder, served, may_leave_folder=folder != top))
    if result := files.read_json(folder / files.COMPARISON):
        return _render("comparison.html", in_list=in_list, words=comparison, **comparison_facts(folder, result, top))
    data = {"identity": "list", "served": served, "state": "running"}
    return _render("listing.html", in_list=in_list, name=folder.resolve().name, entries=entries_in(folder), data=data)


def run_page(folder: Path) -> tuple[bytes, dict[str, Any]]:
    """A run's page, and the summary that it shows."""
    facts = gather(folder, served=False)
    return _render("run.html", in_list=False, **facts), dict(facts["summary"])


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
