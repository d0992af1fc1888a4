"""`tokensampler generate`: stream a model's answer through mlx-lm."""

import argparse
import io
import sys
from typing import TYPE_CHECKING

from tokensampler import Sampler
from tokensampler.cli.errors import CommandError, import_extra, loading
from tokensampler.extras import model_source
from tokensampler.terminal import escape_controls

if TYPE_CHECKING:
    from mlx_lm.tokenizer_utils import TokenizerWrapper

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "seed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", help="a user's message, or the text to continue if there is no chat template")
    add("--model", default=DEFAULT_MODEL, help="a name or a folder (default: %(default)s)")
    add("--temperature", "--temp", type=float, default=0.7, help="0 is greedy (default: 0.7)")
    add("--top-k", type=int, help="keep the k best tokens")
    add("--top-p", type=float, help="keep the fewest best tokens whose probabilities add up to p")
    add("--min-p", type=float, help="keep tokens at least p times as likely as the best")
    add("--seed", type=int, help="from 0 to 2^64 - 1 (default: a new one each time)")
    add("--max-tokens", type=int, default=100, help="the most to write (default: %(default)s)")
    add("--explain", action="store_true", help="show what each stage did for each token")


def run(args: argparse.Namespace) -> int:
    sampler = _sampler(args)
    mlx_lm = import_extra("mlx_lm", "mlx")
    from tokensampler.cli.explaining import ExplainingPair
    from tokensampler.mlx_lm.pair import Pair

    with loading(args.model):
        model, tokenizer = mlx_lm.load(model_source(args.model))
        prompt = _encode(tokenizer, args.prompt)
    pair = ExplainingPair(sampler, prompt, tokenizer) if args.explain else Pair(sampler, prompt)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model writes in any script

    text = ""
    responses = mlx_lm.stream_generate(model, tokenizer, prompt, args.max_tokens, **pair.kwargs())
    for response in responses:
        text += response.text
        if isinstance(pair, ExplainingPair):
            print(pair.explanations.popleft(), end="\n\n", flush=True)
        else:
            print(escape_controls(response.text), end="", flush=True)
    print(escape_controls(text) if args.explain else "")
    return 0


def _sampler(args: argparse.Namespace) -> Sampler:
    """Check the flags before the model is loaded, which can take minutes."""
    if args.max_tokens < 1:
        raise CommandError(f"--max-tokens must be 1 or more, but is {args.max_tokens}")
    settings = {name: getattr(args, name) for name in _SETTINGS}
    for name, value in settings.items():
        try:
            Sampler(**{name: value})
        except ValueError as error:
            raise CommandError(f"--{name.replace('_', '-')}: {error}") from error
    try:
        args.prompt.encode()
    except UnicodeEncodeError:
        raise CommandError("the prompt has bytes that are not text in this locale") from None
    return Sampler(**settings)


def _encode(tokenizer: "TokenizerWrapper", prompt: str) -> list[int]:
    if tokenizer.has_chat_template:
        messages = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    else:
        ids = tokenizer.encode(prompt)
    if not ids:
        raise CommandError("the prompt is empty, and this model has no token to start from")
    return list(ids)
