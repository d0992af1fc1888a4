"""The recorded answers and pickles of each release, and the list of its cases."""

import json
import pickle
from pathlib import Path


class Release:
    def __init__(self, commit, folder):
        self.commit, self.cases = commit, {}
        self.answers = folder / "answers.json"
        self.pickles = folder / "objects.pickle"  # name -> bytes, so each opens by itself

    def case(self, function):
        """Register a function whose result must stay what the release returned."""
        self.cases[f"{function.__module__.rpartition('.')[2]}.{function.__name__}"] = function
        return function

    def read_answers(self):
        return json.loads(self.answers.read_text(encoding="utf-8"))

    def read_pickles(self):
        return pickle.loads(self.pickles.read_bytes())


FIRST = Release("8d89479", Path(__file__).parent)
SECOND = Release("8f27c9b", Path(__file__).with_name("second"))
case = FIRST.case


def plain(value):
    """The value as JSON holds it, with arrays of any framework as lists."""
    return json.loads(json.dumps(value, default=lambda array: array.tolist()))
