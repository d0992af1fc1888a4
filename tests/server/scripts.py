"""The server's reading of a reply, for a model that writes a script wherever it is allowed to."""

import functools
import importlib
import json
import types
from typing import NamedTuple

from mlx_lm.tokenizer_utils import BPEStreamingDetokenizer, TokenizerWrapper

from tests.grammar.texts import allowed
from tests.grammar.tools import FAMILIES, tokenizer_for
from tests.server.recording import HELLO
from tests.support.tiny_models import EOS
from tokensampler.server.model import stock
from tokensampler.server.model.constraints import constraint_for
from tokensampler.server.model.rules import Rules
from tokensampler.server.model.templates import chat_prompt
from tokensampler.server.model.text import ChoiceText
from tokensampler.server.schema.bodies import ChatBody, CompletionBody


class Read(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: list = []  # noqa: RUF012
    reason: str = "stop"


@functools.cache
def wrapped(family, has_tokens=True):
    """As mlx-lm loads the tokenizer of a model with this parser."""
    parser = importlib.import_module(f"mlx_lm.tool_parsers.{family.removesuffix('_args')}")
    return TokenizerWrapper(
        tokenizer_for(family if family in FAMILIES else "json_tools", has_tokens),
        BPEStreamingDetokenizer,
        tool_parser=parser.parse_tool_call,
        tool_call_start=parser.tool_call_start,
        tool_call_end=parser.tool_call_end,
    )


def prompt_of(body, tokenizer):
    flags = types.SimpleNamespace(chat_template_args={})
    provider = types.SimpleNamespace(tokenizer=tokenizer, processor=None, cli_args=flags)
    return chat_prompt(body, provider)


def written(script, tokenizer, **fields):
    """The finished text, and what a stream took from it. A token that is not allowed is skipped."""
    if "prompt" in fields:
        body, ids = CompletionBody.read(fields), tokenizer.encode(fields["prompt"])
        prompt = stock.Prompt(ids, [ids], ["assistant"], "normal", None)
    else:
        body = ChatBody.read({"messages": HELLO, **fields})
        prompt = prompt_of(body, tokenizer)
    guidance = constraint_for(body, tokenizer)
    text = ChoiceText(Rules(body, tokenizer, guidance, body.max_tokens or 10**6), prompt, 0, "")
    matcher, deltas = guidance and guidance.grammar.matcher(prompt.ids), []
    for token in [*(tokenizer.encode(script) if isinstance(script, str) else script), EOS]:
        if text.finish_reason is None and (not matcher or token in allowed(matcher)):
            if matcher:
                matcher.append([token])
            text.add(token, None)
            deltas += filter(None, [text.take()])
    return text, deltas


def read(script, tokenizer=None, **fields):
    text, deltas = written(script, tokenizer or wrapped("json_tools"), **fields)
    functions = [call["function"] for delta in deltas for call in delta.calls]
    return Read(
        "".join(delta.reasoning for delta in deltas),
        "".join(delta.text for delta in deltas),
        [(each["name"], json.loads(each["arguments"])) for each in functions],
        text.finish_reason,
    )
