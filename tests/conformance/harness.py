"""Runs a chain on a back end, and holds all that it reports to the reference.

Scores are NumPy arrays as a `Batch` holds them: float32, float16, or bfloat16 as uint16.
"""

import dataclasses
import hashlib
import math
import pickle
from collections.abc import Callable

import numpy as np

from tokensampler import reference
from tokensampler.backends.request import Request
from tokensampler.engine.chain import Chain
from tokensampler.plan import Op, Outcome, Want
from tokensampler.reference.draw import draw
from tokensampler.reference.philox import Key

TOKEN_ONLY = Want()

# A back end does no more work than it is asked for, so each of these can take its own path.
WANTS = (
    TOKEN_ONLY,
    Want(mass=True),
    Want(mass=True, top=7),
    Want(mass=True, weights=True),
    Want(scores=True),
)
SLOW_SCORES = 1 << 19  # how many scores an emulated back end reads for a check's further draws
SLOW_ROWS = 64


class _AsTheyAre:
    """Stands in for a framework, so that uint16 reaches the back end as bfloat16."""

    name = "numpy"

    def read(self, scores):
        return scores


def on_host(backend):
    return lambda plan, scores, inputs, want: backend.run(
        plan, Request(scores, _AsTheyAre(), **inputs), want
    )


@dataclasses.dataclass
class Subject:
    name: str
    run_plan: Callable  # (plan, scores, inputs, want) -> an Outcome of NumPy arrays
    slow: bool = False  # emulated, so it gets fewer draws, and all its reports from one call

    def run(self, stages, scores, want=TOKEN_ONLY, *, vocab_size=None, seed=1, **inputs):
        """The outcome of a chain without hooks. `inputs` are those of `Sampler.draw`."""
        (plan,) = Chain(stages, vocab_size).plans
        return self.run_plan(plan, scores, {"seed": seed, **inputs}, want)

    def kept(self, stages, scores, **inputs):
        """The ids of one row that can be drawn."""
        outcome = self.run(stages, scores, Want(mass=True, weights=True), **inputs)
        return np.flatnonzero(outcome.weights).tolist()

    def check(self, stages, scores, *, draws=8, wants=WANTS, vocab_size=None, seed=1, **inputs):
        """Equal the reference under each of `wants`, and in `draws` further tokens for each row."""
        (plan,) = Chain(stages, vocab_size).plans
        inputs = {"seed": seed, **inputs}
        context = f"{self.name}: {stages} on {scores.dtype} {scores.shape}"
        before = _digest(scores)
        everything = Want(True, max(want.top for want in wants), True, True)
        everything.surprise = any(want.surprise for want in wants)
        everything.spread = any(want.spread for want in wants)
        expected = _expected(plan, scores, before, inputs, everything, draws)
        if self.slow and wants is WANTS:
            wants = TOKEN_ONLY, everything
        for want in wants:
            outcome = self.run_plan(plan, scores, inputs, want)
            for name in _fields(plan, want):
                found = _field(outcome, name)
                if _digest(found) != expected.digests[name]:
                    right = getattr(_run_reference(plan, scores, inputs, everything), name)
                    raise AssertionError(f"{context}, {want}: {_difference(name, found, right)}")
        if self.slow:
            rows = max(math.prod(scores.shape[:-1]), 1)
            draws = min(draws, SLOW_SCORES // max(scores.size, 1), SLOW_ROWS // rows)
        if draws:
            found = self.run_plan(plan, *_repeated(scores, inputs, draws), TOKEN_ONLY).token
            right = expected.tokens[..., :draws]
            assert np.array_equal(found, right), (
                f"{context}, further draws: {_difference('token', found, right)}"
            )
        assert _digest(scores) == before, f"{context}: the scores were changed"


@dataclasses.dataclass
class _Expected:
    digests: dict  # of each field of the outcome: whole rows of weights would fill the memory
    tokens: np.ndarray  # [..., draws]


_EXPECTED = {}


def _expected(plan, scores, digest, inputs, want, draws):
    """The reference's answer, which is worked out once for all back ends."""
    key = hashlib.sha1(pickle.dumps((repr(plan.steps), digest, inputs, want, draws))).digest()
    if key not in _EXPECTED:
        outcome = _run_reference(plan, scores, inputs, want)
        digests = {name: _digest(_field(outcome, name)) for name in _fields(plan, want)}
        _EXPECTED[key] = _Expected(digests, _further_tokens(plan, scores, inputs, draws, outcome))
    return _EXPECTED[key]


def _run_reference(plan, scores, inputs, want):
    return reference.run(plan, Request(scores, _AsTheyAre(), **inputs).to_batch(plan), want)


def _repeated(scores, inputs, draws):
    """Each row `draws` times along a new axis, with keys that use all of their bits."""
    rows = scores.shape[:-1]
    words = np.random.default_rng(0).integers(0, 2**64, (draws, 3, *rows), np.uint64)
    seed, stream, position = np.moveaxis(words, 0, -1)
    keys = {"seed": seed, "stream": stream >> np.uint64(32), "position": position}
    repeated = np.broadcast_to(scores[..., None, :], (*rows, draws, scores.shape[-1]))
    return repeated, {**inputs, **keys}


def _depends_on_the_key(step):
    """By its coin, or by the position, which says how many tokens have been generated."""
    settings = dict(zip(step.op.settings, step.settings, strict=False))
    return step.op in (Op.XTC, Op.MIN_TOKENS, Op.THINKING_BUDGET) or settings.get("spares_prompt")


def _further_tokens(plan, scores, inputs, draws, outcome):
    repeated, inputs = _repeated(scores, inputs, draws)
    if any(map(_depends_on_the_key, plan.steps)):
        return _run_reference(plan, repeated, inputs, TOKEN_ONLY).token
    tokens = np.empty(repeated.shape[:-1], np.int64)
    for index in np.ndindex(tokens.shape):
        key = Key(*(int(inputs[name][index]) for name in Key._fields))
        tokens[index] = draw(outcome.weights[index[:-1]], key)
    return tokens


def _fields(plan, want):
    blank = Outcome.blank(plan, (1,), want)
    names = [field.name for field in dataclasses.fields(Outcome)]
    # The most telling come first: a wrong token is the last sign of a fault.
    return [name for name in reversed(names) if getattr(blank, name) is not None]


def _field(outcome, name):
    value = getattr(outcome, name)
    assert value is not None, f"the outcome has no {name}"
    return np.asarray(value)


def _digest(array):
    return array.dtype.str, array.shape, hashlib.sha1(array.tobytes()).digest()


def _difference(name, found, right):
    if (found.dtype, found.shape) != (right.dtype, right.shape):
        return f"{name} is {found.dtype} {found.shape}, not {right.dtype} {right.shape}"
    bits = f"u{found.itemsize}"
    places = np.argwhere(found.view(bits) != right.view(bits))
    first = tuple(places[0].tolist())
    return (
        f"{name} differs in {len(places)} of {found.size} places; "
        f"at {first} it is {found[first]!r}, not {right[first]!r}"
    )
