"""The open requests, as the thread that speaks HTTP sees them."""

import asyncio
import itertools
from collections.abc import AsyncIterator

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from tokensampler.server.answers import Answer
from tokensampler.server.errors import ApiError
from tokensampler.server.jobs import Cancel, Delta, Event, Job, Progress, Usage
from tokensampler.server.scheduler import Scheduler

CLIENT_LEFT = 499  # nobody receives it, but it shows in the log


class Exchange:
    """Passes jobs to the scheduler, and its events to each job's queue."""

    def __init__(self, scheduler: Scheduler, most_requests: int) -> None:
        self.ids = itertools.count()
        self._scheduler, self._most_requests = scheduler, most_requests
        self._queues: dict[int, asyncio.Queue[Event]] = {}
        self._is_closed = False

    def connect(self) -> None:
        loop = asyncio.get_running_loop()
        self._scheduler.deliver = lambda events: loop.call_soon_threadsafe(self._route, events)

    def close(self) -> None:
        self._is_closed = True
        self._scheduler.deliver = lambda events: None
        self._route([(job_id, _closing()) for job_id in self._queues])

    def check_room(self) -> None:
        if self._is_closed:
            raise _closing()
        if not self._scheduler.thread.is_alive():
            raise ApiError(503, "the generation thread has ended", code="unavailable")
        if len(self._queues) >= self._most_requests:
            problem = f"the server has {len(self._queues)} open requests, which is its limit"
            raise ApiError(503, f"{problem} (--max-requests)", code="too_many_requests")

    def open(self, job: Job) -> "asyncio.Queue[Event]":
        self.check_room()
        events = self._queues[job.id] = asyncio.Queue()
        self._scheduler.order(job)
        return events

    def drop(self, job: Job) -> None:
        """Stop the job's generation, if it is still going."""
        if self._queues.pop(job.id, None) is not None:
            self._scheduler.order(Cancel(job.id))

    def _route(self, events: list[tuple[int, Event]]) -> None:
        for job_id, event in events:
            if (queue := self._queues.get(job_id)) is not None:
                queue.put_nowait(event)
                if isinstance(event, Usage | ApiError):
                    del self._queues[job_id]


def _closing() -> ApiError:
    return ApiError(503, "the server is shutting down", code="shutting_down")


class Reply:
    """An ASGI response that runs a job for as long as its client stays."""

    def __init__(self, exchange: Exchange, job: Job, answer: Answer) -> None:
        self._exchange, self._job, self._answer = exchange, job, answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        events = self._exchange.open(self._job)
        watcher = asyncio.create_task(self._watch(receive, events))
        try:
            if not self._job.body.stream:
                response = Response(await self._whole(events), media_type="application/json")
            elif isinstance(first := await events.get(), ApiError):
                raise first
            else:
                headers = {"Cache-Control": "no-cache", "Content-Type": "text/event-stream"}
                response = StreamingResponse(self._chunks(events), headers=headers)
            await response(scope, receive, send)
        finally:
            watcher.cancel()
            self._exchange.drop(self._job)

    async def _watch(self, receive: Receive, events: "asyncio.Queue[Event]") -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._exchange.drop(self._job)
        events.put_nowait(ApiError(CLIENT_LEFT, "the client has left"))

    async def _whole(self, events: "asyncio.Queue[Event]") -> str:
        deltas = []
        while not isinstance(event := await events.get(), Usage):
            if isinstance(event, ApiError):
                raise event
            if isinstance(event, Delta):
                deltas.append(event)
        return self._answer.json(sorted(deltas, key=lambda delta: delta.choice), event)

    async def _chunks(self, events: "asyncio.Queue[Event]") -> AsyncIterator[str]:
        """All events that are ready go out in one write."""
        yield "".join(f"data: {chunk}\n\n" for chunk in self._answer.openings())
        lines: list[str] = []
        while not isinstance(event := await events.get(), Usage | ApiError):
            if isinstance(event, Delta):
                lines.append(f"data: {self._answer.json([event])}\n\n")
            elif isinstance(event, Progress):
                lines.append(_keep_alive(event))
            if events.empty():
                yield "".join(lines)
                lines.clear()
        if isinstance(event, ApiError):
            lines.append(f"data: {event.body().decode()}\n\n")
        else:
            if (self._job.body.stream_options or {}).get("include_usage"):
                lines.append(f"data: {self._answer.json([], event)}\n\n")
            lines.append("data: [DONE]\n\n")
        yield "".join(lines)


def _keep_alive(progress: Progress) -> str:
    """A comment, which keeps a client from timing out while a long prompt is read."""
    return f": keepalive {progress.done}/{progress.total}\n\n"
