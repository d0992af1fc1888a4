"""The generation thread. It takes new orders between any two steps, and no request can end it."""

import argparse
import contextlib
import gc
import logging
import queue
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future

import mlx.core as mx

from tokensampler.server.errors import ApiError, as_api_error, reported
from tokensampler.server.jobs import Accepted, Cancel, Event, Job, Order, Prepared, Stop
from tokensampler.server.model import ranks, stock, tokenizing
from tokensampler.server.model.alone import Alone
from tokensampler.server.model.batch import Batched
from tokensampler.server.model.cache import PromptCache
from tokensampler.server.model.models import Loaded, ModelKey, loading, own_key
from tokensampler.server.model.task import Task
from tokensampler.server.side import SideTask, Turns

_IDLE_WAIT = 0.1  # seconds
# A tokenizer takes over 100 times a text's size in memory, so a job of at least this many bytes
# takes turns, but only with those of its own class.
_TURNS = {1 << 20: Turns(2), 1 << 14: Turns(8)}

log = logging.getLogger(__name__)


class Scheduler:
    """A job waits for its model, is prepared as a side task, waits for its turn, and runs.

    In both waits, one that cannot join the batch holds back those behind it until the batch ends.
    Other threads use `order`, `problem`, `takes_images` and `thread`.
    """

    def __init__(self, flags: argparse.Namespace) -> None:
        self.started: Future[None] = Future()  # done once the flags' model has loaded
        self.deliver: Callable[[list[tuple[int, Event]]], object] = lambda events: None
        self.thread = threading.Thread(target=self._run, name="generation", daemon=True)
        self._flags = flags
        self._orders: queue.SimpleQueue[Order] = queue.SimpleQueue()
        self._events: list[tuple[int, Event]] = []
        self._last_step = time.monotonic()

        tokenizing.install()
        self._provider = stock.make_provider(flags)
        self._cache = PromptCache(flags.prompt_cache_size, flags.prompt_cache_bytes)
        self._model: Loaded | None = None
        self._waiting: dict[int, Job] = {}
        self._preparing: dict[int, tuple[SideTask, Future[Task | ApiError]]] = {}
        self._ready: dict[int, Task] = {}
        self._tasks: dict[int, Task] = {}
        self._batch: Batched | None = None
        self._alone: Generator[None, None, None] | None = None

    def order(self, order: Order) -> None:
        self._orders.put(order)

    def problem(self) -> str | None:
        """Why no request would be served now, if that is so."""
        if not self.thread.is_alive():
            return "the generation thread has ended"
        if (seconds := time.monotonic() - self._last_step) > self._flags.stuck_after:
            return f"generation has made no step for {seconds:.0f} seconds"
        return None

    def takes_images(self, key: ModelKey) -> bool | None:
        """None unless that model is loaded."""
        model = self._model
        return model.takes_images if model and model.key == key else None

    def _run(self) -> None:
        """Even the first model is loaded here, since MLX ties a model to its thread."""
        try:
            try:
                if self._flags.model is not None:
                    self._load(own_key(self._flags), may_ask_hub=True)
            except Exception as error:
                self.started.set_exception(error)
                return
            self._last_step = time.monotonic()
            self.started.set_result(None)
            while self._take_orders():
                self._work()
        except Exception as error:
            log.exception("The generation thread has ended")
            ids = [*self._waiting, *self._preparing, *self._ready, *self._tasks]
            self.deliver([(id_, as_api_error(error)) for id_ in ids])
        finally:
            for id_ in [*self._preparing, *self._ready]:
                self._cancel(id_)
            # Left to the thread's own end, MLX's clean-up races with Python's exit, and aborts.
            self._drop_work()
            self._model, self._cache = None, PromptCache(0, None)
            self._provider.reset()
            gc.collect()
            mx.clear_streams()

    def _take_orders(self) -> bool:
        orders = []
        try:
            if ranks.rank() == 0 and not (self._tasks or self._ready or self._may_load()):
                orders.append(self._orders.get(timeout=_IDLE_WAIT))
            while ranks.rank() == 0:
                orders.append(self._orders.get_nowait())
        except queue.Empty:
            pass
        for order in ranks.shared(orders):
            if isinstance(order, Stop):
                return False
            if isinstance(order, Job):
                self._waiting[order.id] = order
            elif isinstance(order, Cancel):
                self._cancel(order.id)
            elif order.id in self._preparing:
                self._take_prepared(order)
        return True

    def _may_load(self) -> bool:
        return bool(self._waiting) and not (self._preparing or self._ready or self._tasks)

    def _cancel(self, job_id: int) -> None:
        self._waiting.pop(job_id, None)
        self._ready.pop(job_id, None)
        if job_id in self._preparing:
            self._preparing.pop(job_id)[0].stop()
        if (task := self._tasks.get(job_id)) and not task.is_over:
            log.info("A client has left, so its request is dropped")
            task.is_over = True

    def _work(self) -> None:
        try:
            self._forget_ended()
            self._prepare_waiting()
            self._start_ready()
            self._flush()
            if self._alone is not None:
                next(self._alone, None)
            elif self._batch is not None:
                self._batch.step(expects_more=bool(self._preparing))
        except Exception as error:
            if not isinstance(error, ApiError):
                log.exception("Generation failed, and starts over without the running requests")
            for task in self._tasks.values():
                task.fail(error)
            self._drop_work()
        self._flush()

    def _forget_ended(self) -> None:
        self._tasks = {id_: task for id_, task in self._tasks.items() if not task.is_over}
        if not self._tasks:
            self._drop_work()

    def _prepare_waiting(self) -> None:
        for job in list(self._waiting.values()):
            is_loaded = self._model is not None and self._model.key == job.key
            if not (is_loaded or self._may_load()):
                return
            del self._waiting[job.id]
            try:
                with loading(job.key, job.body):
                    model = self._model if self._model and is_loaded else self._load(job.key)
                self._prepare(job, model)
            except Exception as error:
                self._send(job.id, reported(error))

    def _prepare(self, job: Job, model: Loaded) -> None:
        """Every rank makes its own task, and all take it up at the step at which rank 0 says so."""
        made: Future[Task | ApiError] = Future()
        is_leader = ranks.rank() == 0

        def make() -> Task:
            turns = next((each for size, each in _TURNS.items() if job.size >= size), None)
            with turns.taken() if turns else contextlib.nullcontext():
                return Task(job, model, self._send)

        def done(outcome: Task | Exception) -> None:
            made.set_result(result := outcome if isinstance(outcome, Task) else reported(outcome))
            if is_leader:
                self.order(Prepared(job.id, None if isinstance(result, Task) else result))

        self._preparing[job.id] = SideTask(make, done), made

    def _take_prepared(self, order: Prepared) -> None:
        side, made = self._preparing.pop(order.id)
        outcome = order.error or made.result()
        side.stop()
        if isinstance(outcome, Task):
            self._ready[order.id] = outcome
        else:
            self._send(order.id, outcome)

    def _start_ready(self) -> None:
        for task in list(self._ready.values()):
            assert self._model is not None  # it stays for as long as any task does
            batches = self._model.batches and not task.prompts[0].images
            if self._tasks and not (batches and self._batch is not None):
                return
            self._tasks[task.id] = self._ready.pop(task.id)
            self._send(task.id, Accepted())
            if batches:
                if self._batch is None:
                    self._batch = Batched(self._model, self._cache)
                self._batch.add(task)
            else:
                self._alone = Alone(task, self._model, self._cache).steps()

    def _load(self, key: ModelKey, *, may_ask_hub: bool = False) -> Loaded:
        self._model = None  # two models are never in memory together
        self._model = Loaded(self._provider, key, self._flags, may_ask_hub=may_ask_hub)
        return self._model

    def _send(self, job_id: int, event: Event) -> None:
        self._events.append((job_id, event))

    def _flush(self) -> None:
        self._last_step = time.monotonic()
        if self._events:
            events, self._events = self._events, []
            self.deliver(events)

    def _drop_work(self) -> None:
        if self._batch is not None:
            self._batch.close()
        if self._alone is not None:
            self._alone.close()
        self._batch = self._alone = None
        self._tasks = {}
