"""Limits on clients that stall. uvicorn times a connection only between two requests."""

import asyncio
import http
from typing import ClassVar

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from tokensampler.server.errors import ApiError

MOST_SENDING = 1024  # connections that have yet to send a whole request
PROGRESS = 1 << 16  # bytes of a request that earn it another timeout
READING_TIMEOUTS = 6  # how many timeouts a client may go without reading its answer


class Connection(H11Protocol):
    """The timeout is the configuration's `timeout_keep_alive`."""

    _sending: ClassVar[dict["Connection", asyncio.TimerHandle]] = {}  # the longest wait first
    _received = 0
    _blocked: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_waiting()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        if self._blocked is not None:
            self._blocked.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._received += len(data)
        if self.conn.their_state in (h11.IDLE, h11.SEND_BODY):
            if self not in self._sending or self._received >= PROGRESS:
                self._start_waiting()
            return
        self._stop_waiting()
        # uvicorn stops reading at bytes that follow a request, and so would miss the client leave.
        if len(self.conn.trailing_data[0]) < PROGRESS:
            self.flow.resume_reading()
        else:
            self.transport.abort()

    def pause_writing(self) -> None:
        super().pause_writing()
        seconds = READING_TIMEOUTS * self.timeout_keep_alive
        self._blocked = self.loop.call_later(seconds, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._blocked is not None:
            self._blocked.cancel()

    def send_400_response(self, msg: str) -> None:
        self._refuse(400, "the request is not valid HTTP, or its headers are too long")

    def _start_waiting(self) -> None:
        self._stop_waiting()
        if len(self._sending) >= MOST_SENDING:
            next(iter(self._sending))._refuse(503, "too many connections have sent no request")
        problem = f"the request stalled for {self.timeout_keep_alive:g} seconds (--idle-timeout)"
        timer = self.loop.call_later(self.timeout_keep_alive, self._refuse, 408, problem)
        self._sending[self], self._received = timer, 0

    def _stop_waiting(self) -> None:
        if (timer := self._sending.pop(self, None)) is not None:
            timer.cancel()

    def _refuse(self, status: int, problem: str) -> None:
        self._stop_waiting()
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            body = ApiError(status, problem).body()
            head = (
                f"HTTP/1.1 {status} {http.HTTPStatus(status).phrase}\r\nconnection: close\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
        self.transport.close()
