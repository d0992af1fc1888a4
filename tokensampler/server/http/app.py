"""The routes."""

import argparse
import functools
import time

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tokensampler.server.errors import ApiError, as_api_error
from tokensampler.server.http.exchange import CLIENT_LEFT, Exchange, Reply
from tokensampler.server.http.intake import make_job
from tokensampler.server.http.middleware import BodyLimit, Cors, Gate, error_response, is_guest
from tokensampler.server.model import models
from tokensampler.server.model.scheduler import Scheduler
from tokensampler.server.schema.bodies import ChatBody, CompletionBody
from tokensampler.server.schema.fields import FieldError
from tokensampler.server.schema.openapi import openapi_page


def make_app(flags: argparse.Namespace, scheduler: Scheduler, exchange: Exchange) -> Starlette:
    routes = _Routes(flags, scheduler, exchange)
    origins = flags.allowed_origins or ["*"]
    kinds = ApiError, FieldError, HTTPException, ClientDisconnect, Exception
    app = Starlette(
        routes=[
            Route("/v1/chat/completions", routes.chat, methods=["POST"]),
            Route("/chat/completions", routes.chat, methods=["POST"]),
            Route("/v1/completions", routes.complete, methods=["POST"]),
            Route("/v1/models", routes.list_models),
            Route("/v1/models/{name:path}", routes.list_models),
            Route("/health", routes.health),
            Route("/openapi.json", routes.openapi),
        ],
        middleware=[
            Middleware(Cors, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]),
            Middleware(Gate, api_key=flags.api_key),
            Middleware(BodyLimit, most_bytes=flags.max_body_size),
        ],
        exception_handlers=dict.fromkeys(kinds, _handle_error),
    )
    app.router.redirect_slashes = False
    return app


class _Routes:
    def __init__(self, flags: argparse.Namespace, scheduler: Scheduler, exchange: Exchange) -> None:
        self._flags, self._scheduler, self._exchange = flags, scheduler, exchange
        self._created = int(time.time())

    async def chat(self, request: Request) -> Reply:
        return await self._reply(request, ChatBody)

    async def complete(self, request: Request) -> Reply:
        return await self._reply(request, CompletionBody)

    def list_models(self, request: Request) -> Response:
        names = models.listed_names(self._flags)
        if not (name := request.path_params.get("name")):
            return JSONResponse({"object": "list", "data": list(map(self._describe, names))})
        if name not in names and not (
            self._flags.model and name in (models.DEFAULT, self._flags.model)
        ):
            raise models.not_found(f"there is no model {name!r:.200}")
        # `data` is where mlx-lm's clients look for it.
        return JSONResponse({**self._describe(name), "data": [self._describe(name)]})

    async def health(self, request: Request) -> Response:
        if (problem := self._scheduler.problem()) is None:
            return JSONResponse({"status": "ok"})
        error = ApiError(503, problem, code="unavailable").as_json()
        return JSONResponse({"status": "unavailable", "error": error}, 503)

    def openapi(self, request: Request) -> Response:
        return JSONResponse(openapi_page(needs_key=self._flags.api_key is not None))

    def _describe(self, name: str) -> dict[str, object]:
        return {"id": name, "object": "model", "created": self._created, "owned_by": "local"}

    async def _reply(self, request: Request, kind: type[ChatBody | CompletionBody]) -> Reply:
        self._exchange.check_room()
        flags, data = self._flags, await request.body()
        guest = is_guest(request.headers.get("origin"), flags)
        make = functools.partial(make_job, flags, self._scheduler, kind, data, guest)
        return Reply(self._exchange, make)


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        problem = f"{error.detail}: {request.method} {request.scope['path']!r:.200}"
        return error_response(ApiError(error.status_code, problem), dict(error.headers or {}))
    if isinstance(error, ClientDisconnect):
        return error_response(ApiError(CLIENT_LEFT, "the client has left"))
    return error_response(as_api_error(error))
