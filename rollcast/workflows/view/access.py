"""Who may ask the server, and for which files."""

import hmac
import ipaddress
import os
import socket
from pathlib import Path
from urllib.parse import urlencode, urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from rollcast.core.errors import InputError
from rollcast.policies.remote.protocol import KEY_VARIABLE, is_loopback

COOKIE = "rollcast-token"
HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Frame-Options": "DENY",
    "Cache-Control": "no-cache",
}


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def token_for(host: str) -> str | None:
    if is_loopback(host):
        return None
    if not (token := os.environ.get(KEY_VARIABLE)):
        raise InputError(
            f"Listening on {host} needs a token: set {KEY_VARIABLE} to a long random text. "
            "Or stay on loopback, and use a tunnel: ssh -L 8765:localhost:8765."
        )
    return token


def query_without_token(request: web.Request) -> str:
    """For a redirect, which must keep the view that the address names."""
    query = urlencode([(name, value) for name, value in request.query.items() if name != "token"])
    return f"?{query}" if query else ""


def guard(host: str, token: str | None) -> Middleware:
    """A page of another site may send requests here, also under a name of its own that resolves to this machine."""
    names = {host.lower(), socket.gethostname().lower()}

    def known(request: web.Request) -> bool:
        try:
            name = urlsplit(f"//{request.headers.get('Host', '')}").hostname or ""
        except ValueError:
            return False
        return is_loopback(name) or bool(token and (name in names or _address(name)))

    def is_token(given: str) -> bool:
        return hmac.compare_digest(given.encode(errors="replace"), (token or "").encode(errors="replace"))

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
        if token and is_token(request.query.get("token", "")):
            moved = web.HTTPFound(f"./{query_without_token(request)}")  # so that the token leaves the address bar
            moved.set_cookie(COOKIE, token, httponly=True, samesite="Lax")
            raise moved
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if token and not (is_token(request.cookies.get(COOKIE, "")) or is_token(bearer)):
            raise web.HTTPUnauthorized(text=f"Add ?token=... to the address, with the server's {KEY_VARIABLE}.")
        response = await handler(request)
        response.headers.update(HEADERS)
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
