"""From the bytes of a request to a job. It runs as a side task, so it may block."""

import argparse
import functools
import logging
from collections.abc import Callable

from tokensampler.server.errors import ApiError
from tokensampler.server.http.images import as_data_urls
from tokensampler.server.jobs import Job
from tokensampler.server.model import models
from tokensampler.server.model.scheduler import Scheduler
from tokensampler.server.schema.bodies import ChatBody, CompletionBody
from tokensampler.server.schema.sampling import chosen_seed
from tokensampler.server.side import Turns
from tokensampler.server.worker import in_process

# Not variables of a template, but ways to replace it or to make a prompt of any length.
_TOKENIZER_OPTIONS = {"chat_template", "padding", "max_length", "tokenizer_kwargs"}
_LARGE_BODY = 1 << 20  # bytes, from which json would keep the GIL for longer than a step
_large_bodies = Turns(2)

log = logging.getLogger(__name__)


def make_job(
    flags: argparse.Namespace,
    scheduler: Scheduler,
    kind: type[ChatBody | CompletionBody],
    data: bytes,
    is_guest: bool,
    job_id: int,
) -> Job:
    """Each check comes before the work that it could spare. A guest is a page of any origin."""
    body = _read(kind, data)
    if is_guest:
        _check_guest(body, flags)
    key = models.key_for(body, flags)
    is_chat = isinstance(body, ChatBody)
    if flags.only_model and is_chat and _TOKENIZER_OPTIONS & set(body.chat_template_kwargs or ()):
        problem = f"cannot hold any of {sorted(_TOKENIZER_OPTIONS)} under --only-model"
        raise body.error("chat_template_kwargs", problem)

    takes_images = scheduler.takes_images(key)
    if takes_images is None:
        with models.loading(key, body):
            takes_images = models.locate(key)
    if isinstance(body, ChatBody) and body.images():
        if not takes_images:
            raise body.error("messages", "hold an image, but the model takes only text")
        if key.draft is not None:
            raise body.error("messages", "hold images, which cannot be used with a draft model")
        _inline_images(body, flags.max_body_size)
    return Job(job_id, key, body, chosen_seed(body), len(data))


def _read(kind: type[ChatBody | CompletionBody], data: bytes) -> ChatBody | CompletionBody:
    parse: Callable[[bytes], ChatBody | CompletionBody] = kind.parse
    if len(data) >= _LARGE_BODY:
        with _large_bodies.taken():
            return in_process(functools.partial(parse, data))
    if log.isEnabledFor(logging.DEBUG):
        log.debug("Request: %s", data.decode(errors="replace"))
    return parse(data)


def _check_guest(body: ChatBody | CompletionBody, flags: argparse.Namespace) -> None:
    """It looks at no file that the request names, so a refusal tells nothing about those."""
    refused = [
        field
        for field in ("model", "draft_model")
        if not models.is_offered(getattr(body, field), getattr(flags, field), flags)
    ]
    if body.adapters:
        refused.append("adapters")
    if isinstance(body, ChatBody):
        if _TOKENIZER_OPTIONS & set(body.chat_template_kwargs or ()):
            refused.append("chat_template_kwargs")
        if body.linked_images():
            refused.append("messages")
    if refused:
        problem = (
            "a web page may use the models that /v1/models lists, but may name no other model, no "
            "adapter, no template and no image's URL unless its origin is in --allowed-origins"
        )
        raise ApiError(403, f"{refused[0]}: {problem}", param=refused[0], code="origin_not_allowed")


def _inline_images(body: ChatBody, most_bytes: int) -> None:
    if not (linked := body.linked_images()):
        return
    with body.blaming("messages", (Exception,)):  # the socket, TLS and HTTP each have their own
        inlined = as_data_urls([url for _, url in linked], most_bytes)
    for (part, _), url in zip(linked, inlined, strict=True):
        part.clear()
        part.update(type="image_url", image_url={"url": url})
