"""A chat's prompt, with the request's wishes put in the terms that the model's template knows."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

from mlx_lm.tokenizer_utils import TokenizerWrapper
from transformers import tokenization_utils_base
from transformers.utils.chat_template_utils import render_jinja_template

from tokensampler.server.model import ranks, stock
from tokensampler.server.schema.bodies import MOST_PROMPT, ChatBody, Json
from tokensampler.server.side import Turns
from tokensampler.server.worker import LimitError, in_process

SECONDS, MOST_BYTES = 10, 1 << 25  # for a request's own template, besides its messages' bytes
# transformers keeps these in the tokenizer during a call, where other threads would meet them.
_STATEFUL = {"padding", "truncation", "max_length", "tokenizer_kwargs", "sanitize_control_tokens"}
_templates, _copies = Turns(4), Turns(1)


class _OwnTemplate(str):
    """A template that came with a request. It is a program, which may never end."""


def _render(**arguments: Any) -> Any:
    """In place of transformers' function, which alone gets all of a template's variables."""
    if not isinstance(template := arguments.get("chat_template"), _OwnTemplate):
        return render_jinja_template(**arguments)
    work = functools.partial(render_jinja_template, **arguments | {"chat_template": str(template)})
    most_bytes = MOST_BYTES + 8 * len(repr(arguments))
    with _templates.taken():
        # Rank 0 decides for all ranks whether a template is too slow.
        texts, spans = in_process(
            work, seconds=0 if ranks.rank() else SECONDS, most_bytes=most_bytes
        )
    if sum(map(len, texts)) > 2 * MOST_PROMPT:
        raise LimitError(f"it writes more than {2 * MOST_PROMPT:,} characters")
    return texts, spans


tokenization_utils_base.render_jinja_template = _render


def chat_prompt(body: ChatBody, provider: stock.Provider) -> stock.Prompt:
    given = dict(body.chat_template_kwargs or {})
    if isinstance(template := given.get("chat_template"), str):
        given["chat_template"] = _OwnTemplate(template)
    if _STATEFUL.isdisjoint(given):
        return _rendered(body, provider, provider.tokenizer, given)
    sizes = [given.get("max_length"), *(given.get("tokenizer_kwargs") or {}).values()]
    if any(isinstance(size, int) and size > MOST_PROMPT for size in sizes):
        raise body.error("chat_template_kwargs", f"must hold no length over {MOST_PROMPT:,}")
    with _copies.taken():
        return _rendered(body, provider, copy.deepcopy(provider.tokenizer), given)


def _rendered(
    body: ChatBody, provider: stock.Provider, tokenizer: TokenizerWrapper, given: Json
) -> stock.Prompt:
    """A template may refuse an effort or a role, and the request is then served without it."""
    switch: Json = {} if body.thinks is None else {"enable_thinking": body.thinks}
    effort = body.reasoning_effort
    wishes = [switch | {"reasoning_effort": effort}] if isinstance(effort, str) else []

    def render(messages: list[Json], wish: Json) -> stock.Prompt:
        options = body.tools, body.role_mapping, wish | given
        return stock.chat_prompt(provider, tokenizer, messages, *options)

    def knows_developers() -> bool:
        user = {"role": "user", "content": "?"}
        with _may_be_refused():
            one, other = (render([{"role": "developer", "content": t}, user], {}) for t in "12")
            return one.ids != other.ids
        return False

    chats = [body.messages]
    if any(each.get("role") == "developer" for each in body.messages) and not knows_developers():
        chats.insert(0, _with_one_system_message(body.messages))
    *first, last = [(messages, wish) for messages in chats for wish in [*wishes, switch]]
    for attempt in first:
        with _may_be_refused():
            return render(*attempt)
    return render(*last)


@contextlib.contextmanager
def _may_be_refused() -> Iterator[None]:
    """A template that has passed a limit gets no other try, or its limits would multiply."""
    try:
        yield
    except LimitError:
        raise
    except Exception:
        pass


def _with_one_system_message(messages: list[Json]) -> list[Json]:
    """Many templates read a system message only at the start, so all instructions go there."""
    texts: list[str] = []
    others: list[Json] = []
    for message in messages:
        if message.get("role") == "developer" or (message.get("role") == "system" and not others):
            content = message.get("content") or ""
            parts = [{"text": content}] if isinstance(content, str) else content
            texts.append("".join(part.get("text", "") for part in parts))
        else:
            others.append(message)
    return [{"role": "system", "content": "\n\n".join(texts)}, *others]
