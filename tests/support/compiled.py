"""Compiler output, kept under build/ and made once for each distinct input."""

import hashlib
import subprocess
import tempfile
from pathlib import Path

BUILD = Path(__file__).resolve().parents[2] / "build"


class CompileError(RuntimeError):
    pass


def compiled(folder, command, text="", depends=()):
    """The path of what the command makes, with `text` as its input.

    It is made again if the command, the text or the repr of `depends` changes.
    """
    cache = BUILD / folder
    target = cache / hashlib.sha256(repr((command, text, depends)).encode()).hexdigest()[:24]
    if not target.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            made = Path(scratch, "made")  # so that no other process finds half a file
            done = subprocess.run(
                [*command, "-o", made], input=text, capture_output=True, text=True
            )
            if done.returncode:
                raise CompileError(done.stderr)
            made.replace(target)
    return str(target)
