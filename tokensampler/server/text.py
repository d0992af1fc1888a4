"""One choice's tokens as text, reasoning and tool calls, up to its end token or stop string."""

import logging

from mlx_lm.generate import StopSequences, TextStateMachine, make_text_state_machine
from mlx_lm.tokenizer_utils import TokenizerWrapper

from tokensampler.server import stock
from tokensampler.server.bodies import Body, ChatBody, Json
from tokensampler.server.constraints import Constraint
from tokensampler.server.jobs import Delta, Entry
from tokensampler.server.sampling import end_tokens

log = logging.getLogger(__name__)


class Rules:
    """What the choices of one request share."""

    def __init__(
        self, body: Body, tokenizer: TokenizerWrapper, constraint: Constraint | None, limit: int
    ) -> None:
        self.body, self.tokenizer, self.limit = body, tokenizer, limit
        self.constrained = constraint is not None
        self.ends = end_tokens(body, tokenizer)
        self.silent = {*tokenizer.eos_token_ids, *_skipped(body, tokenizer)}
        self.stop_ids = StopSequences(
            [tokenizer.encode(stop, add_special_tokens=False) for stop in body.stops]
        )
        self.stop_texts = TextStateMachine({"normal": [(stop, None) for stop in body.stops]})
        chat = body if isinstance(body, ChatBody) else None
        self.read_calls = stock.tool_call_reader(tokenizer, chat.tools if chat else None)
        self.one_call = chat is not None and chat.parallel_tool_calls is False
        self.no_calls = chat is not None and chat.tool_choice == "none"
        self.is_chat = chat is not None
        self.parts = _parts(tokenizer, constraint, self.is_chat)


def _skipped(body: Body, tokenizer: TokenizerWrapper) -> list[int]:
    """The special tokens to leave out of the text. Those that mark its parts are still needed."""
    if not body.skip_special_tokens:
        return []
    markers = [tokenizer.think_start, tokenizer.think_end, *tokenizer.structural_markers]
    markers += [tokenizer.tool_call_start, tokenizer.tool_call_end]
    markers += [text for edges in tokenizer.response_transitions.values() for text, _ in edges]
    needed = " ".join(filter(None, markers))
    added = tokenizer.added_tokens_decoder.items()
    return [token for token, each in added if each.special and each.content not in needed]


def _parts(
    tokenizer: TokenizerWrapper, constraint: Constraint | None, is_chat: bool
) -> TextStateMachine:
    """Under a grammar, markers count only in the opening. Later they are text, as in a string."""
    if constraint is None:
        return make_text_state_machine(tokenizer)
    edges: dict[str, list[tuple[str, str]]] = {"opening": [], "normal": []}
    if is_chat and tokenizer.has_thinking:
        edges["opening"].append((tokenizer.think_start, "reasoning"))
        edges["reasoning"] = [(tokenizer.think_end, "opening")]
    if constraint.allows_calls:
        edges["opening"].append((tokenizer.tool_call_start, "tool"))
        edges["tool"] = [(tokenizer.tool_call_end, "opening")] if tokenizer.tool_call_end else []
    return TextStateMachine(edges)


class Text:
    """Takes tokens until `finish_reason` is set."""

    def __init__(self, rules: Rules, prompt: stock.Prompt, index: int, echo: str) -> None:
        self.count = 0
        self.finish_reason: str | None = None
        self._rules, self._index = rules, index
        self._keeps_stop = bool(rules.body.include_stop_str_in_output)
        self._detokenizer = rules.tokenizer.detokenizer
        if rules.constrained or echo:  # a detokenizer drops a space only at the start of its text
            for token in rules.tokenizer.encode("a", add_special_tokens=False):
                self._detokenizer.add_token(token)
            self._detokenizer.finalize()
            self._detokenizer.offset = len(self._detokenizer.text)
        self._stop_ids = rules.stop_ids.matcher()
        self._stop_state = rules.stop_texts.make_state()
        is_opening = rules.constrained and prompt.state != "reasoning"
        self._state = rules.parts.make_state("opening" if is_opening else prompt.state)
        self._decoded = self._passed = 0  # characters, before and after the stop strings' check
        self._held: list[Entry] = []  # of tokens that may turn out to be part of a stop string
        self._entries: list[Entry] = []
        self._text, self._reasoning, self._call_text = [echo], [""], ""
        self._calls: list[Json] = []
        self._call_count = 0

    def add(self, token: int, entry: Entry | None) -> None:
        rules = self._rules
        self.count += 1
        is_last, may_stop = self.count >= rules.limit, self.count > (rules.body.min_tokens or 0)
        is_end = token in rules.ends
        spells_stop = self._stop_ids.advance(token) and may_stop

        decoded = ""
        if not (is_end or spells_stop) or self._keeps_stop or rules.constrained:
            if token not in rules.silent and (self._keeps_stop or not is_end):
                self._detokenizer.add_token(token)
            if is_last or is_end or spells_stop:
                self._detokenizer.finalize()
            decoded = self._detokenizer.last_segment
        log.debug("%s", decoded)
        if entry is not None:
            self._hold(entry, decoded)
        self._decoded += len(decoded)

        text, stopped = self._before_stop(decoded) if may_stop else (decoded, False)
        if not stopped and (is_end or spells_stop or is_last):
            rest = TextStateMachine.flush(self._stop_state)[1]
            text += _without_start(rest, rules.body.stops) if spells_stop else rest
        self._passed += len(text)
        self._sort(text)
        if stopped or spells_stop or is_end or (rules.one_call and self._call_count):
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

    def _hold(self, entry: Entry, decoded: str) -> None:
        own = entry.spelling.decode(errors="replace")
        entry.offset = self._decoded + (len(decoded) - len(own) if decoded.endswith(own) else 0)
        if entry.id in self._rules.silent or (
            entry.id in self._rules.ends and not self._keeps_stop
        ):
            entry.spelling = b""
        self._held.append(entry)

    def _before_stop(self, decoded: str) -> tuple[str, bool]:
        """The text that is now known to come before any stop string, and whether one came."""
        pending = TextStateMachine.flush(self._stop_state)[1] + decoded
        self._stop_state, segments = TextStateMachine.split(self._stop_state, decoded)
        stopped = segments[-1][0] is None
        if stopped and self._keeps_stop:
            after = TextStateMachine.flush(self._stop_state)[1]
            return pending[: len(pending) - len(after)], True
        return segments[0][1], stopped

    def _sort(self, text: str) -> None:
        """Add the text to the part of the answer that it belongs to."""
        for piece in text if self._rules.constrained else [text]:
            self._state, segments = TextStateMachine.split(self._state, piece)
            for state, part in segments:
                self._file(state, part)
            if state == "opening" and part.strip():  # a grammar's answer has begun
                self._text.append(TextStateMachine.flush(self._state)[1])
                self._state = self._rules.parts.make_state("normal")

    def _file(self, state: str, part: str) -> None:
        if state == "reasoning":
            self._reasoning.append(part)
        elif state == "tool" and not self._rules.no_calls:
            self._call_text += part
        elif state in ("normal", "opening", "tool"):
            self._end_call()
            self._text.append(part)

    def _end_call(self) -> None:
        text, self._call_text = self._call_text, ""
        if not text:
            return
        try:
            calls = self._rules.read_calls([text])
        except Exception as error:  # each parser has errors of its own
            log.warning("A tool call cannot be read, and is left out: %r", error)
            return
        for call in calls:
            is_named = isinstance(call["function"].get("name"), str)
            if is_named and not (self._rules.one_call and self._call_count):
                self._calls.append({**call, "index": self._call_count})
                self._call_count += 1

    def _finish(self, reason: str, trims: bool) -> None:
        _, rest, state = TextStateMachine.flush(self._state)
        self._file(state, rest)
        self._end_call()
        for entry in self._held if trims else ():
            own, kept = entry.spelling.decode(errors="replace"), self._passed - entry.offset
            if kept < len(own):
                entry.spelling = own[: max(kept, 0)].encode()
                entry.offset = min(entry.offset, self._passed)
        self._entries += self._held
        made_call = reason == "stop" and self._call_count and self._rules.is_chat
        self.finish_reason = "tool_calls" if made_call else reason


def _without_start(text: str, stops: list[str]) -> str:
    """The text less the start of a stop string at its end."""
    lengths = (n for s in stops for n in range(min(len(s), len(text)), 0, -1) if text[-n:] == s[:n])
    return text[: len(text) - max(lengths, default=0)]
