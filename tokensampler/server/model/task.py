"""A request at work on the loaded model: its prompts, its choices and the events it sends."""

import collections
import json
import sys
from collections.abc import Callable

import tokensampler as ts
from tokensampler.mlx_lm.bridge import Bridge
from tokensampler.server.errors import as_api_error
from tokensampler.server.jobs import Event, Job, Progress, Usage
from tokensampler.server.model import stock
from tokensampler.server.model.choice import ChoiceLane
from tokensampler.server.model.constraints import constraint_for
from tokensampler.server.model.models import Loaded
from tokensampler.server.model.rules import Rules, own_markers
from tokensampler.server.model.templates import chat_prompt
from tokensampler.server.model.text import ChoiceText
from tokensampler.server.schema.bodies import Body, ChatBody, CompletionBody
from tokensampler.server.schema.sampling import make_sampler
from tokensampler.settings import vocab_size


class Task:
    """Making one does all that can fail by a fault of the request, and calls no model."""

    def __init__(self, job: Job, model: Loaded, send: Callable[[int, Event], None]) -> None:
        self.id, self._send = job.id, send
        self.body = body = job.body.with_defaults(model.defaults)
        self.n = body.n or 1
        limit = body.max_completion_tokens or body.max_tokens or -1
        self.limit = sys.maxsize if limit == -1 else min(limit, sys.maxsize)
        self.is_over = False  # it has finished or failed, or its client has left

        tokenizer = model.tokenizer
        if isinstance(body, ChatBody) and body.thinks is False and own_markers(tokenizer).start:
            # Not every template has a switch for thinking.
            self.body = body = body.with_defaults(Body.read({"thinking_budget": 0}))
        first = []
        if body.tool_choice == "none" and isinstance(body, ChatBody) and tokenizer.has_tool_calling:
            first.append(ts.BannedSequences([tokenizer.tool_call_start_tokens]))
        self._sampler = make_sampler(
            body, tokenizer, job.seed, openai_penalties=model.uses_config, first=first
        )
        self._constraint = constraint_for(body, tokenizer)
        self._rules = Rules(body, tokenizer, self._constraint, self.limit)
        self.prompts = [_chat(body, model)] if isinstance(body, ChatBody) else _texts(body, model)

        # A prompt gets the text that it gets alone, and a repeat of it new samples.
        seen: collections.Counter[tuple[int, ...]] = collections.Counter()
        self._first_streams = []
        for prompt in self.prompts:
            ids = tuple(prompt.ids) if len(self.prompts) > 1 else ()  # a long one is slow to copy
            self._first_streams.append(seen[ids] * self.n)
            seen[ids] += 1
        self.cached_tokens = self._written_tokens = self._reasoning_tokens = 0
        self._unfinished = self.n * len(self.prompts)

    def start(self, bridge: Bridge, prompt_index: int, sample: int) -> ChoiceLane:
        prompt = self.prompts[prompt_index]
        generation = self._sampler.start(
            prompt.ids,
            stream=self._first_streams[prompt_index] + sample,
            grammar=self._constraint.grammar if self._constraint else None,
        )
        text = ChoiceText(
            self._rules, prompt, prompt_index * self.n + sample, self._echo(prompt_index)
        )
        return ChoiceLane(bridge, generation, self._rules, text)

    def report_progress(self, done: int, total: int) -> None:
        self._send(self.id, Progress(done, total))

    def write(self, choice: ChoiceLane, token: int) -> bool:
        """Take a token that mlx-lm yields for the choice, and say whether it is the last."""
        choice.write(token)
        self._written_tokens += 1
        is_last = choice.text.finish_reason is not None
        if (is_last or self.body.stream) and (delta := choice.text.take()):
            self._send(self.id, delta)
        self._unfinished -= is_last
        self._reasoning_tokens += choice.text.reasoning_tokens if is_last else 0
        if not self._unfinished:
            read = sum(len(prompt.ids) for prompt in self.prompts)
            usage = Usage(read, self.cached_tokens, self._written_tokens, self._reasoning_tokens)
            self._send(self.id, usage)
            self.is_over = True
        return is_last

    def fail(self, error: Exception) -> None:
        if not self.is_over:
            self._send(self.id, as_api_error(error))
        self.is_over = True

    def _echo(self, prompt_index: int) -> str:
        if not (self.body.echo and isinstance(self.body, CompletionBody)):
            return ""
        given = self.body.prompts[prompt_index]
        return given if isinstance(given, str) else str(self._rules.tokenizer.decode(given))


def _chat(body: ChatBody, model: Loaded) -> stock.Prompt:
    with body.blaming("messages", (Exception,)):  # a chat template can raise anything
        # A tokenizer's own error for half a surrogate pair does not name the cause.
        json.dumps([body.messages, body.tools], ensure_ascii=False).encode()
        prompt = chat_prompt(body, model.provider)
        _check_ids(prompt.ids, model)
    return prompt


def _texts(body: CompletionBody, model: Loaded) -> list[stock.Prompt]:
    prompts = []
    for given in body.prompts:
        with body.blaming("prompt"):
            ids = model.tokenizer.encode(given) if isinstance(given, str) else given
            _check_ids(ids, model)
        prompts.append(stock.Prompt(ids, [ids], ["assistant"], "normal", None))
    return prompts


def _check_ids(ids: object, model: Loaded) -> None:
    """MLX does not check indices, so an id beyond the embedding could crash the process."""
    if not (isinstance(ids, list) and ids):
        raise ValueError("it must come to a list of one token id or more")
    embedded = getattr(getattr(model.provider.model, "args", None), "vocab_size", None)
    size = min(vocab_size(model.tokenizer), embedded or sys.maxsize)
    for token in ids:  # max() would keep the GIL throughout
        if type(token) is not int or token >= size:
            raise ValueError(f"the model's ids are below {size}, but it holds {token!r:.60}")
