"""How the choices of one request are read: what ends them, and which markers count where."""

import functools
import json

from mlx_lm.generate import StopSequences, TextStateMachine
from mlx_lm.tokenizer_utils import TokenizerWrapper

from tokensampler.controls.markers import Markers, markers_of
from tokensampler.controls.phases import Phases
from tokensampler.replies.finder import CallRules
from tokensampler.replies.formats import FORMATS, GEMMA_QUOTE, format_name
from tokensampler.server.model.constraints import Guidance
from tokensampler.server.schema.bodies import Body, ChatBody
from tokensampler.settings import end_tokens

own_markers = functools.lru_cache(maxsize=2)(markers_of)


class Rules:
    """What the choices of one request share."""

    def __init__(
        self, body: Body, tokenizer: TokenizerWrapper, guidance: Guidance | None, limit: int
    ) -> None:
        self.body, self.tokenizer, self.guidance, self.limit = body, tokenizer, guidance, limit
        self.is_chat = isinstance(body, ChatBody)
        self.one_call = isinstance(body, ChatBody) and body.parallel_tool_calls is False
        kind = guidance.kind if guidance else None
        self.is_free = kind in (None, "strict")
        self._markers: Markers = own_markers(tokenizer)
        self.thought_markers = [
            tokenizer.decode(list(ids)).strip() for ids in (self._markers.start, self._markers.end)
        ]
        self.silent = {*tokenizer.eos_token_ids, *self._skipped()}

        # Such a text is valid only when it is whole, so only its grammar ends it.
        is_exact = kind in ("json_schema", "choice", "tools")
        self.ends = frozenset(end_tokens(body.settings, tokenizer))
        if is_exact:
            self.ends = self.ends.intersection(tokenizer.eos_token_ids)
        stops = [] if is_exact else body.stops
        self.stop_ids = StopSequences(
            [tokenizer.encode(s, add_special_tokens=False) for s in stops]
        )
        end = self.thought_markers[1]
        in_thought = [stop for stop in stops if end and end in stop]
        by_part = {"answer": stops, "thinking": in_thought, "off": []}
        self.stop_texts = TextStateMachine({k: [(s, None) for s in v] for k, v in by_part.items()})

        calls = _call_rules(body, tokenizer) if self.is_free or kind == "tools" else None
        # A grammar leaves the thought free, and has checked the calls of the answer.
        self.thought_calls = calls if self.is_free else None
        if calls and guidance:
            calls = calls._replace(parser=None, strict=(), only_first=not self.is_free)
        self.answer_calls = calls
        self.frames = _frames(tokenizer) if self.is_free else None

    def phases(self, prompt: list[int]) -> Phases | None:
        """A tracker of the thought. A completion's text is a thought only if it opens one."""
        if self.guidance:
            return self.guidance.grammar.matcher(prompt).phases
        if self.is_chat and self._markers.start:
            return Phases(self._markers, prompt)
        return Phases(self._markers) if self.tokenizer.has_thinking else None

    def _skipped(self) -> list[int]:
        """The special tokens to leave out of the text. Those that mark its parts are needed."""
        if not self.body.skip_special_tokens:
            return []
        tokenizer = self.tokenizer
        markers = [*self.thought_markers, *tokenizer.structural_markers, GEMMA_QUOTE, "[ARGS]"]
        markers += [tokenizer.tool_call_start, tokenizer.tool_call_end]
        markers += [text for edges in tokenizer.response_transitions.values() for text, _ in edges]
        needed = " ".join(filter(None, markers))
        added = tokenizer.added_tokens_decoder.items()
        return [token for token, each in added if each.special and each.content not in needed]


def _call_rules(body: Body, tokenizer: TokenizerWrapper) -> CallRules | None:
    """A call can be one only if tools were offered: in `tools`, or in the request's own words."""
    start, tools, functions = tokenizer.tool_call_start, None, {}
    if not start:
        return None
    if isinstance(body, ChatBody):
        tools, functions = body.tools or None, body.functions()
        orders = [each for each in body.messages if each.get("role") in ("system", "developer")]
        if body.tool_choice == "none" or not (
            tools or json.dumps(start)[1:-1] in json.dumps(orders)
        ):
            return None
    return CallRules(
        start,
        tokenizer.tool_call_end,
        FORMATS.get(format_name(tokenizer) or ""),
        {name: function.get("parameters") or {} for name, function in functions.items()},
        parser=lambda text: tokenizer.tool_parser(text, tools),
        strict={name for name, function in functions.items() if function.get("strict") is True},
    )


def _frames(tokenizer: TokenizerWrapper) -> TextStateMachine | None:
    """Some models put the parts of a reply in messages, whose frames are no part of its text."""
    edges = {state: list(each) for state, each in tokenizer.response_transitions.items()}
    for marker in tokenizer.structural_markers:
        edges.setdefault("normal", []).append((marker, "normal"))
    return TextStateMachine({"tool": edges.get("normal", []), **edges}) if edges else None
