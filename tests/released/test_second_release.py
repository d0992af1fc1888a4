"""What the second release added still works. If a test fails, mend the package."""

import pickle

import pytest

from tests.released import second, surface
from tests.released.answers import SECOND, plain

ANSWERS = SECOND.read_answers()
CASES = [
    pytest.param(name, marks=[pytest.mark.slow] if name.startswith("server.") else [])
    for name in sorted({*SECOND.cases, *(name for name in ANSWERS if " " not in name)})
]


def recorded(kind):
    return [name.partition(" ")[2] for name in ANSWERS if name.startswith(f"{kind} ")]


@pytest.mark.parametrize("name", CASES)
def test_a_seed_gives_the_released_tokens(name):
    assert plain(SECOND.cases[name]()) == ANSWERS[name]


@pytest.mark.parametrize(
    "name",
    [
        "commands.sampler_flags",
        "commands.the_models_defaults",
        "configs.settings",
        "generations.new_stages",
        "in_vllm.fields",
        "server.fields",
        "server.the_models_defaults",
    ],
)
def test_each_pinned_setting_shows_in_its_tokens(name):
    """They share a seed, so two with one answer would hide a setting that was dropped."""
    answers = [str(answer) for key, answer in ANSWERS[name].items() if key != "off values"]
    assert len(set(answers)) == len(answers)


@pytest.mark.parametrize("name", recorded("signature"))
def test_a_released_signature_holds(name):
    assert list(surface.breaks(ANSWERS[f"signature {name}"], second.surface.describe(name))) == []


@pytest.mark.parametrize("command", recorded("flags"))
def test_released_flags_hold(command):
    now = plain(surface.flags(command))
    assert list(surface.breaks_in_flags(ANSWERS[f"flags {command}"], now)) == []


@pytest.mark.parametrize("name", recorded("pickle"))
def test_a_released_pickle_opens_whole_and_goes_on(name):
    was = ANSWERS[f"pickle {name}"]
    seen = plain(second.pickles.look_at(pickle.loads(SECOND.read_pickles()[name])))
    assert {key: seen.get(key, "gone") for key in was} == was


def test_the_emulated_device_is_where_users_tests_import_it():
    from tests.emulator import emulated_device

    assert callable(emulated_device)
