"""The `tokensampler` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from tokensampler import __version__
from tokensampler.cli.errors import CommandError, Parser, one_line

_COMMANDS = {
    "run": "run a program that is built on mlx-lm or mlx-vlm, with this sampler in it",
    "generate": "stream text from a model through mlx-lm",
    "serve": "serve a model through the OpenAI API, with mlx-lm",
    "check": "check the back ends on this machine, or the sampler on a model's scores",
}
_PASSES_FLAGS_ON = {"serve"}  # to a parser of mlx-lm's flags, which also prints the help


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser(prog="tokensampler", description="Exact, reproducible token sampling.")
    parser.add_argument("--version", action="version", version=f"tokensampler {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            add_help=name not in _PASSES_FLAGS_ON,
            allow_abbrev=False,  # or a new flag would break the scripts that shorten an old one
        )
        if name in argv[:1]:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    ours = _own_count(argv)
    args, others = parser.parse_known_args(argv[:ours])
    if others and args.command not in _PASSES_FLAGS_ON:
        commands.choices[args.command].error(f"unrecognized arguments: {' '.join(others)}")
    args.other_flags = [*others, *argv[ours:]]
    return args


def _own_count(argv: Sequence[str]) -> int:
    """What follows the target of `run` is the target's. argparse would read it, and drop a `--`."""
    words = [place for place, word in enumerate(argv) if not word.startswith("-")]
    return words[1] + 1 if len(words) > 1 and argv[0] == "run" else len(argv)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit status."""
    args = _parse(sys.argv[1:] if argv is None else argv)
    try:
        return int(args.run(args))
    except CommandError as error:
        print(f"tokensampler {args.command}: error: {one_line(str(error))}", file=sys.stderr)
        return 2
    except (KeyboardInterrupt, BrokenPipeError) as error:
        if args.command == "run":  # the program ends as it would without us
            raise
        if isinstance(error, KeyboardInterrupt):
            print(file=sys.stderr)
            return 130
        # The reader has closed the pipe, as `head` does. Python flushes stdout at exit, which would
        # fail again, so point it at the null device.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
