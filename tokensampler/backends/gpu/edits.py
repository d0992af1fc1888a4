"""Edits as the words that edits.h reads. Each amount is rounded here as the reference rounds it."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokensampler.backends.gpu.launcher import Constant
from tokensampler.plan import Op, Step, sequences_in
from tokensampler.reference.arithmetic import FACTOR_LIMIT, FLOAT32_MAX, limit_factor
from tokensampler.reference.edits import flush, power

SETTINGS = {
    Op.BIAS: "",
    Op.ALLOW: "",
    Op.REPETITION_PENALTY: "penalty window spares_prompt",
    Op.PRESENCE_PENALTY: "penalty window spares_prompt",
    Op.FREQUENCY_PENALTY: "penalty window spares_prompt",
    Op.DRY: "multiplier base allowed window spares_prompt",
    Op.BANNED_SEQUENCES: "",
    Op.NO_REPEAT_NGRAM: "n window",
    Op.MIN_TOKENS: "n",
    Op.THINKING_BUDGET: "n",
}
"""The edits that the kernel has, and those of their settings that it follows."""

# The kernel follows each repeat only until it has the n-gram, or DRY's penalty stops growing, which
# keeps it linear in the history. It takes no settings for which that could be further than this.
LONGEST_REPEAT = 1024
MOST_MINIMUMS = 32  # in a chain: the kernel has a bit for each

_ALLOW, _LISTED, _COUNTED, _SCALED, _REPEATED, _NGRAMS, _SEQUENCES, _MINIMUM, _FORCED = range(9)
_HEAD_WORDS, _EDIT_WORDS = 2, 9
_LONGEST_HISTORY = 1 << 31
_CONTROLS = (Op.MIN_TOKENS, Op.THINKING_BUDGET)


class _Edit(NamedTuple):
    kind: int
    amounts: Any = ()  # float32
    data: Any = ()  # uint32


def lack(step: Step) -> str | None:
    if step.op == Op.NO_REPEAT_NGRAM and np.max(step.settings[0]) > LONGEST_REPEAT:
        return f"a ban of n-grams of more than {LONGEST_REPEAT} tokens"
    if step.op == Op.DRY:
        for multiplier, base, allowed in np.broadcast(*map(np.transpose, step.settings[:3])):
            if multiplier and allowed + _growth(multiplier / FACTOR_LIMIT, base) > LONGEST_REPEAT:
                return f"DRY whose penalty can still grow at {LONGEST_REPEAT} repeated tokens"
    return None


def _growth(multiplier: float, base: float) -> float:
    """A power of `base` from which on the penalty is constant: it stops at the largest float32."""
    if base == 1:
        return 0
    bits = math.log2(FLOAT32_MAX) - math.log2(max(multiplier, 1e-300))
    return max(bits / math.log2(base), 0) + 1


class Edits:
    """The edits of one phase, from each row's temperature so far and steps.

    A thinking budget's step has, as a second setting, its place among the row's budgets.

    Attributes:
        windows: how many of the last tokens each row's edits look at.
        has_controls: whether there is a minimum or a thinking budget.
        counts: whether they depend on how many tokens have been generated.
    """

    def __init__(self, rows: Sequence[tuple[float, list[Step]]]) -> None:
        self._rows = [(t, [step for step in steps if _is_on(step)]) for t, steps in rows]
        steps = [step for _, row in self._rows for step in row]
        self.any = bool(steps)
        self.windows = [max(map(_window, row), default=0) for _, row in self._rows]
        self.has_controls = any(step.op in _CONTROLS for step in steps)
        self.counts = self.has_controls or any(_setting(step, "spares_prompt") for step in steps)
        frequent = [_window(step) for step in steps if step.op == Op.FREQUENCY_PENALTY]
        self._frequency_window = max(frequent, default=0)
        self._tables: dict[tuple[int, bool], Constant] = {}

    def table(self, history_length: int, has_mask: bool) -> Constant:
        most_seen = 1 << min(history_length, self._frequency_window).bit_length()
        key = most_seen, has_mask
        if key not in self._tables:
            self._tables[key] = Constant([_words(*row, *key) for row in self._rows])
        return self._tables[key]


def _is_on(step: Step) -> bool:
    return not step.op.off or step.settings[0] not in step.op.off


def _setting(step: Step, name: str) -> float:
    return float(dict(zip(step.op.settings, step.settings, strict=False)).get(name, 0))


def _window(step: Step) -> int:
    if step.op == Op.BANNED_SEQUENCES:
        return max(map(len, sequences_in(step.ids)), default=1) - 1
    return int(min(_setting(step, "window"), _LONGEST_HISTORY))


def _words(
    temperature: float, steps: list[Step], most_seen: int, has_mask: bool
) -> NDArray[np.uint32]:
    head, parts = [has_mask, len(steps)], []
    offset = _HEAD_WORDS + _EDIT_WORDS * len(steps)
    for step in steps:
        kind, amounts, data = _edit(step, temperature, most_seen)
        length = min(int(step.settings[0]), 2**64 - 1) if step.op in _CONTROLS else 0
        head += [kind, _window(step), int(_setting(step, "spares_prompt"))]
        head += divmod(length, 1 << 32)
        head += [offset, len(amounts), offset + len(amounts), len(data)]
        parts += [np.array(amounts, np.float32).view(np.uint32), np.array(data, np.uint32)]
        offset += len(amounts) + len(data)
    return np.concatenate([np.array(head, np.uint32), *parts])


def _edit(step: Step, temperature: float, most_seen: int) -> _Edit:
    if step.op == Op.ALLOW:
        allowed = np.zeros(max(step.ids, default=0) // 32 * 32 + 32, bool)
        allowed[list(step.ids)] = True
        return _Edit(_ALLOW, data=np.packbits(allowed, bitorder="little").view("<u4"))
    if step.op == Op.BIAS:
        order = np.argsort(step.ids)
        values = np.array(step.values)[order]
        amounts = np.where(values == -np.inf, values, _tempered(values, temperature))
        return _Edit(_LISTED, amounts, np.array(step.ids)[order])
    if step.op == Op.DRY:
        return _dry(step, temperature)
    if step.op == Op.NO_REPEAT_NGRAM:
        return _Edit(_NGRAMS, [-np.inf], [int(step.settings[0])])
    if step.op == Op.BANNED_SEQUENCES:
        return _sequences(list(sequences_in(step.ids)))
    if step.op == Op.MIN_TOKENS:
        return _Edit(_MINIMUM, [-np.inf], sorted(step.ids))
    if step.op == Op.THINKING_BUDGET:
        return _Edit(_FORCED, data=[step.settings[1]])
    penalty = step.settings[0]
    if step.op == Op.REPETITION_PENALTY:
        return _Edit(_SCALED, [1 / limit_factor(penalty), limit_factor(penalty)])
    counts = np.arange(1, most_seen + 1 if step.op == Op.FREQUENCY_PENALTY else 2)
    with np.errstate(over="ignore"):
        return _Edit(_COUNTED, _tempered(-penalty * counts, temperature))


def _tempered(amounts: Any, temperature: float) -> NDArray[np.float32]:
    with np.errstate(over="ignore", under="ignore"):
        scaled = np.clip(np.asarray(amounts) * temperature, -FLOAT32_MAX, FLOAT32_MAX)
        return flush(scaled.astype(np.float32))


def _sequences(sequences: list[list[int]]) -> _Edit:
    starts = itertools.accumulate(map(len, sequences), initial=len(sequences) + 2)
    newest_first = itertools.chain.from_iterable(map(reversed, sequences))
    return _Edit(_SEQUENCES, [-np.inf], [len(sequences), *starts, *newest_first])


def _dry(step: Step, temperature: float) -> _Edit:
    multiplier, base, allowed = step.settings[:3]
    powers = range(math.ceil(_growth(multiplier * temperature, base)) + 1)
    amounts = _tempered([-multiplier * power(base, n) for n in powers], temperature)
    breakers = sorted(sequences_in(step.ids))
    lengths = [len(breaker) for breaker in breakers]
    data = [
        int(allowed),
        max(lengths, default=0),
        len(breakers),
        *(breaker[0] for breaker in breakers),
        *itertools.accumulate(lengths, initial=0),
        *itertools.chain.from_iterable(breakers),
    ]
    return _Edit(_REPEATED, amounts, data)
