"""`tokensampler serve`: an OpenAI-compatible server, with mlx-lm's flags and some of its own."""

import argparse
import json
import os
import re
from collections.abc import Callable
from decimal import Decimal

from tokensampler.cli.errors import CommandError, Parser, import_extra, positive

API_KEY_VARIABLE = "TOKENSAMPLER_API_KEY"
_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Our own flags. The rest are parsed apart, so that a shortened one keeps its meaning."""
    add = parser.add_argument_group("tokensampler's own options").add_argument
    add(
        "--api-key",
        default=os.environ.get(API_KEY_VARIABLE),
        help=f"refuse requests without this bearer token (default: ${API_KEY_VARIABLE}, or none)",
    )
    add("--only-model", action="store_true", help="refuse other models, adapters and drafts")
    add(
        "--defaults",
        choices=["mlx-lm", "model"],
        default="mlx-lm",
        help="with 'model', absent settings come from its generation_config.json, and the presence "
        "and frequency penalties count the whole answer and not the prompt (default: %(default)s)",
    )
    add(
        "--max-body-size",
        type=_size,
        default="64MB",
        metavar="SIZE",
        help="the largest request, in bytes, KB, MB or GB (default: %(default)s)",
    )
    for flag, metavar, default, meaning in [
        ("--max-requests", "N", 512, "how many requests may run or wait at once"),
        ("--idle-timeout", "SECONDS", 10, "how long a connection may stall or lie idle"),
        ("--stuck-after", "SECONDS", 120, "how long a step may take before /health fails"),
    ]:
        text = f"{meaning} (default: %(default)s)"
        add(flag, type=positive, default=default, metavar=metavar, help=text)


def add_mlx_lm_flags(parser: argparse.ArgumentParser) -> None:
    """Those of `mlx_lm.server`, with its defaults."""
    valued: list[tuple[str, Callable[[str], object], object, str]] = [
        ("--model", str, None, "the model's folder, or its name on Hugging Face"),
        ("--adapter-path", str, None, "a folder with an adapter for it"),
        ("--host", str, "127.0.0.1", "the address to listen on"),
        ("--port", int, 8080, "the port to listen on"),
        ("--allowed-origins", _origins, _Unlisted("*"), "with commas, the only pages to serve"),
        ("--draft-model", str, None, "a model for speculative decoding"),
        ("--num-draft-tokens", int, 3, "how many tokens it drafts in a round"),
        ("--chat-template", str, "", "a template in place of the model's"),
        ("--chat-template-args", json.loads, "{}", "the template's variables, as JSON"),
        ("--temp", float, 0.0, "the temperature, unless a request has one"),
        ("--top-p", float, 1.0, "top-p, unless a request has one"),
        ("--top-k", int, 0, "top-k, unless a request has one"),
        ("--min-p", float, 0.0, "min-p, unless a request has one"),
        ("--max-tokens", int, 512, "the limit of an answer, unless a request has one"),
        ("--decode-concurrency", int, 32, "how many choices are written at once"),
        ("--prompt-concurrency", int, 8, "how many prompts are read at once"),
        ("--prefill-step-size", int, 2048, "how many tokens of a prompt are read in a step"),
        ("--prompt-cache-size", int, 10, "how many prompts' KV caches are kept"),
        ("--prompt-cache-bytes", _decimal_size, None, "their limit, in bytes, MB or GB"),
        ("--kv-bits", int, None, "quantise the KV cache, and so serve one request at a time"),
        ("--kv-group-size", int, 64, "the size of a quantised group"),
        ("--quantized-kv-start", int, 5000, "the position from which it is quantised"),
    ]
    for flag, kind, default, meaning in valued:
        text = meaning if default in (None, "", "*") else f"{meaning} (default: %(default)s)"
        parser.add_argument(flag, type=kind, default=default, help=text)
    levels = ["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"]
    parser.add_argument("--log-level", choices=levels, default="INFO", help="(default: INFO)")
    for flag, meaning in [
        ("--trust-remote-code", "run the code that comes with a model"),
        ("--use-default-chat-template", "for a tokenizer that has no template of its own"),
        ("--pipeline", "under mlx.launch, give each rank whole layers"),
    ]:
        parser.add_argument(flag, action="store_true", help=meaning)


class _Unlisted(str):
    """The default lets any page chat, as "*" does, but only a flag that is given vouches for it."""


def _origins(text: str) -> list[str] | None:
    """As browsers send them. argparse passes a default that is a text through here too."""
    if isinstance(text, _Unlisted):
        return None
    return [origin.strip().rstrip("/") for origin in text.split(",")]


def _decimal_size(text: str) -> int:
    """As in mlx-lm, whose MB is a million bytes."""
    if not (match := re.fullmatch(r"(\d+\.?\d*|\.\d+) *(?:([MG])B?)?", text.strip().upper())):
        raise argparse.ArgumentTypeError(f"must be a size such as 4GB, but is {text!r}")
    return int(Decimal(match[1]) * {None: 1, "M": 10**6, "G": 10**9}[match[2]])


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([KMG])I?)?B?", text.strip().upper())
    if not match or (size := int(float(match[1]) * _UNITS[match[2] or ""])) < 1:
        raise argparse.ArgumentTypeError(f"must be a size such as 64MB, but is {text!r}")
    return size


def run(args: argparse.Namespace) -> int:
    version = import_extra("mlx_lm", "mlx").__version__
    stock = import_extra("tokensampler.server.model.stock", "mlx")
    if moved := stock.moved_names():
        raise CommandError(
            f"the server of mlx-lm {version} has changed in {', '.join(moved)}; the supported "
            f"version is {stock.SUPPORTED}: pip install 'mlx-lm=={stock.SUPPORTED}'"
        )
    server = import_extra("tokensampler.server.run", "mlx")
    from tokensampler.server.errors import StartError
    from tokensampler.server.model.models import DEFAULT_FLAGS

    parser = Parser(prog="tokensampler serve", description="An OpenAI-compatible server.")
    add_mlx_lm_flags(parser)
    if {"-h", "--help"} & set(args.other_flags):
        add_arguments(parser)
    # argparse sets no default for a name that the namespace already has. So after a parse into this
    # one, only the flags that were given are not None.
    unset = argparse.Namespace(**dict.fromkeys(DEFAULT_FLAGS))
    parser.parse_args(args.other_flags, unset)
    flags = parser.parse_args(args.other_flags, args)
    flags.given = [name for name in DEFAULT_FLAGS if getattr(unset, name) is not None]
    if flags.only_model and flags.model is None:
        parser.error("--only-model needs --model")
    if flags.api_key is not None and not re.fullmatch(r"[!-~]+", flags.api_key):
        parser.error(f"--api-key or {API_KEY_VARIABLE} must be printable ASCII with no spaces")
    for name in "decode_concurrency", "prompt_concurrency", "prefill_step_size":
        if getattr(flags, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be 1 or more")
    try:
        server.serve(flags)
    except StartError as error:
        raise CommandError(str(error)) from error
    return 0
