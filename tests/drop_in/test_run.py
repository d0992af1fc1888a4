"""`tokensampler run` on small programs, beside Python's own way of running each."""

import os
import signal
import subprocess
import sys

import pytest

from tests.mlx_lm.processes import ROOT, interruptible

RUN = ["-m", "tokensampler", "run"]
UNUSED = "tokensampler: never used: the program drew no token through make_sampler\n"
ARGUMENTS = ["--quiet", "-h", "--", "--version", "two words", ""]
PROBE = """
import os, sys
print(__name__, __file__, __package__, __spec__ and __spec__.name, sys.argv, sys.path[0])
print(sys.modules["__main__"].__dict__ is globals(), __builtins__, input())
print("to the other stream", file=sys.stderr)
sys.exit(7)
"""


@pytest.fixture
def python(tmp_path):
    def python(*arguments, path=ROOT):
        with interruptible():
            done = subprocess.run(
                [sys.executable, *arguments],
                cwd=tmp_path,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, path]))},
                input="a line\n",
                capture_output=True,
                text=True,
            )
        return done.returncode, done.stdout, done.stderr

    return python


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())

    return write


@pytest.mark.parametrize("target", ["folder/app.py", "-m app", "-m package", "-m package.inner"])
def test_a_program_runs_as_python_runs_it(python, write, target):
    for name in "folder/app.py", "app.py", "package/__main__.py", "package/inner.py":
        write(name, "\ufeff" + PROBE.replace("\n", "\r\n"))
    status, output, errors = python(*target.split(), *ARGUMENTS)
    assert status == 7
    assert python(*RUN, target.split()[-1], *ARGUMENTS) == (7, output, errors + UNUSED)
    assert python(*RUN, "--quiet", target.split()[-1], *ARGUMENTS) == (7, output, errors)


def test_a_script_comes_before_an_entry_point_and_that_before_a_module(python, write, tmp_path):
    def output():
        return python(*RUN, "tool", "x", path=tmp_path / "site")[:2]

    write("tool.py", "print('module')")
    assert output() == (0, "module\n")
    write("site/kit-1.dist-info/METADATA", "Name: kit\nVersion: 1\n")
    write("site/kit-1.dist-info/entry_points.txt", "[console_scripts]\ntool = kit:main\n")
    write("site/kit.py", "import sys\ndef main():\n    print(sys.argv)\n    return 3")
    assert output() == (3, "['tool', 'x']\n")
    write("tool", "print('script')")
    assert output() == (0, "script\n")


@pytest.mark.parametrize(
    "target", ["gone.py", "gone", "gone.too", "json.gone", "os.gone", "email", "./", "", "\x1b[2J"]
)
def test_a_missing_target_is_one_line(python, target):
    status, output, errors = python(*RUN, target)
    assert (status, output) == (2, "")
    assert errors.endswith(f"no script, console entry point or module {target!r}\n")
    assert errors.count("\n") == 1


@pytest.mark.parametrize(
    ("target", "cause"),
    [("python3", "leave out python"), (sys.executable, "a binary file")],
    ids=["name", "path"],
)
def test_the_interpreter_is_no_target(python, target, cause):
    status, _, errors = python(*RUN, target, "-m", "json.tool")
    assert (status, errors.count("\n"), cause in errors) == (2, 1, True)


def test_a_target_that_lacks_a_dependency_is_not_called_missing(python, write):
    write("package/__init__.py", "import absent")
    status, _, errors = python(*RUN, "package.inner")
    assert status == 1
    assert "No module named 'absent'" in errors


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("1 / 0", 1),
        ("raise BrokenPipeError", 1),
        ("raise SystemExit('why')", 1),
        ("import signal; signal.raise_signal(signal.SIGINT)", -signal.SIGINT),
        ("import sys; sys.stderr.close()", 0),
    ],
)
def test_a_program_ends_as_it_would_alone(python, write, code, status):
    write("app.py", code)
    alone, run = python("app.py"), python(*RUN, "app.py")
    assert alone[0] == run[0] == status
    assert run[2].removesuffix(UNUSED).splitlines()[-1:] == alone[2].splitlines()[-1:]


def test_nothing_heavy_is_imported_and_no_signal_is_taken(python, write):
    write(
        "app.py",
        "import signal, sys\n"
        "print({'numpy', 'mlx', 'mlx_lm', 'tokensampler._core'} & set(sys.modules))\n"
        "print(list(map(signal.getsignal, range(1, 32))))",
    )
    assert python(*RUN, "app.py")[:2] == python(*RUN, "app")[:2] == python("app.py")[:2]


# An mlx-lm that imports at once. A thread draws after the main one has ended.
LATE_DRAWS = """
import atexit, os, pickle, sys, threading
import numpy as np
from mlx_lm.sample_utils import make_sampler

class Own:
    pass

def draw():
    threading.main_thread().join()
    pickle.dumps(Own())
    sampler = make_sampler(0.7)
    sampler(np.zeros((1000, 2, 5)))
    sampler.sample_target(np.zeros((3, 5)), row_ids=[0] * 3, positions=[0] * 3)
    sampler.replace(backend="reference")(np.zeros(5))

if os.fork() == 0:
    sys.exit()
os.wait()
atexit.register(print, "its last words", file=sys.stderr)
threading.Thread(target=draw).start()
"""


def test_the_last_line_counts_every_token(python, write):
    write("mlx_lm/__init__.py", "")
    write("mlx_lm/sample_utils.py", "def make_sampler(temp=0.0): pass")
    write("app.py", LATE_DRAWS)
    status, _, errors = python("-W", "ignore", *RUN, "app.py")
    counts = "2,003 tokens on the cpu back end and 1 token on the reference back end"
    assert (status, errors) == (0, f"its last words\ntokensampler: drew {counts}\n")
