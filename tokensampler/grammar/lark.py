"""Writing a grammar in llguidance's form of Lark, one rule at a time."""

import itertools
import json

import llguidance

from tokensampler.grammar.schema import SPACING, compact
from tokensampler.grammar.vocabulary import Vocabulary
from tokensampler.replies.validity import JsonObject

_QUICK = llguidance.LLParserLimits(precompute_large_lexemes=False, verbose_errors=False)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


class Lark:
    """Equal rules share a name, so tools with like parameters cost little more than one."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tables = vocabulary.tables
        self._numbers = itertools.count()
        self._names: dict[tuple[str, str], str] = {}
        self._bodies: dict[str, str] = {}
        self._checked: set[str] = set()

    def definition(self, start: str) -> str:
        return "\n".join([f"start: {start}", *map(": ".join, self._bodies.items())])

    def new_name(self, prefix: str = "r") -> str:
        return f"{prefix}{next(self._numbers)}"

    def define(self, name: str, body: str) -> None:
        self._bodies[name] = body

    def rule(self, body: str, prefix: str = "r") -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = self.new_name(prefix)
            self.define(self._names[prefix, body], body)
        return self._names[prefix, body]

    def lexeme(self, body: str) -> str:
        return self.rule(body, "L")

    def json(self, schema: JsonObject) -> str:
        return self.rule("%json " + compact({**schema, "x-guidance": SPACING}))

    def marker(self, text: str) -> str:
        """A text never matches a special token, so a marker of one token is given by its id."""
        ids = self._tables.tokenize_str(text, parse_special=True)
        return f"<[{ids[0]}]>" if len(ids) == 1 else quoted(text) if text else ""

    def text(self, text: str, marker: str) -> str:
        """The text, with the marker as the special token that it may be."""
        ids = self._tables.tokenize_str(marker, parse_special=True)
        if len(ids) != 1 or not self._tables.is_special_token(ids[0]):
            return quoted(text) if text else ""
        pieces = (quoted(piece) if piece else "" for piece in text.split(marker))
        return f" <[{ids[0]}]> ".join(pieces).strip()

    def check(self, lexeme: str, place: str) -> None:
        """Refuse a lexeme that matches nothing, which llguidance would find only mid-reply."""
        if lexeme in self._checked:
            return
        definition = f'start: {lexeme} "."\n{lexeme}: {self._bodies[lexeme]}'
        parser = llguidance.LLMatcher(self._tables, definition, log_level=0, limits=_QUICK)
        parser.compute_bitmask()
        if parser.is_error():
            cause = parser.get_error().partition("\n")[0]
            cause = "it allows no value" if cause.startswith("NoExtension") else cause
            raise ValueError(f"at {place}: {cause:.300}")
        self._checked.add(lexeme)
