"""The checks that come before any route: origin, API key and size."""

import argparse
import ipaddress
import secrets
import urllib.parse

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokensampler.server.errors import ApiError

LARGEST_BODIES = 8  # how many bodies of the largest size the open requests may add up to
_SMALL_BODY = 1 << 16  # bytes, up to which a body is let in whatever the others hold


def error_response(error: ApiError, headers: dict[str, str] | None = None) -> Response:
    headers = {"Retry-After": "1"} if error.status == 503 else headers
    return Response(error.body(), error.status, headers, "application/json")


def is_guest(origin: str | None, flags: argparse.Namespace) -> bool:
    """Whether a request is from a web page that neither a key nor --allowed-origins vouches for."""
    if origin is None or flags.api_key is not None or flags.allowed_origins is not None:
        return False
    try:
        host = urllib.parse.urlsplit(origin).hostname or ""
        is_named = host == "localhost" or host.endswith(".localhost")
        return not (is_named or ipaddress.ip_address(host).is_loopback)
    except ValueError:
        return True


class Cors(CORSMiddleware):
    """Starlette serves any origin, and only keeps the answer from the page. This refuses it."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app: ASGIApp = super().__call__
        origin = Headers(scope=scope).get("origin")
        if origin is not None and not self.is_allowed_origin(origin):
            problem = f"the origin {origin!r:.200} is not in --allowed-origins"
            app = error_response(ApiError(403, problem, code="origin_not_allowed"))
        await app(scope, receive, send)

    def preflight_response(self, request_headers: Headers) -> Response:
        """204, as from mlx-lm. A browser goes by the headers."""
        headers = super().preflight_response(request_headers).headers
        return Response(None, 204, {k: v for k, v in headers.items() if "content-" not in k})


class Gate:
    """Answers OPTIONS on any path, and asks for the key on all but /health."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._key = app, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["method"] == "OPTIONS":
            app = Response(None, 204)
        elif self._key is not None and scope["path"] != "/health":
            scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
            matches = secrets.compare_digest(given.strip().encode(), self._key.encode())
            if scheme.lower() != "bearer" or not matches:
                problem = "this server needs its API key, as the header Authorization: Bearer KEY"
                error = ApiError(401, problem, code="invalid_api_key")
                app = error_response(error, {"WWW-Authenticate": "Bearer"})
        await app(scope, receive, send)


class BodyLimit:
    """Starlette's own limit has no sum over requests, and its refusal is not in OpenAI's form."""

    def __init__(self, app: ASGIApp, most_bytes: int) -> None:
        self._app, self._most_bytes = app, most_bytes
        self._held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        declared, size = int(Headers(scope=scope).get("content-length", 0)), 0

        async def counted() -> Message:
            nonlocal size
            self._check(declared)
            message = await receive()
            if added := len(message.get("body", b"")):
                size, self._held = size + added, self._held + added
                self._check(size)
                if size > _SMALL_BODY and self._held > LARGEST_BODIES * self._most_bytes:
                    raise ApiError(503, "the server holds too many large requests")
            return message

        try:
            await self._app(scope, counted, send)
        finally:
            self._held -= size

    def _check(self, size: int) -> None:
        if size > self._most_bytes:
            limit = f"{self._most_bytes:,} bytes (--max-body-size)"
            raise ApiError(413, f"the request's body is over the limit of {limit}")
