"""What the built-in controls have in common."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from tokensampler.stages.base import Stage
from tokensampler.stages.settings import Rule
from tokensampler.typing import Tokenizer

ControlT = TypeVar("ControlT", bound="Control")


class Control(Stage):
    """A stage that acts before the chain, and so has no operation in it.

    Its arguments, but for the tokenizer, are its fields whose names start with a letter.
    """

    def as_data(self) -> dict[str, object]:
        """Its arguments as JSON holds them, without a tokenizer or a sampler."""
        return {name: _as_json(x) for name, x in self._arguments().items() if name != "sampler"}

    @classmethod
    def from_data(
        cls: type[ControlT], data: Mapping[str, Any], tokenizer: Tokenizer | None, **more: object
    ) -> ControlT:
        """The control that gave this data. Without a tokenizer, it serves only to check it."""
        return cls(**data, **more)

    def _arguments(self) -> dict[str, object]:
        names = (field.name for field in dataclasses.fields(self))
        return {name: getattr(self, name) for name in names if not name.startswith("_")}

    def _is_off(self) -> bool:
        return False


class NoTokenizer:
    """Stands in while a control's data is checked. It encodes any text as a single id."""

    def __len__(self) -> int:
        return 0

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return [int.from_bytes(text.encode(), "little") % 0xFFFFFD] if text else []

    def decode(self, ids: list[int], /) -> str:
        return ""


def one_number(rule: Rule, name: str, value: object) -> int:
    """A control follows one request, so its settings are not per row."""
    checked = rule.check(name, value)
    if not isinstance(checked, int):
        raise TypeError(f"{name} must be {rule.allowed}, but is {value!r:.60}")
    return checked


def _as_json(value: object) -> object:
    return list(map(_as_json, value)) if isinstance(value, tuple) else value
