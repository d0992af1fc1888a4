"""Failures that a user can put right, which end a command with one line and no traceback."""

import argparse
import contextlib
import importlib
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from tokensampler.extras import needs_extra
from tokensampler.terminal import escape_controls


class CommandError(Exception):
    """Ends the command with this message and exit status 2."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {one_line(message)} (see {self.prog} --help)\n")


def positive(text: str) -> int:
    """The type of a flag that counts."""
    if not re.fullmatch(r"0*[1-9]\d{0,8}", text):
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, but is {text!r}")
    return int(text)


def one_line(message: str) -> str:
    return escape_controls(" ".join(message.split()))


def import_extra(module: str, extra: str) -> Any:
    """A module that comes with one of the package's extras."""
    try:
        with needs_extra(extra):
            return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise CommandError(str(error)) from error
    except ImportError as error:
        raise CommandError(f"{module} is installed but does not load ({error})") from error


@contextlib.contextmanager
def loading(model: str) -> Iterator[None]:
    """Report any failure inside as that of the model: loaders raise all kinds of exception."""
    try:
        yield
    except CommandError:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        raise CommandError(f"cannot load the model {model!r} ({reason})") from error
