"""`tokensampler generate`: stream a model's answer through mlx-lm."""

import argparse
import io
import json
import sys
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from tokensampler import Explanation, InvalidScoresError
from tokensampler.cli import sampler_flags
from tokensampler.cli.errors import CommandError, import_extra, loading
from tokensampler.extras import model_source
from tokensampler.terminal import escape_controls

if TYPE_CHECKING:
    import mlx.core as mx
    from mlx_lm.generate import GenerationResponse
    from mlx_lm.tokenizer_utils import TokenizerWrapper

    from tokensampler.grammar import Grammar
    from tokensampler.mlx_lm.pair import Pair

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "prompt",
        nargs="?",
        help="a user's message, or the text to continue if there is no chat template "
        "(default: standard input)",
    )
    add("--system", metavar="TEXT", help="a system message")
    add("--model", default=DEFAULT_MODEL, help="a name or a folder (default: %(default)s)")
    add(
        "--defaults",
        choices=["model"],
        help="start from the model's generation_config.json (default: a temperature of "
        f"{sampler_flags.DEFAULT_TEMPERATURE} and nothing else)",
    )
    add(
        "--max-tokens",
        type=int,
        default=sampler_flags.Default(100),
        metavar="N",
        help="the most to write (default: %(default)d)",
    )
    add("--json-schema", metavar="FILE", help="write JSON that is valid under this schema")
    add("--explain", action="store_true", help="show what each stage did for each token")
    sampler_flags.add_flags(parser)


def run(args: argparse.Namespace) -> int:
    sampler_flags.check(args)
    _check_flags(args)
    schema = None if args.json_schema is None else _read_schema(args.json_schema)
    text = _prompt_text(args.prompt)
    mlx_lm = import_extra("mlx_lm", "mlx")
    from tokensampler.mlx_lm import generation_kwargs

    with loading(args.model):
        model, tokenizer = mlx_lm.load(model_source(args.model))
        prompt = _encode(tokenizer, args.system, text)
    folder = _folder(args.model) if args.defaults else None
    sampler, max_tokens = sampler_flags.sampler_and_limit(args, tokenizer, folder)
    grammar = None if schema is None else _grammar(schema, tokenizer)
    explanations: deque[Explanation] = deque()  # mlx-lm draws ahead of what it yields

    def explain(tokens: "mx.array", scores: "mx.array") -> "mx.array":
        if not pair.finished:
            explanations.append(pair.generation.fork().explain(scores, tokenizer=tokenizer))
        return scores

    own = [explain] if args.explain else []
    kwargs = generation_kwargs(sampler, prompt=prompt, grammar=grammar, logits_processors=own)
    pair = kwargs["sampler"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model writes in any script

    responses = mlx_lm.stream_generate(model, tokenizer, prompt, max_tokens, **kwargs)
    last = _write(responses, pair, grammar, explanations)
    if grammar is not None and last.finish_reason != "stop":
        print(f"the JSON is cut short: raise --max-tokens above {max_tokens}", file=sys.stderr)
        return 1
    return 0


def _check_flags(args: argparse.Namespace) -> None:
    if args.max_tokens < 1:
        raise CommandError(f"--max-tokens must be 1 or more, but is {args.max_tokens}")
    if args.defaults and args.order not in (None, "transformers"):
        raise CommandError("--order cannot go with --defaults model, which has transformers' order")
    _check_text("--system", args.system or "")


def _check_text(name: str, text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise CommandError(f"{name} has bytes that are not text in this locale") from None
    return text


def _prompt_text(given: str | None) -> str:
    """The argument, or else standard input less the line ends that close it."""
    if given is not None and given != "-":
        return _check_text("the prompt", given)
    piped = ""
    if sys.stdin is not None and (given or not sys.stdin.isatty()):
        try:
            piped = sys.stdin.read().removeprefix("\ufeff").replace("\r\n", "\n").rstrip("\n")
        except (OSError, UnicodeDecodeError) as error:
            raise CommandError(f"cannot read the prompt from standard input ({error})") from None
    if not piped:
        raise CommandError("give a prompt, as an argument or on standard input")
    return _check_text("the prompt", piped)


def _read_schema(path: str) -> str:
    import_extra("llguidance", "grammar")
    from tokensampler.grammar.schema import SAVED_LIMIT, schema_text

    try:
        with Path(path).expanduser().open("rb") as file:
            return schema_text(file.read(SAVED_LIMIT + 1))
    except (OSError, TypeError, ValueError) as error:
        raise CommandError(f"--json-schema: {error}") from error


def _grammar(schema: str, tokenizer: "TokenizerWrapper") -> "Grammar":
    from tokensampler.grammar import Grammar

    try:
        return Grammar.json_schema(schema, tokenizer, thinking=tokenizer.has_thinking)
    except (TypeError, ValueError) as error:
        raise CommandError(f"--json-schema: {error}") from error


def _encode(tokenizer: "TokenizerWrapper", system: str | None, prompt: str) -> list[int]:
    if tokenizer.has_chat_template:
        roles = {"system": system, "user": prompt}
        messages = [{"role": r, "content": text} for r, text in roles.items() if text is not None]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    elif system is not None:
        raise CommandError("--system needs a model with a chat template")
    else:
        ids = tokenizer.encode(prompt)
    if not ids:
        raise CommandError("the prompt is empty, and this model has no token to start from")
    return list(ids)


def _folder(model: str) -> Path:
    """Where a model that has been loaded lies."""
    from mlx_lm.utils import hf_repo_to_path

    source = Path(model_source(model))
    return source if source.is_dir() else Path(hf_repo_to_path(model))


def _write(
    responses: Iterable["GenerationResponse"],
    pair: "Pair",
    grammar: "Grammar | None",
    explanations: deque[Explanation],
) -> "GenerationResponse":
    """Print the text and then, however it ends, the seed. The result is the last response."""
    held, last = "", None
    # Under a schema the thinking goes to standard error, which leaves the output valid JSON.
    matcher = None if grammar is None else grammar.matcher(pair.generation.prompt)
    try:
        for last in responses:
            thinking = False
            if matcher is not None:
                thinking = matcher.is_thinking
                matcher.append([last.token])
                thinking |= matcher.is_thinking
            piece = (
                escape_controls(last.text) if grammar is None or thinking else _as_json(last.text)
            )
            if explanations:
                print(explanations.popleft(), end="\n\n", flush=True)
                held += piece
            else:
                print(piece, end="", flush=True, file=sys.stderr if thinking else sys.stdout)
        print(held, flush=True)
    except InvalidScoresError as error:
        raise CommandError(str(error)) from error
    finally:
        if last is not None:
            speed = f"{last.generation_tokens} tokens, {last.generation_tps:.1f} tokens a second"
            print(f"seed {pair.seed}, {speed}", file=sys.stderr)
    return last


def _as_json(piece: str) -> str:
    """With what a terminal would act on, or cannot show, in the escapes of JSON."""
    is_unicode = (sys.stdout.encoding or "utf").lower().startswith("utf")
    return "".join(
        letter
        if escape_controls(letter) == letter and (is_unicode or letter.isascii())
        else json.dumps(letter)[1:-1]
        for letter in piece
    )
