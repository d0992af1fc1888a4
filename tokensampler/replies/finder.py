"""The tool calls in a text, as it comes. What fails as a call stays text, markers and all."""

import contextlib
import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from tokensampler.controls.phases import marker_beginning
from tokensampler.replies.calls import OpenValueError, ToolCall, as_calls, read_calls
from tokensampler.replies.formats import CallFormat
from tokensampler.replies.validity import JsonObject, fits

# The tags around a value in the formats that only mlx-lm's parsers read.
_VALUE_TAG = re.compile(r"<(/?)[\w:]*(?:value|param|parameter)[ =>]")


class CallRules(NamedTuple):
    """What counts as a call in one part of a reply.

    Attributes:
        form: None for a format that only `parser` reads.
        schemas: the parameters of each tool, by its name.
        parser: reads the text between two markers, where `form` does not.
        strict: the tools whose calls count only if they fit their schema.
        only_first: calls count only until other text has come, as under a schema for the answer.
    """

    start: str
    end: str
    form: CallFormat | None
    schemas: Mapping[str, JsonObject]
    parser: Callable[[str], object] | None = None
    strict: Collection[str] = ()
    only_first: bool = False


class CallFinder:
    """Its methods return the texts and the calls that are now known, in order."""

    def __init__(self, rules: CallRules | None) -> None:
        self.in_call = False
        self._rules = rules
        self._held = ""  # in a call, all after its start marker; else what may begin one

    def add(self, text: str) -> list[str | ToolCall]:
        if self._rules is None:
            return [text]
        self._held += text
        closers = self._rules.end[-1:] or "}]"
        if self.in_call and not any(closer in text for closer in closers):
            return []
        return self._advance(self._rules, is_last=False, is_cut=False)

    def finish(self, is_cut: bool) -> list[str | ToolCall]:
        """`is_cut` says that the model had not finished, so a call may lack some arguments."""
        found = self._advance(self._rules, True, is_cut) if self._rules else []
        held, self._held = self._held, ""
        return [*found, held]

    def _advance(self, rules: CallRules, is_last: bool, is_cut: bool) -> list[str | ToolCall]:
        found: list[str | ToolCall] = []
        while True:
            if self.in_call:
                outcome = _outcome(self._held, rules, is_last, is_cut)
                if outcome is None:
                    return found
                calls, stop = outcome
                found.extend(calls if calls else [rules.start + self._held[:stop]])
                self._held, self.in_call = self._held[stop:], False
            text, marker, rest = self._held.partition(rules.start)
            if not marker:
                cut = len(text) - len(marker_beginning(text, [rules.start]))
                text, rest = text[:cut], text[cut:]
            if rules.only_first and text.strip():
                self._rules, self._held, text = None, "", self._held
                return [*found, text]
            found.append(text)
            self._held, self.in_call = rest, bool(marker)
            if not marker:
                return found


def _outcome(
    text: str, rules: CallRules, is_last: bool, is_cut: bool
) -> tuple[list[ToolCall], int] | None:
    """The calls after a start marker, if any, and how much text they take. None means wait."""
    if not is_last and rules.end:  # what follows the last end marker is still being written
        text = "".join(text.rpartition(rules.end)[:2])
        if not text:
            return None
    is_open = False
    try:
        calls, stop = _in_own_format(text, rules, is_last)
    except (ValueError, RecursionError) as error:
        is_open = isinstance(error, OpenValueError)
        if not is_last and (is_open or not rules.end):
            return None
        calls, stop = _by_parser(text, rules, is_last and not is_cut)
    if calls:
        strict = (call for call in calls if call.name in rules.strict)
        is_offered = not rules.strict or all(call.name in rules.schemas for call in calls)
        is_valid = is_offered and all(fits(c.arguments, rules.schemas[c.name]) for c in strict)
        return calls if is_valid else [], stop
    if not is_open and (restart := _restart(text, rules)) is not None:
        return [], restart
    # Give up early only in a format of ours. In another, an end marker may be inside a value.
    has_failed = rules.form is not None and not is_open and not _is_in_a_value(text)
    return ([], len(text)) if is_last or has_failed else None


def _in_own_format(text: str, rules: CallRules, is_last: bool) -> tuple[list[ToolCall], int]:
    if rules.form is None:
        raise ValueError("only the parser reads this format")
    calls: list[ToolCall] = []
    stop = 0
    while True:
        more, length = read_calls(text[stop:], rules.form, rules.schemas)
        calls, stop = calls + more, stop + length
        rest = text[stop:].lstrip()
        if not rules.end:
            return calls, stop
        if rest.startswith(rules.end):
            return calls, len(text) - len(rest) + len(rules.end)
        if is_last and rules.end.startswith(rest):
            return calls, len(text)


def _by_parser(text: str, rules: CallRules, is_whole: bool) -> tuple[list[ToolCall], int]:
    """Try each end marker that is not in a value, and then the end of a text that is whole."""
    ends = [each.span() for each in re.finditer(re.escape(rules.end), text)] if rules.end else []
    for end, stop in ends + [(len(text), len(text))] * is_whole:
        body = text[:end]
        if rules.parser is None or _is_in_a_value(body):
            continue
        if _restart(body, rules) is not None:
            break
        with contextlib.suppress(Exception):  # each parser has errors of its own
            calls = as_calls(json.loads(json.dumps(rules.parser(body), allow_nan=False)))
            if all(call.name in rules.schemas or _is_plausible(call, end < stop) for call in calls):
                return calls, stop
    return [], 0


def _restart(text: str, rules: CallRules) -> int | None:
    """Where another call starts, if the first marker was a mention or its call was given up."""
    head, marker, _ = text.partition(rules.start)
    is_quoted = rules.form is None and re.sub(r"\\.", "", head).count('"') % 2 == 1
    return len(head) if marker and not is_quoted and not _is_in_a_value(head) else None


def _is_in_a_value(text: str) -> bool:
    tags = _VALUE_TAG.findall(text)
    return tags[-1:] == [""] or text.count("<escape>") % 2 == 1


def _is_plausible(call: ToolCall, is_closed: bool) -> bool:
    """GLM's parser takes any text for a call: its first word is the name, and the rest is "raw"."""
    return is_closed and bool(re.fullmatch(r"[\w.:-]+", call.name)) and "raw" not in call.arguments
