"""The recorded answers and pickles, and the list of cases."""

import json
import pickle
from pathlib import Path

ANSWERS = Path(__file__).with_name("answers.json")
PICKLES = Path(__file__).with_name("objects.pickle")  # name -> bytes, so each opens by itself
CASES = {}


def case(function):
    """Register a function whose result must stay what the release returned."""
    CASES[f"{function.__module__.rpartition('.')[2]}.{function.__name__}"] = function
    return function


def plain(value):
    """The value as JSON holds it, with arrays of any framework as lists."""
    return json.loads(json.dumps(value, default=lambda array: array.tolist()))


def read_answers():
    return json.loads(ANSWERS.read_text(encoding="utf-8"))


def read_pickles():
    return pickle.loads(PICKLES.read_bytes())
