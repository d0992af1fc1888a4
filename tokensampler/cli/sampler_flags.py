"""A flag for each keyword of Sampler, and the sampler that those flags stand for."""

import argparse
import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from tokensampler import Sampler
from tokensampler.cli.errors import CommandError
from tokensampler.settings.config import read_config, unused_if_greedy
from tokensampler.settings.dialects import ORDERS
from tokensampler.settings.table import KEYWORDS

DEFAULT_TEMPERATURE = 0.7

# The keywords that make no stage.
_OPTIONS: dict[str, dict[str, Any]] = {
    "order": {"choices": list(ORDERS), "help": "whose order of stages (default: transformers)"},
    "seed": {"type": int, "help": "from 0 to 2^64 - 1 (default: a new one each time)"},
    "vocab_size": {"type": int, "metavar": "N", "help": "mask the ids from this one on"},
    "backend": {"metavar": "NAME", "help": "where to draw (default: auto)"},
    "on_invalid": {"choices": ["warn", "raise", "ignore"], "help": "for NaN, +inf or no token"},
}


class Noted(argparse.Action):
    """Stores a value, and notes in `given` that it is not the flag's default."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        setattr(namespace, self.dest, values)
        namespace.given = {*namespace.given, self.dest}


def _json(example: str, bare_list: bool = False) -> Callable[[str], object]:
    def parse(text: str) -> object:
        is_bare = bare_list and not text.lstrip().startswith("[")
        try:
            return json.loads(f"[{','.join(text.replace(',', ' ').split())}]" if is_bare else text)
        except (ValueError, RecursionError):
            raise argparse.ArgumentTypeError(f"{text!r:.60} is not of the form {example}") from None

    return parse


_KINDS: dict[str, dict[str, Any]] = {
    "number": {"action": Noted, "type": float, "metavar": "X"},
    "count": {"action": Noted, "type": int, "metavar": "N"},
    "flag": {"action": argparse.BooleanOptionalAction},
    "ids": {"type": _json("1,2,3", bare_list=True), "metavar": "ID,ID"},
    "sequences": {"type": _json("[[1, 2], [3]]"), "metavar": "[[ID,ID],[ID]]"},
    "bias": {"type": _json('{"97": -100}'), "metavar": '{"ID":X}'},
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the keywords of Sampler").add_argument
    for name, keyword in KEYWORDS.items():
        spellings = [_flag(name), "--temp"] if name == "temperature" else [_flag(name)]
        add(*spellings, help=keyword.help.replace("%", "%%"), **_KINDS[keyword.form])
    for name, arguments in _OPTIONS.items():
        add(_flag(name), **arguments)
    parser.set_defaults(temperature=DEFAULT_TEMPERATURE, given=set())


def checked_keywords(args: argparse.Namespace) -> dict[str, Any]:
    """Those of the flags that were given. Check them before a model takes minutes to load."""
    keywords = {name: getattr(args, name) for name in (*KEYWORDS, *_OPTIONS)}
    keywords = {name: value for name, value in keywords.items() if value is not None}
    if "temperature" not in args.given:
        del keywords["temperature"]
    for name, value in keywords.items():
        try:
            Sampler(**{"end_tokens": [0], name: value})
        except (TypeError, ValueError) as error:
            raise CommandError(f"{_flag(name)}: {error}") from error
    return keywords


def plain_sampler(keywords: dict[str, Any], end_tokens: Collection[int]) -> Sampler:
    defaults: dict[str, Any] = {
        "temperature": DEFAULT_TEMPERATURE,
        "end_tokens": sorted(end_tokens) or None,
    }
    try:
        return Sampler(**defaults | keywords)
    except ValueError as error:
        raise CommandError(str(error)) from error


def model_settings(folder: Path) -> dict[str, Any]:
    try:
        return read_config(folder)
    except FileNotFoundError:
        raise CommandError("--defaults model: the model has no generation_config.json") from None
    except (OSError, ValueError) as error:
        raise CommandError(f"--defaults model: {error}") from error


def model_sampler(
    saved: dict[str, Any], keywords: dict[str, Any], end_tokens: Collection[int]
) -> Sampler:
    """A flag replaces the config's setting, and one for sampling turns sampling on."""
    overrides = {"end_tokens": sorted(end_tokens) or None} | keywords
    overrides.pop("order", None)  # it can only be that of transformers
    if unused_if_greedy(keywords):
        overrides["do_sample"] = True
    try:
        return Sampler.from_generation_config(saved, **overrides)
    except (TypeError, ValueError) as error:
        cause = str(error).partition(". To go on without")[0]  # that cure is for Python
        raise CommandError(f"--defaults model: {cause}") from error


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
