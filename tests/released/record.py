"""Record the cases that have no answer yet: `python -m tests.released.record`.

It runs only on the released package, and never replaces an answer or a pickle.
"""

import functools
import json
import pickle
import subprocess
from pathlib import Path

import tokensampler
from tests.released import commands, core, in_mlx_lm, in_transformers, pickles, surface  # noqa: F401
from tests.released.answers import ANSWERS, CASES, PICKLES, plain, read_answers, read_pickles

RELEASE = "8d89479"


def main():
    package = Path(tokensampler.__file__).parent
    if subprocess.run(["git", "diff", "--quiet", RELEASE, "--", "."], cwd=package).returncode:
        raise SystemExit(f"answers come from commit {RELEASE} only, but {package} differs from it")
    answers = read_answers() if ANSWERS.exists() else {}
    stored = read_pickles() if PICKLES.exists() else {}
    wanted = dict(CASES)
    for name in surface.public_objects():
        wanted[f"signature {name}"] = functools.partial(surface.describe, name)
    for name in surface.COMMANDS:
        wanted[f"flags {name}"] = functools.partial(surface.flags, name)
    for name, value in pickles.used_objects().items():
        stored.setdefault(name, pickle.dumps(value, protocol=4))
        wanted[f"pickle {name}"] = functools.partial(pickles.look_at, value)
    new = {name: plain(run()) for name, run in wanted.items() if name not in answers}
    if not new:
        raise SystemExit("every case has its answer, and an answer is never recorded again")
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in (answers | new).items()]
    ANSWERS.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    PICKLES.write_bytes(pickle.dumps(stored, protocol=4))
    print(f"recorded {len(new)} answers")


if __name__ == "__main__":
    main()
