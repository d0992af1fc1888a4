"""Programs, seeds and pickles from the release still work. If one fails, mend the package."""

import pickle
import subprocess
import sys

import pytest

from tests.released import commands, core, in_mlx_lm, in_transformers, pickles, surface  # noqa: F401
from tests.released.answers import FIRST, plain

ANSWERS, CASES = FIRST.read_answers(), FIRST.cases


def recorded(kind):
    return [name.partition(" ")[2] for name in ANSWERS if name.startswith(f"{kind} ")]


SEEDED = [
    pytest.param(name, marks=[pytest.mark.slow] if name.startswith("commands.serve") else [])
    for name in sorted({*CASES, *(name for name in ANSWERS if " " not in name)})
]


@pytest.mark.filterwarnings("ignore:deprecated")  # openai's text completions
@pytest.mark.parametrize("name", SEEDED)
def test_a_seed_gives_the_released_tokens(name):
    assert plain(CASES[name]()) == ANSWERS[name]


@pytest.mark.parametrize("name", recorded("signature"))
def test_a_released_signature_holds(name):
    assert list(surface.breaks(ANSWERS[f"signature {name}"], surface.describe(name))) == []


@pytest.mark.parametrize("command", recorded("flags"))
def test_released_flags_hold(command):
    now = plain(surface.flags(command))
    assert list(surface.breaks_in_flags(ANSWERS[f"flags {command}"], now)) == []


@pytest.mark.parametrize("name", recorded("pickle"))
def test_a_released_pickle_opens_whole_and_goes_on(name):
    was = ANSWERS[f"pickle {name}"]
    seen = plain(pickles.look_at(pickle.loads(FIRST.read_pickles()[name])))
    assert {key: seen.get(key, "gone") for key in was} == was


@pytest.mark.parametrize(
    ("function", "is_break"),
    [
        (lambda a, b=1, *, c=2: 0, False),
        (lambda a, b=1, d=0, *, e=0, c=2, **more: 0, False),
        (lambda a=0, b=1, c=2: 0, False),
        (lambda a, b=1: 0, True),
        (lambda x, b=1, *, c=2: 0, True),
        (lambda a, d=0, b=1, *, c=2: 0, True),
        (lambda a, *, b=1, c=2: 0, True),
        (lambda a, /, b=1, *, c=2: 0, True),
        (lambda a, b=3, *, c=2: 0, True),
        (lambda a, b, *, c=2: 0, True),
        (lambda a, b=1, *, c=2, d: 0, True),
    ],
)
def test_only_additions_to_a_signature_pass(function, is_break):
    old, new = (
        {"calls": {"()": surface.parameters(f)}} for f in (lambda a, b=1, *, c=2: 0, function)
    )
    assert any(surface.breaks(old, new)) == is_break


def test_only_additions_to_the_flags_pass():
    old = ANSWERS["flags generate"]
    seed = old["--seed"]
    assert not any(surface.breaks_in_flags(old, old | {"--new": seed}))
    assert any(surface.breaks_in_flags(old | {"--lost": seed}, old))
    for change in {"default": 0}, {"required": True}, {"takes a value": False}, {"choices": [1]}:
        assert any(surface.breaks_in_flags(old, old | {"--seed": seed | change}))


def test_pickles_open_in_a_process_that_has_imported_nothing():
    """A module's old name must be importable by itself, and not only once the package is loaded."""
    code = (
        "import pickle, sys\n"
        "stored = pickle.load(open(sys.argv[1], 'rb'))\n"
        "print(type(pickle.loads(stored[sys.argv[2]])).__name__)"
    )
    for name in "Draw", "Explanation":
        command = [sys.executable, "-c", code, FIRST.pickles, name]
        assert subprocess.check_output(command, text=True).strip() == name
