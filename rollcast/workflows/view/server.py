"""The routes. Pages are always made here, from a folder's data: its own index.html could hold anyone's script."""

import asyncio
import contextlib
import errno
import html
import logging
import re
import tempfile
import webbrowser
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from aiohttp import web
from aiohttp.typedefs import Handler

from rollcast.core.errors import InputError, RollcastError, UntrustedError, brief
from rollcast.recording import run_folder as files
from rollcast.recording.ledger import reading
from rollcast.recording.report import charts
from rollcast.recording.report.comparison_facts import compared_runs
from rollcast.recording.report.groups import own_stages
from rollcast.recording.report.listing import entries_in
from rollcast.recording.report.pages import page_of
from rollcast.recording.report.search import search
from rollcast.recording.video_store import episode_videos
from rollcast.workflows.stored import Run
from rollcast.workflows.view.access import guard, inside, query_without_token, tokens_for
from rollcast.workflows.view.rendering import BusyError, Renderer

log = logging.getLogger("rollcast")
USUAL_PORT = 8765
SHOWN = {".mp4": "video/mp4", ".gif": "image/gif", ".png": "image/png"}  # any other file is only downloaded
READ = (
    files.DESCRIPTION,
    files.LEDGER,
    files.SUMMARY,
    files.STATUS,
    files.COMPARISON,
    files.VERIFICATION,
    files.STAGES,
)
UNTRUSTED = (
    "Rendering this episode would run code or open files that the run folder names, and you have not made or trusted "
    "it. If you trust whoever made it, start `rollcast view` with --trust-code."
)


class Site:
    """The routes of `rollcast view`."""

    def __init__(self, top: Path, renderer: Renderer, readers: Executor, opening: Mapping[str, Any]) -> None:
        self._top, self._renderer, self._readers, self._opening = top, renderer, readers, opening

    def routes(self) -> list[web.RouteDef]:
        folder = "/{folder:(?:.*/)?}"
        return [
            web.get(folder + "-/episodes", self._episodes),
            web.post(folder + r"-/render/{episode:\d{1,18}}", self._render),
            web.get(folder + r"-/rendered/{name:\d+\.mp4}", self._rendered),
            web.get(folder + r"{page:(?:index\.html)?}", self._page),
            web.get("/{path:.+}", self._file),
        ]

    def _find(self, path: str) -> tuple[Path, Path]:
        """The served folder that holds something, and its real place. A comparison's runs are under -/a and -/b."""
        top = self._top
        if within := re.fullmatch(r"((?:.*/)?)-/([ab])/(.*)", path):
            runs = compared_runs(inside(top, within[1] + files.COMPARISON).parent)
            if within[2] not in runs:
                raise web.HTTPNotFound(text="This run is no longer where it was when it was compared.")
            top, path = runs[within[2]], within[3]
        return top, inside(top, path)

    def _folder(self, request: web.Request) -> tuple[Path, Path]:
        top, folder = self._find(request.match_info["folder"])
        for path in (each / name for each in (folder, folder / files.EVALUATION) for name in READ):
            if path.exists():
                inside(top, path)
        return top, folder

    async def _read(self, function: Any, *args: Any) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._readers, function, *args)

    async def _page(self, request: web.Request) -> web.Response:
        top, folder = self._folder(request)
        if not _has_page(folder) and any(_has_page(each) for each in folder.parents if each.is_relative_to(top)):
            raise web.HTTPNotFound(text="This folder has no page.")
        return web.Response(body=await self._read(page_of, folder, top), content_type="text/html", charset="utf-8")

    async def _episodes(self, request: web.Request) -> web.Response:
        def find(top: Path, folder: Path) -> dict[str, Any]:
            with reading(folder) as ledger:
                return search(ledger, request.query, own_stages(folder, may_leave_folder=folder != top))

        return web.json_response(await self._read(find, *self._folder(request)))

    async def _render(self, request: web.Request) -> web.Response:
        """Why an episode has no video is part of the answer: its rewards may still be shown."""
        top, folder = self._folder(request)
        run, episode = Run(folder, **self._opening), int(request.match_info["episode"])
        row, shown = await self._read(self._look_up, top, run, episode)
        if not (shown["video"] or shown["problem"]):
            try:
                shown["video"] = f"-/rendered/{(await self._renderer.render(run.folder, episode, row['time'])).name}"
            except BusyError as error:
                raise web.HTTPTooManyRequests(text=str(error)) from None
            except RollcastError as error:
                shown["problem"] = str(error)
        return web.json_response(shown)

    def _look_up(self, top: Path, run: Run, episode: int) -> tuple[dict[str, Any], dict[str, Any]]:
        row = run.row(episode)
        with reading(run.folder) as ledger:
            job = ledger.replay_job(episode)
            group = job and ledger.groups()[job.group]
        stored = [place.path for place in episode_videos(run.folder) if place.episode == episode]
        for path in stored:
            for each in (run.folder / path, *(run.folder / path).glob("*.png")):
                inside(top, each)
        problem = row["error"]
        try:
            if group and not stored:
                run.check_may_render(group)
        except UntrustedError:
            problem = UNTRUSTED
        return row, {
            "return": row["return"],
            "length": row["length"],
            "curves": "".join(charts.reward_curves(job.trace.rewards.astype(np.float64))) if job else "",
            "video": next((path.as_posix() for path in stored if path.suffix == ".mp4"), None),
            "problem": problem,
        }

    async def _rendered(self, request: web.Request) -> web.FileResponse:
        return _sent(inside(self._renderer.folder, request.match_info["name"]))

    async def _file(self, request: web.Request) -> web.FileResponse:
        top, path = self._find(request.match_info["path"])
        if path.is_dir():
            raise web.HTTPFound(f"./{request.rel_url.raw_name}/{query_without_token(request)}")
        owners = [parent for parent in path.parents if parent.is_relative_to(top)]
        if not (path.is_file() and any(map(_has_page, owners))):  # a folder of runs may hold anything else too
            raise web.HTTPNotFound(text="There is no such file.")
        return _sent(path)


def _has_page(folder: Path) -> bool:
    return files.holds_run(folder) or (folder / files.COMPARISON).is_file()


def _top(folder: Path) -> Path:
    top = folder.expanduser().resolve()
    if files.holds_run(top):
        files.read_description(top)
    elif not (top.is_dir() and (_has_page(top) or entries_in(top) or not any(top.iterdir()))):
        raise InputError(f"{folder} is no run folder, and holds none. Give the folder that --out named, or its parent.")
    return top


def _sent(path: Path) -> web.FileResponse:
    headers = {"Content-Type": SHOWN.get(path.suffix, "application/octet-stream")}
    if path.suffix not in SHOWN:
        headers |= {"Content-Disposition": "attachment", "Content-Security-Policy": "sandbox"}
    return web.FileResponse(path, headers=headers)


@web.middleware
async def _plain_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPException:
        raise
    except InputError as error:
        raise web.HTTPBadRequest(text=str(error)) from None
    except Exception as error:  # a folder may hold anything
        raise web.HTTPInternalServerError(text=f"This folder cannot be shown. Is it damaged? {brief(error)}") from None


@contextlib.asynccontextmanager
async def serving(
    folder: Path, host: str = "127.0.0.1", port: int | None = None, opening: Mapping[str, Any] = {}
) -> AsyncIterator[str]:
    """Gives the address, with its token. With no port, it is the usual one if that is free.

    `opening` are keywords of `rollcast.open`, for the runs whose episodes are rendered.
    """
    top, tokens = _top(folder), tokens_for(host)
    async with contextlib.AsyncExitStack() as stack:
        renderer = Renderer(opening)
        stack.push_async_callback(renderer.close)
        application = web.Application(middlewares=[guard(host, tokens), _plain_errors], client_max_size=1024)
        application.add_routes(Site(top, renderer, stack.enter_context(ThreadPoolExecutor(2)), opening).routes())
        runner = web.AppRunner(
            application,
            handler_cancellation=True,  # a request ends when its browser stops waiting
            access_log=None,
            shutdown_timeout=0.5,
            logger=logging.Logger("quiet", 100),
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        for choice in (USUAL_PORT, 0) if port is None else (port,):
            try:
                await web.TCPSite(runner, host, choice).start()
                break
            except OSError as error:
                if port is not None or error.errno != errno.EADDRINUSE:
                    raise InputError(f"Cannot listen on {host}: {error.strerror}. Change --host or --port.") from None
        yield f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}/?token={tokens[0]}"


async def view(folder: Path, host: str, port: int | None, show: bool, opening: Mapping[str, Any]) -> None:
    async with serving(folder, host, port, opening) as address:
        print(address, flush=True)
        log.info("Ctrl-C stops it.")
        # Other users can read a browser's command line, so it gets a private file that leads on.
        with tempfile.NamedTemporaryFile("w", prefix="rollcast-view-", suffix=".html") as page:
            if show:
                print(f'<meta http-equiv="refresh" content="0;url={html.escape(address)}">', file=page, flush=True)
                await asyncio.to_thread(webbrowser.open, Path(page.name).as_uri())
            await asyncio.Event().wait()
