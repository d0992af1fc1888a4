"""One choice's tokens as text, reasoning and tool calls, up to its end token or stop string.

The text is sorted into parts, then checked for stop strings, and then searched for calls.
"""

import collections
import json
import logging
import re
import uuid

from mlx_lm.generate import TextStateMachine

from tokensampler.replies.calls import ToolCall
from tokensampler.replies.finder import CallFinder
from tokensampler.replies.parts import Part, PartSorter
from tokensampler.server.jobs import Delta, Logprob
from tokensampler.server.model import stock
from tokensampler.server.model.rules import Rules
from tokensampler.server.schema.bodies import Json

log = logging.getLogger(__name__)

_FRAMED: dict[str, Part] = {"reasoning": "thinking", "normal": "answer", "tool": "answer"}
_STRING_OR_INFINITY = re.compile(r'("(?:[^"\\]|\\.)*")|Infinity')


class ChoiceText:
    """Takes tokens until `finish_reason` is set."""

    def __init__(self, rules: Rules, prompt: stock.Prompt, index: int, echo: str) -> None:
        self.count = 0
        self.finish_reason: str | None = None
        self._rules, self._index = rules, index
        self._keeps_stop = bool(rules.body.include_stop_str_in_output)
        self._detokenizer = rules.tokenizer.detokenizer
        if not (rules.is_chat and rules.is_free):  # a detokenizer drops a space only at its start
            for token in rules.tokenizer.encode("a", add_special_tokens=False):
                self._detokenizer.add_token(token)
            self._detokenizer.finalize()
            self._detokenizer.offset = len(self._detokenizer.text)
        self._parts = PartSorter(rules.phases(prompt.ids), *rules.thought_markers)
        self._stop_ids = rules.stop_ids.matcher()
        self._stop_state = rules.stop_texts.make_state("off")
        self._unchecked: collections.deque[tuple[Part, str]] = collections.deque()
        self._is_framed = bool(rules.tokenizer.response_transitions)
        self._frame = rules.frames and rules.frames.make_state(
            prompt.state if self._is_framed else "normal"
        )
        self._part: Part = "marker"  # the one that the finder is reading
        self._finder = CallFinder(None)
        self._decoded = self._passed = 0  # characters, before and after the stop strings' check
        self._held: list[Logprob] = []  # of tokens that may turn out to be part of a stop string
        self._entries: list[Logprob] = []
        self._text, self._reasoning = [echo], [""]
        self._calls: list[Json] = []
        self._call_count = 0

    @property
    def reasoning_tokens(self) -> int:
        return self._parts.thought_tokens

    def add(self, token: int, entry: Logprob | None) -> None:
        rules = self._rules
        self.count += 1
        is_last, is_end = self.count >= rules.limit, token in rules.ends
        may_stop = self.count > (rules.body.min_tokens or 0)
        may_stop &= not (rules.guidance and self._finder.in_call)
        spells_stop = self._parts.is_answering and self._stop_ids.advance(token) and may_stop
        is_over = is_last or is_end or spells_stop

        if token not in rules.silent and (self._keeps_stop or not (is_end or spells_stop)):
            self._detokenizer.add_token(token)
        if is_over:
            self._detokenizer.finalize()
        decoded = self._detokenizer.last_segment
        if (is_end or spells_stop) and not self._keeps_stop and (spells_stop or rules.is_free):
            decoded = decoded.rstrip("\ufffd")  # the first bytes of a character that never came
        log.debug("%s", decoded)
        if entry is not None:
            self._hold(entry, decoded)
        self._decoded += len(decoded)

        pieces = self._parts.add(token, decoded, is_end) + (self._parts.flush() if is_over else [])
        stopped = any(self._check(part, text, may_stop) for part, text in pieces if text)
        if is_over and not stopped:
            rest = TextStateMachine.flush(self._stop_state)[1]
            self._release(len(_without_start(rest, rules.body.stops) if spells_stop else rest))
        # Where calls have no end marker, a grammar goes on to the end token.
        has_its_call = (
            rules.one_call and self._call_count and (rules.is_free or rules.tokenizer.tool_call_end)
        )
        if stopped or spells_stop or is_end or has_its_call:
            self._finish("stop", trims=stopped or spells_stop)
        elif is_last:
            self._finish("length", trims=False)
        elif decoded and self._passed == self._decoded:
            self._entries += self._held
            self._held = []

    def take(self) -> Delta | None:
        """What is new since the last call, if anything is."""
        text, reasoning = "".join(self._text), "".join(self._reasoning)
        if not (text or reasoning or self._calls or self.finish_reason):
            return None
        entries = None if self._rules.body.alternatives is None else self._entries
        delta = Delta(self._index, text, reasoning, self._calls, entries, self.finish_reason)
        self._text, self._reasoning, self._calls, self._entries = [], [], [], []
        return delta

    def _hold(self, entry: Logprob, decoded: str) -> None:
        own = entry.spelling.decode(errors="replace")
        entry.offset = self._decoded + (len(decoded) - len(own) if decoded.endswith(own) else 0)
        if entry.id in self._rules.silent or (
            entry.id in self._rules.ends and not self._keeps_stop
        ):
            entry.spelling = b""
        self._held.append(entry)

    def _check(self, part: Part, text: str, may_stop: bool) -> bool:
        """Release what is now known to come before any stop string, and say whether one came."""
        self._unchecked.append((part, text))
        stops = "off" if not may_stop else "answer" if part == "answer" else "thinking"
        _, pending, current = TextStateMachine.flush(self._stop_state)
        size = len(pending) + len(text)
        if stops != current:
            self._stop_state, text = self._rules.stop_texts.make_state(stops), pending + text
        self._stop_state, segments = TextStateMachine.split(self._stop_state, text)
        stopped = segments[-1][0] is None
        after = TextStateMachine.flush(self._stop_state)[1]
        self._release(size - len(after) if stopped and self._keeps_stop else len(segments[0][1]))
        return stopped

    def _release(self, size: int) -> None:
        self._passed += size
        while size:
            part, text = self._unchecked.popleft()
            if len(text) > size:
                self._unchecked.appendleft((part, text[size:]))
            self._unframe(part, text[:size])
            size -= min(size, len(text))

    def _unframe(self, part: Part, text: str) -> None:
        """Where a model has messages of its own, their frames say which part a text is in."""
        if not self._frame or not (self._is_framed or part == "answer"):
            self._search(part, text)
            return
        self._frame, segments = TextStateMachine.split(self._frame, text)
        for index, (state, piece) in enumerate(segments):
            marker = self._rules.tokenizer.tool_call_start if index and state == "tool" else ""
            self._search(_FRAMED.get(state, "marker"), marker + piece)

    def _search(self, part: Part, text: str) -> None:
        if part != self._part:
            self._file(self._finder.finish(is_cut=True))
            rules = self._rules.answer_calls if part == "answer" else self._rules.thought_calls
            self._part, self._finder = part, CallFinder(rules)
        if part != "marker":
            self._file(self._finder.add(text))

    def _file(self, found: list[str | ToolCall]) -> None:
        texts = self._reasoning if self._part == "thinking" else self._text
        for each in found:
            if isinstance(each, str):
                texts.append(each)
            elif self._rules.one_call and self._call_count:
                texts.append(_as_json({"name": each.name, "arguments": each.arguments}))
            else:
                function = {"name": each.name, "arguments": _as_json(each.arguments)}
                call = {
                    "function": function,
                    "type": "function",
                    "id": each.id or str(uuid.uuid4()),
                }
                self._calls.append({**call, "index": self._call_count})
                self._call_count += 1

    def _finish(self, reason: str, trims: bool) -> None:
        if self._frame:
            _, rest, state = TextStateMachine.flush(self._frame)
            if rest:
                self._search(_FRAMED.get(state, "marker"), rest)
        self._file(self._finder.finish(is_cut=reason == "length"))
        for entry in self._held if trims else ():
            own, kept = entry.spelling.decode(errors="replace"), self._passed - entry.offset
            if kept < len(own):
                entry.spelling = own[: max(kept, 0)].encode()
                entry.offset = min(entry.offset, self._passed)
        self._entries += self._held
        made_call = reason == "stop" and self._call_count and self._rules.is_chat
        self.finish_reason = "tool_calls" if made_call else reason


def _as_json(value: object) -> str:
    """JSON has no Infinity, which is how Python holds a number such as 1e999."""
    text = json.dumps(value, ensure_ascii=False)
    return _STRING_OR_INFINITY.sub(lambda match: match[1] or "1e999", text)


def _without_start(text: str, stops: list[str]) -> str:
    """The text less the start of a stop string at its end."""
    lengths = (n for s in stops for n in range(min(len(s), len(text)), 0, -1) if text[-n:] == s[:n])
    return text[: len(text) - max(lengths, default=0)]
