"""The server's life: load the model, listen, and end at the first SIGINT or SIGTERM."""

import argparse
import gc
import logging
import os
import socket
import sys
from types import FrameType

import uvicorn
from mlx_lm.utils import maybe_set_recommended_wired_limit

from tokensampler.server import side
from tokensampler.server.errors import StartError
from tokensampler.server.http.app import make_app
from tokensampler.server.http.connections import Connection
from tokensampler.server.http.exchange import Exchange
from tokensampler.server.jobs import Stop
from tokensampler.server.model import ranks
from tokensampler.server.model.models import flag_defaults
from tokensampler.server.model.scheduler import Scheduler
from tokensampler.server.schema.fields import FieldError
from tokensampler.terminal import escape_controls

_GRACE = 2  # seconds to end in, for the connections and then for the generation thread
# The model's thread gives up the GIL in each call of MLX. Beside a busy side task it then waits
# for this many seconds to get it back, and Python's own 5 ms would add up to more than a step.
_SWITCH_INTERVAL = 1e-4

log = logging.getLogger(__name__)


class _EscapingFormatter(logging.Formatter):
    """The log holds request bodies, the model's text and errors that quote either."""

    def format(self, record: logging.LogRecord) -> str:
        return escape_controls(super().format(record))


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, exchange: Exchange) -> None:
        super().__init__(config)
        self._exchange = exchange

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._exchange.connect()
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._exchange.close()
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.should_exit = True  # uvicorn's own would raise the signal again afterwards


def serve(flags: argparse.Namespace) -> None:
    try:
        flag_defaults(flags, {})
    except FieldError as error:
        raise StartError(str(error)) from None
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter("%(asctime)s - %(levelname)s - %(message)s"))
    logging.basicConfig(level=flags.log_level, handlers=[handler])
    maybe_set_recommended_wired_limit()
    sys.setswitchinterval(_SWITCH_INTERVAL)
    gc.freeze()  # a full collection would stop every request while it walks the libraries' objects

    scheduler = Scheduler(flags)
    scheduler.thread.start()
    try:
        if (failure := scheduler.started.exception()) is not None:
            reason = f"{type(failure).__name__}: {failure}"
            raise StartError(f"cannot load the model {flags.model!r} ({reason})") from failure
        if ranks.rank() == 0:
            _listen(flags, scheduler)
        else:
            scheduler.thread.join()
    except StartError:
        scheduler.order(Stop())
        scheduler.thread.join()
        raise
    finally:
        scheduler.order(Stop())
        scheduler.thread.join(_GRACE)
        # A thread that goes on is inside MLX or a tokenizer, where Python's exit would crash.
        if scheduler.thread.is_alive() or not side.have_ended(_GRACE / 2):
            log.warning("Ending in the middle of a step of the model or of a request")
            os._exit(0)


def _listen(flags: argparse.Namespace, scheduler: Scheduler) -> None:
    exchange = Exchange(scheduler, flags.max_requests)
    config = uvicorn.Config(
        make_app(flags, scheduler, exchange),
        http=Connection,
        loop="asyncio",
        ws="none",
        lifespan="off",
        log_config=None,
        proxy_headers=False,
        timeout_keep_alive=flags.idle_timeout,
        timeout_graceful_shutdown=_GRACE,
    )
    with _bound_socket(flags.host, flags.port) as listener:
        if warning := _openness(flags):
            log.warning(warning)
        log.info("Listening on %s port %d", *listener.getsockname()[:2])
        _Server(config, exchange).run([listener])


def _bound_socket(host: str, port: int) -> socket.socket:
    listener = None
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host or None, 0, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        listener = socket.socket(family, kind, protocol)  # with no protocol, asyncio delays writes
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((address[0], port, *address[2:]))
    except (OSError, OverflowError, UnicodeError) as error:
        if listener is not None:
            listener.close()
        raise StartError(f"cannot listen on {host} port {port} ({error})") from error
    return listener


def _openness(flags: argparse.Namespace) -> str | None:
    if flags.api_key is None:
        pages = " or web page" if "*" in (flags.allowed_origins or "*") else ""
        loads = "" if flags.only_model else ", and a program can make it load any model"
        cure = "--api-key" if flags.only_model else "--api-key and --only-model"
        return f"Any program{pages} that reaches this port can use the server{loads}: see {cure}"
    if not flags.only_model:
        return "Any client with the key can make the server load any model: see --only-model"
    return None
