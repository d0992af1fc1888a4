"""A flag for each keyword of Sampler, DRY and the controls, and the sampler that they stand for."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokensampler import RepetitionLimit, Sampler
from tokensampler.cli.errors import CommandError, positive
from tokensampler.settings import SettingError, Settings, config, eos_tokens, sampler_arguments
from tokensampler.settings.dialects import GENERATION_CONFIG, ORDERS, Dialect, Span
from tokensampler.settings.table import ENTRIES, KEYWORDS
from tokensampler.typing import Tokenizer

DEFAULT_TEMPERATURE = 0.7

# The keywords that make no stage.
_OPTIONS: dict[str, dict[str, Any]] = {
    "order": {"choices": list(ORDERS), "help": "whose order of stages (default: transformers)"},
    "seed": {"type": int, "help": "from 0 to 2^64 - 1 (default: a new one each time)"},
    "vocab_size": {"type": int, "metavar": "N", "help": "mask the ids from this one on"},
    "backend": {"metavar": "NAME", "help": "where to draw (default: auto)"},
    "on_invalid": {"choices": ["warn", "raise", "ignore"], "help": "for NaN, +inf or no token"},
}
# The flags that are no keyword of Sampler, each with its setting.
_MORE = {
    **{name: name for name in ENTRIES if name.startswith("dry_")},
    "thinking_budget": "thinking_budget",
    "thinking_message": "reasoning_budget_message",
    "banned_phrase": "banned_strings",
    "repetition_limit": "repetition_detection",
}


class Default(float):
    """A flag's default. Unlike the same number typed by the user, it gives way to the model's."""


def _json(example: str, bare_list: bool = False) -> Callable[[str], object]:
    def parse(text: str) -> object:
        is_bare = bare_list and not text.lstrip().startswith("[")
        try:
            return json.loads(f"[{','.join(text.replace(',', ' ').split())}]" if is_bare else text)
        except (ValueError, RecursionError):
            raise argparse.ArgumentTypeError(f"{text!r:.60} is not of the form {example}") from None

    return parse


_KINDS: dict[str, dict[str, Any]] = {
    "number": {"type": float, "metavar": "X"},
    "count": {"type": int, "metavar": "N"},
    "flag": {"action": argparse.BooleanOptionalAction},
    "ids": {"type": _json("1,2,3", bare_list=True), "metavar": "ID,ID"},
    "sequences": {"type": _json("[[1, 2], [3]]"), "metavar": "[[ID,ID],[ID]]"},
    "bias": {"type": _json('{"97": -100}'), "metavar": '{"ID":X}'},
    "text": {"metavar": "TEXT"},
    "texts": {"type": _json('["a", "b"]'), "metavar": '["A","B"]'},
}
_OWN_FORMS: dict[str, dict[str, Any]] = {
    "banned_phrase": {
        "action": "append",
        "metavar": "TEXT",
        "help": "Keep this out of the text, in any case. Give it once for each phrase.",
    },
    "repetition_limit": {
        "type": int,
        "metavar": "N",
        "help": "End the thought, or else the text, at N copies of a pattern in a row.",
    },
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the keywords of Sampler").add_argument
    for name, keyword in KEYWORDS.items():
        spellings = [_flag(name), "--temp"] if name == "temperature" else [_flag(name)]
        add(*spellings, help=keyword.help.replace("%", "%%"), **_KINDS[keyword.form])
    for name, arguments in _OPTIONS.items():
        add(_flag(name), **arguments)
    add = parser.add_argument_group("DRY and the controls").add_argument
    for name, entry in ((name, ENTRIES[setting]) for name, setting in _MORE.items()):
        add(_flag(name), **_OWN_FORMS.get(name) or {"help": entry.help, **_KINDS[entry.form]})
    for name in "shortest", "longest":
        text = f"The tokens of the {name} such pattern (default: %(default)s)."
        default = getattr(RepetitionLimit, name)
        add(f"--repetition-{name}", type=positive, default=default, metavar="N", help=text)
    parser.set_defaults(temperature=Default(DEFAULT_TEMPERATURE))


def check(args: argparse.Namespace) -> None:
    """Refuse bad flags now, before a model takes minutes to load."""
    for name, value in _keywords(args).items():
        try:
            Sampler(**{"end_tokens": [0], name: value})
        except (TypeError, ValueError, RuntimeError) as error:  # the last for a missing GPU
            raise CommandError(f"{_flag(name)}: {error}") from error
    try:
        Settings.read(_more(args), _with_more(GENERATION_CONFIG))
    except SettingError as error:
        raise CommandError(f"{_flag(error.field)} {error.problem}") from error


def sampler_and_limit(
    args: argparse.Namespace, tokenizer: Tokenizer, folder: Path | None
) -> tuple[Sampler, int]:
    """The sampler, and the most tokens to write. `folder` is given for `--defaults model`."""
    keywords, limit = _keywords(args), int(args.max_tokens)
    options = {name: keywords.pop(name) for name in _OPTIONS if name in keywords}
    dialect = ORDERS[options.pop("order", "transformers")]
    try:
        keywords.setdefault("end_tokens", sorted(eos_tokens(tokenizer)) or None)
        if folder is None:
            keywords.setdefault("temperature", DEFAULT_TEMPERATURE)
        else:
            saved = config.read_config(folder)
            dialect, keywords = GENERATION_CONFIG, _over_config(saved, keywords)
            options.setdefault("seed", saved.get("seed"))
            if isinstance(args.max_tokens, Default):
                limit = saved.get("max_new_tokens", limit)
            if type(limit) is not int or limit < 1:
                raise ValueError(f"max_new_tokens must be 1 or more, not {limit!r:.60}")
        dialect = _with_more(dialect)
        settings = Settings.read(keywords | _more(args), dialect)
        return Sampler(**sampler_arguments(settings, dialect, tokenizer) | options), limit
    except FileNotFoundError:
        raise CommandError("--defaults model: the model has no generation_config.json") from None
    except (OSError, TypeError, ValueError) as error:
        if isinstance(error, SettingError) and error.field in _MORE:
            raise CommandError(f"{_flag(error.field)} {error.problem}") from error
        cause = str(error).partition(". To go on without")[0]  # that cure is for Python
        raise CommandError(cause if folder is None else f"--defaults model: {cause}") from error


def _over_config(saved: dict[str, Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """A flag replaces the config's setting, and one for sampling turns sampling on."""
    samples = bool(config.unused_if_greedy(keywords)) or saved.get("do_sample")
    if samples is None and (unused := config.unused_if_greedy(saved | keywords)):
        note = f"the model's config has no do_sample, so {', '.join(unused)} would do nothing"
        print(f"{note}: give --temperature to sample", file=sys.stderr)
    return config.in_our_names(config.overridden(saved, keywords | {"do_sample": samples}))


def _keywords(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords of Sampler whose flags were given."""
    keywords = {name: getattr(args, name) for name in (*KEYWORDS, *_OPTIONS)}
    return {name: x for name, x in keywords.items() if not isinstance(x, Default | None)}


def _more(args: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(args, name) for name in _MORE}
    if args.repetition_limit is not None:
        given["repetition_limit"] = {
            "min_count": args.repetition_limit,
            "min_pattern_size": args.repetition_shortest,
            "max_pattern_size": args.repetition_longest,
        }
    return given


def _with_more(dialect: Dialect) -> Dialect:
    spans = (Span("dry_penalty_last_n", -1, -1),)
    return dataclasses.replace(
        dialect, names={**dialect.names, **_MORE}, spans=spans, unsupported={}
    )


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
