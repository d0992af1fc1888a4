"""Record the cases that have no answer yet: `python -m tests.released.record`.

It runs only on a released package, which has to be the one that Python imports. It records for
that release, and never replaces an answer or a pickle.
"""

import functools
import importlib
import json
import pickle
import subprocess
from pathlib import Path

import tokensampler
from tests.released import commands, core, in_mlx_lm, in_transformers, pickles, surface  # noqa: F401
from tests.released.answers import FIRST, SECOND, plain


def imported_release():
    package = Path(tokensampler.__file__).parent
    for release in FIRST, SECOND:
        difference = ["git", "diff", "--quiet", release.commit, "--", "."]
        if subprocess.run(difference, cwd=package).returncode == 0:
            return release
    raise SystemExit(f"answers come only from a release, but {package} differs from each")


def main():
    release = imported_release()
    if release is FIRST:
        names, describe, objects = surface.public_names(), surface.describe, pickles
    else:  # these cases import names that the first release lacks
        second = importlib.import_module("tests.released.second")
        names, describe = second.surface.public_names(), second.surface.describe
        objects = second.pickles
    answers = release.read_answers() if release.answers.exists() else {}
    stored = release.read_pickles() if release.pickles.exists() else {}
    wanted = dict(release.cases)
    for name in names:
        wanted[f"signature {name}"] = functools.partial(describe, name)
    for name in surface.COMMANDS:
        wanted[f"flags {name}"] = functools.partial(surface.flags, name)
    for name, value in objects.used_objects().items():
        stored.setdefault(name, pickle.dumps(value, protocol=4))
        wanted[f"pickle {name}"] = functools.partial(objects.look_at, value)
    new = {name: plain(run()) for name, run in wanted.items() if name not in answers}
    if not new:
        raise SystemExit("every case has its answer, and an answer is never recorded again")
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in (answers | new).items()]
    release.answers.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    release.pickles.write_bytes(pickle.dumps(stored, protocol=4))
    print(f"recorded {len(new)} answers")


if __name__ == "__main__":
    main()
