"""`tokensampler serve`: mlx-lm's server, with its own flags and routes, and our sampler."""

import argparse
import functools
import sys
import types

from tokensampler.cli.errors import CommandError, Parser, import_extra


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """None of our own: mlx-lm parses `args.other_flags`."""


def run(args: argparse.Namespace) -> int:
    version = import_extra("mlx_lm", "mlx").__version__
    stock = import_extra("mlx_lm.server", "mlx")
    from tokensampler.mlx_lm.server_support import SUPPORTED, moved_names

    if moved := moved_names(stock):
        raise CommandError(
            f"the server of mlx-lm {version} has changed in {', '.join(moved)}; the supported "
            f"version is {SUPPORTED}: pip install 'mlx-lm=={SUPPORTED}'"
        )
    from tokensampler.mlx_lm import server

    # mlx-lm's main() builds its parser itself, and reads sys.argv.
    parser = functools.partial(Parser, prog="tokensampler serve")
    parsing = types.SimpleNamespace(**vars(argparse) | {"ArgumentParser": parser})
    with (
        server.replaced(stock, argparse=parsing),
        server.replaced(sys, argv=[*sys.argv[:1], *args.other_flags]),
    ):
        try:
            server.main()
        except server.StartError as error:
            raise CommandError(str(error)) from error
    return 0
