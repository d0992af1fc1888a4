"""`tokensampler run`: run a Python program with our sampler installed in mlx-lm and mlx-vlm.

The program runs in this process, as Python would run it. Nothing here may import NumPy or MLX.
"""

import argparse
import atexit
import builtins
import contextlib
import functools
import glob
import importlib.machinery
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Iterator
from types import CodeType, ModuleType
from typing import NoReturn

from tokensampler.cli.errors import CommandError
from tokensampler.drop_in.installing import install
from tokensampler.drop_in.tally import TALLY

Program = Callable[[], int | str | None]  # it returns what `sys.exit` takes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--quiet] TARGET [ARGS...]"
    add = parser.add_argument
    add("--quiet", action="store_true", help="do not say at exit how many tokens were drawn")
    add(
        "target",
        metavar="TARGET",
        help="a script, or else a console entry point, or else a module; what follows is its own",
    )


def run(args: argparse.Namespace) -> NoReturn:
    install()  # first, since to find a module is to import the packages that hold it
    TALLY.is_on = not args.quiet
    atexit.register(_report, os.getpid())  # before the program's handlers, so that it runs last
    target = args.target
    sys.argv = [target, *args.other_flags]
    program = _script(target) or _entry_point(target) or _module(target)
    if program is None:
        hint = "leave out python and its -m: " if re.fullmatch(r"python[\d.]*", target) else ""
        _refuse(f"{hint}there is no script, console entry point or module {target!r:.200}")
    sys.exit(program())


def _refuse(problem: str) -> NoReturn:
    TALLY.is_on = False
    raise CommandError(problem) from None


def _script(target: str) -> Program | None:
    if not os.path.exists(target) or os.path.isdir(target):
        return None
    path = os.path.abspath(target)
    module = ModuleType("__main__")
    module.__file__ = path
    module.__loader__ = loader = importlib.machinery.SourceFileLoader("__main__", path)
    _look_first_in(os.path.dirname(os.path.realpath(path)))
    try:
        source = loader.get_data(path)
    except OSError as error:
        _refuse(f"cannot read the script ({error})")
    if b"\0" in source:
        _refuse(f"TARGET must be a Python program, but {target!r:.200} is a binary file")
    return functools.partial(_run_as_main, module, loader.source_to_code(source, path))


def _entry_point(target: str) -> Program | None:
    scripts = os.path.dirname(sys.executable)
    _look_first_in(scripts)
    for folder in _packages_that_mention(target):
        from importlib.metadata import Distribution

        entries = Distribution.at(folder).entry_points
        for entry in entries.select(group="console_scripts", name=target):
            if os.path.exists(script := os.path.join(scripts, target)):
                sys.argv[0] = script
            main: Program = entry.load()
            return main
    return None


def _packages_that_mention(target: str) -> Iterator[str]:
    """`importlib.metadata.entry_points` parses every package's, which would double our start-up."""
    for folder in sys.path:
        for path in glob.iglob(os.path.join(glob.escape(folder), "*-info", "entry_points.txt")):
            with contextlib.suppress(OSError), open(path, "rb") as file:
                if os.fsencode(target) in file.read():
                    yield os.path.dirname(path)


def _module(target: str) -> Program | None:
    _look_first_in(os.getcwd())
    spec = _spec(target)
    if spec and spec.submodule_search_locations is not None:
        spec = _spec(f"{target}.__main__")
    code = getattr(spec.loader, "get_code", lambda name: None)(spec.name) if spec else None
    if not spec or not code:
        return None
    module = importlib.util.module_from_spec(spec)
    module.__name__, sys.argv[0] = "__main__", spec.origin or target
    return functools.partial(_run_as_main, module, code)


def _spec(name: str) -> importlib.machinery.ModuleSpec | None:
    if name.endswith(".py") or os.sep in name or "" in name.split(".") or name == "__main__":
        return None
    try:
        return importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return None
        raise  # its package is there, and lacks something that it imports


def _look_first_in(folder: str) -> None:
    """Python starts its path with the folder of what it runs, which so far is this command."""
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = folder


def _run_as_main(module: ModuleType, code: CodeType) -> None:
    """Not runpy, which puts our `__main__` back before the program's threads have ended."""
    sys.modules["__main__"] = module
    vars(module)["__builtins__"] = builtins
    exec(code, vars(module))


def _report(pid: int) -> None:
    is_child = os.getpid() != pid  # a fork inherits exit handlers
    if is_child or not TALLY.is_on or sys.__stderr__ is None:
        return
    # If buffered output cannot be flushed at exit, Python changes the exit status to 120. That
    # status is the program's, so write past the buffer.
    with contextlib.suppress(OSError, ValueError):
        sys.__stderr__.flush()
        os.write(sys.__stderr__.fileno(), f"tokensampler: {TALLY}\n".encode())
