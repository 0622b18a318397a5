"""`rollcast view`. Pages are always made here, from a folder's data, and episodes are rendered on request."""

import asyncio
import contextlib
import errno
import hmac
import html
import ipaddress
import itertools
import logging
import os
import re
import secrets
import socket
import sys
import tempfile
import webbrowser
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlencode, urlsplit

import numpy as np
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from rollcast.data.entries import Row
from rollcast.errors import InputError, RollcastError, RunError, UntrustedError, brief
from rollcast.policies.remote.protocol import KEY_VARIABLE, is_loopback
from rollcast.recording import run_folder as files
from rollcast.recording.downloads import local_folder
from rollcast.recording.ledger import reading
from rollcast.recording.uploads import INTERVAL
from rollcast.recording.videos import episode_videos
from rollcast.report import charts
from rollcast.report.command import flags_for
from rollcast.report.facts import find_episodes
from rollcast.report.pages import compared_runs, entries_in, page_of
from rollcast.runtime.store import is_url
from rollcast.runtime.tasks import cancel
from rollcast.tools.stored import Run

T = TypeVar("T")
COOKIE = "rollcast-token"
HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Frame-Options": "DENY",
    "Cache-Control": "no-cache",
}
MOST_REWARDS = 100_000  # for the player's readout
MOST_WAITING, MOST_KEPT, LONGEST_SECONDS = 4, 32, 900
Key = tuple[Path, int, float]  # the run, the episode, and when it was played
log = logging.getLogger("rollcast")
USUAL_PORT = 8765
SHOWN = {".mp4": "video/mp4", ".gif": "image/gif", ".png": "image/png"}  # any other file is only downloaded
READ = (
    files.DESCRIPTION,
    files.LEDGER,
    files.SUMMARY,
    files.STATUS,
    files.COMPARISON,
    files.BEST,
    files.VERIFICATION,
    files.STAGES,
)
UNTRUSTED = (
    "Rendering this episode would run code or open files that the run folder names, and you have not made or trusted "
    "it. If you trust whoever made it, start `rollcast view` with --trust-code."
)


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def tokens_for(host: str) -> list[str]:
    """A new one, since even loopback is open to every user of the machine; and then the user's own, if there is one."""
    if not ((own := os.environ.get(KEY_VARIABLE)) or is_loopback(host)):
        raise InputError(
            f"Listening on {host} needs a token: set {KEY_VARIABLE} to a long random text. "
            "Or stay on loopback, and use a tunnel: ssh -L 8765:localhost:8765."
        )
    return [secrets.token_urlsafe(24), *filter(None, [own])]


def query_without_token(request: web.Request) -> str:
    """For a redirect, which must keep the view that the address names."""
    query = urlencode([(name, value) for name, value in request.query.items() if name != "token"])
    return f"?{query}" if query else ""


def guard(host: str, tokens: list[str]) -> Middleware:
    """A page of another site may send requests here, also under a name of its own that resolves to this machine."""
    names = {host.lower(), socket.gethostname().lower()}

    def known(request: web.Request) -> bool:
        try:
            name = urlsplit(f"//{request.headers.get('Host', '')}").hostname or ""
        except ValueError:
            return False
        return is_loopback(name) or bool(not is_loopback(host) and (name in names or _address(name)))

    def is_token(given: str) -> bool:
        return any(hmac.compare_digest(*(text.encode(errors="replace") for text in (given, each))) for each in tokens)

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not known(request):
            raise web.HTTPForbidden(
                text="This server does not go by that name. Use its address, or give the name as --host."
            )
        own = [f"{scheme}://{request.headers['Host']}" for scheme in ("http", "https")]
        foreign = request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")
        if request.headers.get("Origin", own[0]) not in own or (
            foreign and request.headers.get("Sec-Fetch-Mode") != "navigate"
        ):
            raise web.HTTPForbidden(text="Requests from other sites are refused.")
        cookie = f"{COOKIE}-{request.url.port}"  # a browser shares cookies between the ports of a host
        bearer = request.headers.get("Authorization", "")
        in_address = is_token(request.query.get("token", ""))
        if not (in_address or is_token(request.cookies.get(cookie, "")) or is_token(bearer.removeprefix("Bearer "))):
            raise web.HTTPUnauthorized(text="Open the whole address that `rollcast view` printed, with its ?token=...")
        if in_address and "text/html" in request.headers.get("Accept", ""):  # so that it leaves the address bar
            moved = web.HTTPFound(f"./{request.rel_url.raw_name}{query_without_token(request)}")
            moved.set_cookie(cookie, tokens[0], httponly=True, samesite="Lax")
            raise moved
        response = await handler(request)
        response.headers.update(HEADERS)
        if in_address:
            response.set_cookie(cookie, tokens[0], httponly=True, samesite="Lax")
        return response

    return check


def inside(top: Path, path: str | Path) -> Path:
    """The real place of something under the top folder. A link that leads out of it is not followed."""
    try:
        found = (top / path).resolve(strict=True)
        if not any(part.startswith(".") for part in found.relative_to(top).parts):
            return found
    except (OSError, ValueError, RuntimeError):
        pass
    raise web.HTTPNotFound(text="There is no such file.")


class BusyError(RunError):
    """Too many episodes are waiting to be rendered."""


class Renderer:
    """Renders one episode at a time, into a scratch folder and never into the run's.

    A request beyond MOST_WAITING is refused. A video that no request waits for any more is cancelled.
    """

    def __init__(self, opening: Mapping[str, Any]) -> None:
        """`opening` are keywords of `rollcast.open`."""
        self._flags = [word for name, value in opening.items() for word in flags_for(name, value)]
        self._scratch = tempfile.TemporaryDirectory(prefix="rollcast-view-")
        self._turn, self._numbers = asyncio.Lock(), itertools.count()
        self._rendered: dict[Key, Path] = {}  # oldest first
        self._jobs: dict[Key, asyncio.Task[Path]] = {}  # those that a request waits for
        self._waiting: Counter[Key] = Counter()
        self._tasks: set[asyncio.Task[Path]] = set()  # also those that were given up, until their processes end

    @property
    def folder(self) -> Path:
        return Path(self._scratch.name).resolve()

    async def render(self, run: Path, episode: int, played: float) -> Path:
        """`played` tells apart the episodes of two runs that had the same folder in turn."""
        key = run, episode, played
        if key in self._rendered:
            return self._rendered[key]
        if key not in self._jobs:
            if len(self._jobs) >= MOST_WAITING:
                raise BusyError(f"{MOST_WAITING} episodes are being rendered already. Try again in a moment.")
            self._jobs[key] = task = asyncio.create_task(self._render(key))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._waiting[key] += 1
        try:
            return await asyncio.shield(self._jobs[key])
        finally:
            self._waiting[key] -= 1
            if not self._waiting[key]:
                del self._waiting[key]
                self._jobs.pop(key).cancel()

    async def _render(self, key: Key) -> Path:
        out = self.folder / f"{next(self._numbers)}.mp4"
        async with self._turn:
            await self._replay(str(key[0]), str(key[1]), f"--out={out}", *self._flags)
        self._rendered[key] = out
        for old in list(self._rendered)[:-MOST_KEPT]:
            self._rendered.pop(old).unlink()
        return out

    async def _replay(self, *arguments: str) -> None:
        # -P keeps the working folder, which may be the sent one, off the import path.
        command = (sys.executable, "-P", "-m", "rollcast", "replay", *arguments)
        pipes = asyncio.subprocess
        process = await asyncio.create_subprocess_exec(*command, stdout=pipes.DEVNULL, stderr=pipes.PIPE)
        try:
            _, told = await asyncio.wait_for(process.communicate(), LONGEST_SECONDS)
        except TimeoutError:
            raise RunError(
                f"Rendering took over {LONGEST_SECONDS} s. Use `rollcast replay` for this episode."
            ) from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
        if process.returncode:
            reason = ("\n" + told.decode(errors="replace")).rpartition("\nError: ")[2][-2000:].strip()
            raise RunError(reason or f"The simulator ended its process, with status {process.returncode}.")

    async def close(self) -> None:
        await cancel(self._tasks)
        self._scratch.cleanup()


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

    async def _read(self, function: Callable[..., T], *args: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._readers, function, *args)

    async def _page(self, request: web.Request) -> web.Response:
        top, folder = self._folder(request)
        if not _has_page(folder) and any(_has_page(each) for each in folder.parents if each.is_relative_to(top)):
            raise web.HTTPNotFound(text="This folder has no page.")
        return web.Response(body=await self._read(page_of, folder, top), content_type="text/html", charset="utf-8")

    async def _episodes(self, request: web.Request) -> web.Response:
        top, folder = self._folder(request)
        return web.json_response(await self._read(find_episodes, folder, request.query, folder != top))

    async def _render(self, request: web.Request) -> web.Response:
        """Why an episode has no video is part of the answer: its rewards may still be shown."""
        top, folder = self._folder(request)
        run = Run(folder, **self._opening)
        episode = int(request.match_info["episode"])
        row, shown = await self._read(self._look_up, top, run, episode)
        if not (shown["video"] or shown["problem"]):
            try:
                shown["video"] = f"-/rendered/{(await self._renderer.render(run.folder, episode, row['time'])).name}"
            except BusyError as error:
                raise web.HTTPTooManyRequests(text=str(error)) from None
            except RollcastError as error:
                shown["problem"] = str(error)
        return web.json_response(shown)

    def _look_up(self, top: Path, run: Run, episode: int) -> tuple[Row, dict[str, object]]:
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
            "length": row["length"],
            "rewards": job.trace.rewards[:MOST_REWARDS].tolist() if job else [],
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
    return files.holds_run(folder) or any((folder / name).is_file() for name in (files.COMPARISON, files.BEST))


def _top(folder: Path) -> Path:
    top = Path(os.path.expanduser(folder)).resolve()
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


async def _keep_copy_current(url: str) -> None:
    while True:
        await asyncio.sleep(INTERVAL)
        with contextlib.suppress(InputError):  # the page says when the run last gave a sign
            await asyncio.to_thread(local_folder, url)


async def view(folder: str, host: str, port: int | None, show: bool, opening: Mapping[str, Any]) -> None:
    async with serving(local_folder(folder), host, port, opening) as address:
        print(address, flush=True)
        log.info("Ctrl-C stops it.")
        # Other users can read a browser's command line, so it gets a private file that leads on.
        with tempfile.NamedTemporaryFile("w", prefix="rollcast-view-", suffix=".html") as page:
            if show:
                print(f'<meta http-equiv="refresh" content="0;url={html.escape(address)}">', file=page, flush=True)
                await asyncio.to_thread(webbrowser.open, Path(page.name).as_uri())
            await (_keep_copy_current(folder) if is_url(folder) else asyncio.Event().wait())
