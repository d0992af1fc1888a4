"""The generation thread. It takes new orders between any two steps, and no request can end it."""

import argparse
import gc
import logging
import queue
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future

import mlx.core as mx

from tokensampler.server import ranks, stock
from tokensampler.server.alone import Alone
from tokensampler.server.batch import Batched
from tokensampler.server.bodies import ChatBody
from tokensampler.server.cache import PromptCache
from tokensampler.server.errors import ApiError, as_api_error
from tokensampler.server.fields import FieldError
from tokensampler.server.jobs import Cancel, Event, Job, Order, Stop
from tokensampler.server.models import Loaded, ModelKey, not_found, own_key
from tokensampler.server.task import Task

_IDLE_WAIT = 0.1  # seconds

log = logging.getLogger(__name__)


class Scheduler:
    """Serves jobs in order. One that cannot join the batch waits until the batch has ended.

    Other threads use `order`, `problem`, `takes_no_images` and `thread`.
    """

    def __init__(self, flags: argparse.Namespace) -> None:
        self.started: Future[None] = Future()  # done once the flags' model has loaded
        self.deliver: Callable[[list[tuple[int, Event]]], object] = lambda events: None
        self.thread = threading.Thread(target=self._run, name="generation", daemon=True)
        self._flags = flags
        self._orders: queue.SimpleQueue[Order] = queue.SimpleQueue()
        self._events: list[tuple[int, Event]] = []
        self._last_step = time.monotonic()
        self._text_only: ModelKey | None = None

        self._provider = stock.make_provider(flags)
        self._cache = PromptCache(flags.prompt_cache_size, flags.prompt_cache_bytes)
        self._model: Loaded | None = None
        self._waiting: dict[int, Job] = {}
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

    def takes_no_images(self, key: ModelKey) -> bool:
        """True only if that model is loaded, and so known not to."""
        return key == self._text_only

    def _run(self) -> None:
        try:
            try:
                if self._flags.model is not None:
                    self._load(own_key(self._flags))  # here, since MLX ties a model to its thread
            except Exception as error:
                self.started.set_exception(error)
                return
            self._last_step = time.monotonic()
            self.started.set_result(None)
            while self._take_orders():
                self._work()
        except Exception as error:
            log.exception("The generation thread has ended")
            self.deliver([(id_, as_api_error(error)) for id_ in [*self._waiting, *self._tasks]])
        finally:
            # Left to the thread's own end, MLX's clean-up races with Python's exit, and aborts.
            self._drop_work()
            self._model, self._cache = None, PromptCache(0, None)
            self._provider.reset()
            gc.collect()
            mx.clear_streams()

    def _take_orders(self) -> bool:
        orders = []
        try:
            if ranks.rank() == 0 and not (self._tasks or self._waiting):
                orders.append(self._orders.get(timeout=_IDLE_WAIT))
            while ranks.rank() == 0:
                orders.append(self._orders.get_nowait())
        except queue.Empty:
            pass
        for order in ranks.shared(orders):
            if isinstance(order, Stop):
                return False
            if not isinstance(order, Cancel):
                self._waiting[order.id] = order
            elif task := self._tasks.get(order.id):
                log.info("A client has left, so its request is dropped")
                task.is_over = True
            else:
                self._waiting.pop(order.id, None)
        return True

    def _work(self) -> None:
        try:
            self._forget_ended()
            for job in list(self._waiting.values()):
                if not self._admit(job):
                    break
            self._flush()
            if self._alone is not None:
                next(self._alone, None)
            elif self._batch is not None:
                self._batch.step()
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

    def _admit(self, job: Job) -> bool:
        """Start the job or refuse it. False means that it must wait."""
        has_images = isinstance(job.body, ChatBody) and bool(job.body.images())
        is_loaded = self._model is not None and self._model.key == job.key
        if self._tasks and (self._batch is None or has_images or not is_loaded):
            return False
        del self._waiting[job.id]
        try:
            model = self._model if self._model and is_loaded else self._load_for(job)
            task = self._tasks[job.id] = Task(job, model, self._send)
        except Exception as error:
            if not isinstance(error, ApiError | FieldError):
                log.exception("A request failed")
            self._send(job.id, as_api_error(error))
            return True
        if has_images or not model.batches:
            self._alone = Alone(task, model, self._cache).steps()
        else:
            self._batch = Batched(model, self._cache) if self._batch is None else self._batch
            self._batch.add(task)
        return True

    def _load(self, key: ModelKey) -> Loaded:
        self._model = self._text_only = None  # so that two models are never in memory together
        self._model = Loaded(self._provider, key, self._flags)
        self._text_only = key if self._provider.processor is None else None
        return self._model

    def _load_for(self, job: Job) -> Loaded:
        try:
            return self._load(job.key)
        except Exception as error:  # loaders raise all kinds of exception
            reason = f"{type(error).__name__}: {error!s:.1000}"
            if job.body.adapters:
                raise job.body.error("adapters", f"or the model do not load ({reason})") from None
            raise not_found(f"cannot load the model {job.key.model!r:.200} ({reason})") from None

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
