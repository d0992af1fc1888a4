"""The routes."""

import argparse
import logging
import time
from typing import TypeVar

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tokensampler.server import models, stock
from tokensampler.server.answers import Answer
from tokensampler.server.bodies import Body, ChatBody, CompletionBody, parse_json
from tokensampler.server.errors import ApiError, as_api_error
from tokensampler.server.exchange import CLIENT_LEFT, Exchange, Reply
from tokensampler.server.fields import FieldError
from tokensampler.server.images import inline_images
from tokensampler.server.jobs import Job
from tokensampler.server.middleware import BodyLimit, Cors, Gate, error_response
from tokensampler.server.openapi import openapi_page
from tokensampler.server.sampling import chosen_seed
from tokensampler.server.scheduler import Scheduler

_LARGE_BODY = 1 << 18  # bytes, from which checking a body would hold up other clients
# Not variables of a template, but ways to replace it or to make a prompt of any length.
_TOKENIZER_OPTIONS = {"chat_template", "padding", "max_length", "tokenizer_kwargs"}
_B = TypeVar("_B", bound=Body)

log = logging.getLogger(__name__)


def make_app(flags: argparse.Namespace, scheduler: Scheduler, exchange: Exchange) -> Starlette:
    routes = _Routes(flags, scheduler, exchange)
    origins = flags.allowed_origins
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
        self._fingerprint, self._created = stock.system_fingerprint(), int(time.time())

    async def chat(self, request: Request) -> Reply:
        body = await self._read(request, ChatBody)
        key = models.key_for(body, self._flags)
        if self._flags.only_model and (set(body.chat_template_kwargs or ()) & _TOKENIZER_OPTIONS):
            problem = f"cannot hold any of {sorted(_TOKENIZER_OPTIONS)} under --only-model"
            raise body.error("chat_template_kwargs", problem)
        if body.images():
            if self._scheduler.takes_no_images(key):
                raise body.error("messages", "hold an image, but the model takes only text")
            await run_in_threadpool(inline_images, body, self._flags.max_body_size)
        return self._reply(body, key)

    async def complete(self, request: Request) -> Reply:
        body = await self._read(request, CompletionBody)
        return self._reply(body, models.key_for(body, self._flags))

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

    def _reply(self, body: ChatBody | CompletionBody, key: models.ModelKey) -> Reply:
        job = Job(next(self._exchange.ids), key, body, chosen_seed(body))
        return Reply(self._exchange, job, Answer(job, self._fingerprint))

    async def _read(self, request: Request, kind: type[_B]) -> _B:
        self._exchange.check_room()
        data = await request.body()
        if len(data) >= _LARGE_BODY:
            return await run_in_threadpool(lambda: kind.read(parse_json(data)))
        if log.isEnabledFor(logging.DEBUG):
            log.debug("Request: %s", data.decode(errors="replace"))
        return kind.read(parse_json(data))


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        problem = f"{error.detail}: {request.method} {request.scope['path']!r:.200}"
        return error_response(ApiError(error.status_code, problem), dict(error.headers or {}))
    if isinstance(error, ClientDisconnect):
        return error_response(ApiError(CLIENT_LEFT, "the client has left"))
    return error_response(as_api_error(error))
