"""Who may ask the server, and for which files."""

import hmac
import ipaddress
import os
import secrets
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
        bearer, in_address = request.headers.get("Authorization", ""), is_token(request.query.get("token", ""))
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
