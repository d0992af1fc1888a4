"""The open requests, as the thread that speaks HTTP sees them."""

import asyncio
import functools
import itertools
from collections.abc import AsyncIterator, Callable
from typing import TypeAlias

from starlette.concurrency import run_in_threadpool
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from tokensampler.server.errors import ApiError, reported
from tokensampler.server.jobs import Cancel, Delta, Event, Job, Progress, Usage
from tokensampler.server.model import stock
from tokensampler.server.model.scheduler import Scheduler
from tokensampler.server.schema.answers import Answer
from tokensampler.server.side import SideTask

CLIENT_LEFT = 499  # nobody receives it, but it shows in the log
_MOST_LINES = 64  # in one write, so that a stream that has fallen behind holds up no other

Events: TypeAlias = "asyncio.Queue[Event]"


class Exchange:
    """Makes each request's job, passes it to the scheduler, and queues the events that follow."""

    def __init__(self, scheduler: Scheduler, most_requests: int) -> None:
        self.fingerprint = stock.system_fingerprint()
        self._ids = itertools.count()
        self._scheduler, self._most_requests = scheduler, most_requests
        self._queues: dict[int, Events] = {}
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

    def open(self) -> tuple[int, Events]:
        """A place among the open requests, which it keeps until it is dropped or has ended."""
        self.check_room()
        events = self._queues[job_id := next(self._ids)] = asyncio.Queue()
        return job_id, events

    async def start(self, job_id: int, make_job: Callable[[int], Job]) -> Job:
        """Make the job and order it. An error in the request's queue stops the making."""
        loop, events = asyncio.get_running_loop(), self._queues[job_id]

        def done(outcome: Job | Exception) -> None:
            event: Event = outcome if isinstance(outcome, Job) else reported(outcome)
            if not self._is_closed:
                loop.call_soon_threadsafe(self._route, [(job_id, event)])

        side = SideTask(functools.partial(make_job, job_id), done)
        try:
            job = await events.get()
        finally:
            side.stop()
        if isinstance(job, ApiError):
            raise job
        assert isinstance(job, Job)
        self._scheduler.order(job)
        return job

    def drop(self, job_id: int) -> None:
        """Stop the job, if it is still going."""
        self._queues.pop(job_id, None)
        self._scheduler.order(Cancel(job_id))

    def _route(self, events: list[tuple[int, Event]]) -> None:
        for job_id, event in events:
            if (queue := self._queues.get(job_id)) is not None:
                queue.put_nowait(event)
                if isinstance(event, Usage | ApiError):
                    del self._queues[job_id]


def _closing() -> ApiError:
    return ApiError(503, "the server is shutting down", code="shutting_down")


class Reply:
    """An ASGI response that works on a request for as long as its client stays."""

    def __init__(self, exchange: Exchange, make_job: Callable[[int], Job]) -> None:
        self._exchange, self._make_job = exchange, make_job

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job_id, events = self._exchange.open()
        watcher = asyncio.create_task(_watch(receive, events))
        try:
            job = await self._exchange.start(job_id, self._make_job)
            answer = Answer(job, self._exchange.fingerprint)
            if not job.body.stream:
                response = Response(await _whole(answer, events), media_type="application/json")
            elif isinstance(first := await events.get(), ApiError):
                raise first
            else:
                headers = {"Cache-Control": "no-cache", "Content-Type": "text/event-stream"}
                response = StreamingResponse(_chunks(job, answer, events), headers=headers)
            await response(scope, receive, send)
        finally:
            watcher.cancel()
            self._exchange.drop(job_id)


async def _watch(receive: Receive, events: Events) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    events.put_nowait(ApiError(CLIENT_LEFT, "the client has left"))


async def _whole(answer: Answer, events: Events) -> str:
    deltas = []
    while not isinstance(event := await events.get(), Usage):
        if isinstance(event, ApiError):
            raise event
        if isinstance(event, Delta):
            deltas.append(event)
    deltas.sort(key=lambda delta: delta.choice)
    if any(delta.entries for delta in deltas):  # log-probabilities can take seconds to encode
        return await run_in_threadpool(answer.json, deltas, event)
    return answer.json(deltas, event)


async def _chunks(job: Job, answer: Answer, events: Events) -> AsyncIterator[str]:
    """Events that are ready go out together."""
    yield "".join(f"data: {chunk}\n\n" for chunk in answer.openings())
    lines: list[str] = []
    while not isinstance(event := await events.get(), Usage | ApiError):
        if isinstance(event, Delta):
            lines.append(f"data: {answer.json([event])}\n\n")
        elif isinstance(event, Progress):
            lines.append(_keep_alive(event))
        if events.empty() or len(lines) >= _MOST_LINES:
            yield "".join(lines)
            lines.clear()
            await asyncio.sleep(0)
    if isinstance(event, ApiError):
        lines.append(f"data: {event.body().decode()}\n\n")
    else:
        if (job.body.stream_options or {}).get("include_usage"):
            lines.append(f"data: {answer.json([], event)}\n\n")
        lines.append("data: [DONE]\n\n")
    yield "".join(lines)


def _keep_alive(progress: Progress) -> str:
    """A comment, which keeps a client from timing out while a long prompt is read."""
    return f": keepalive {progress.done}/{progress.total}\n\n"
