"""Checks of the settings that hold no number, in the forms in which JSON carries them."""

import dataclasses
import itertools
import math
import numbers
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from tokensampler.controls.loops import RepetitionLimit
from tokensampler.controls.thinking import Thinking
from tokensampler.operations import Kind, Op
from tokensampler.stages.settings import LENGTH, bias_amount, token_ids, token_sequences

MOST_PHRASES, LONGEST_PHRASE = 10_000, 1024
MOST_BREAKERS, LONGEST_BREAKER = 64, 40

# llama.cpp's letter for each step of its chain, with the settings that turn its stages on.
STEPS = {
    "e": ("repetition_penalty", "presence_penalty", "frequency_penalty"),
    "d": ("dry_multiplier",),
    "s": ("top_n_sigma",),
    "k": ("top_k",),
    "y": ("typical_p",),
    "p": ("top_p",),
    "m": ("min_p",),
    "x": ("xtc_probability",),
    "t": ("temperature",),
    "a": ("adaptive_target",),
    "f": (),  # tail-free sampling: no stage has it, so it may be listed but not turned on
}
STEP_NAMES = {
    **{"penalties": "e", "dry": "d", "top_n_sigma": "s", "top_k": "k", "min_p": "m", "xtc": "x"},
    **dict.fromkeys(["typ_p", "typical_p", "typical", "typ"], "y"),
    **{"top_p": "p", "nucleus": "p", "temperature": "t", "temp": "t", "adaptive_p": "a"},
    **{"tfs_z": "f", "tfs": "f"},
}
_OWN_STEPS = [*itertools.chain(*STEPS.values()), *(op.keyword for op in Op if op.kind == Kind.CUT)]


class Biases(list[tuple[int | str, float]]):
    """Token ids or texts, each with its amount. One may come twice, and -inf bans."""


def whole(value: Any, depth: int = 3) -> Any:
    """JSON has one kind of number, so 5.0 is 5, also in lists as deep as any setting has them."""
    if depth and isinstance(value, list) and not {float, list}.isdisjoint(map(type, value)):
        return [whole(item, depth - 1) for item in value]
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) <= 2**53
    return int(value) if is_whole else value


def plain_copy(value: Any) -> Any:
    """A copy of a setting's value, with Python's numbers and lists in place of any framework's."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {plain_copy(key): plain_copy(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(plain_copy, value))
    if isinstance(value, set | frozenset):
        return set(map(plain_copy, value))
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | range):
        return list(map(plain_copy, value))
    return value


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be true or false, but is {reprlib.repr(value)}")
    return value


def ids(name: str, value: object) -> tuple[int, ...]:
    return token_ids(name, whole(value))


def sequences(name: str, value: object) -> tuple[tuple[int, ...], ...]:
    return token_sequences(name, whole(value), takes_bare_ids=False)


def texts(name: str, value: object, most: int, longest: int) -> tuple[str, ...]:
    """Each text once. JSON lets half a surrogate pair in, and no tokenizer takes one."""
    allowed = f"{name} must be a list of at most {most:,} texts of 1 to {longest:,} characters"
    if not isinstance(value, list | tuple) or len(value) > most:
        raise ValueError(f"{allowed}, but is {reprlib.repr(value)}")
    for text in value:
        is_text = isinstance(text, str) and 0 < len(text) <= longest
        if not is_text or text.encode(errors="replace").decode() != text:
            raise ValueError(f"{allowed}, but holds {reprlib.repr(text)}")
    return tuple(dict.fromkeys(value))


def phrases(name: str, value: object) -> tuple[str, ...]:
    return texts(name, value, MOST_PHRASES, LONGEST_PHRASE)


def breakers(name: str, value: object) -> tuple[str, ...]:
    return texts(name, value, MOST_BREAKERS, LONGEST_BREAKER)


def message(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a text, but is {reprlib.repr(value)}")
    return Thinking.from_data({"message": value}, None).message


def loop(name: str, value: Any) -> RepetitionLimit | None:
    """vLLM's form, as a limit whose end tokens are yet to be set. A longest pattern of 0 is off."""
    sizes = vars(value) if dataclasses.is_dataclass(value) else value
    keys = "min_count", "min_pattern_size", "max_pattern_size"
    if not isinstance(sizes, Mapping) or sizes.keys() - keys:
        raise TypeError(f"{name} must hold {', '.join(keys)}, but is {reprlib.repr(value)}")
    count, shortest, longest = (LENGTH.check(key, sizes.get(key) or 0) for key in keys)
    if count and sizes.get("max_pattern_size") is None:
        raise ValueError(f"{name} must hold max_pattern_size, without which it is off")
    if not longest:
        return None
    return RepetitionLimit(count, [0], shortest=shortest or 1, longest=longest)


def biases(name: str, value: object) -> Biases:
    """An object or a list of pairs. An object's keys are ids if they spell numbers."""
    if isinstance(value, Mapping):
        value = [(_parsed(int, key), amount) for key, amount in value.items()]
    if not isinstance(value, list | tuple) or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in value
    ):
        raise TypeError(f"{name} must map ids or texts to numbers, but is {reprlib.repr(value)}")
    ids(name, [key for key, _ in value if not isinstance(key, str)])
    texts(name, [key for key, _ in value if isinstance(key, str)], len(value), LONGEST_PHRASE)
    return Biases(
        (key if isinstance(key, str) else int(key), bias_amount(name, _amount(amount)))
        for key, amount in value
    )


def _amount(amount: object) -> object:
    if isinstance(amount, bool):
        return 1 if amount else -math.inf
    return amount if isinstance(amount, numbers.Real) else _parsed(float, amount)


def _parsed(kind: type[float], value: object) -> object:
    try:
        return kind(value) if isinstance(value, str) else value
    except ValueError:
        return value


def order(name: str, value: object) -> tuple[str, ...]:
    """llama.cpp's `samplers`, as our settings' names, which its list may hold too."""
    if not isinstance(value, list | tuple | str) or len(value) > 32:
        raise TypeError(f"{name} must be up to 32 names or letters, but is {reprlib.repr(value)}")
    found: list[str] = []
    for step in value:
        letter = step if isinstance(value, str) else STEP_NAMES.get(str(step).replace("-", "_"))
        if letter not in STEPS and step not in _OWN_STEPS:
            names = ", ".join(STEP_NAMES)
            raise ValueError(f"{name} holds {reprlib.repr(step)}, which is none of {names}")
        found += STEPS.get(letter or "", [step])
    return tuple(found)
