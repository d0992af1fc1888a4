"""A plan as the words that the kernels read. All that needs float64 is worked out here."""

import functools
import itertools
import math
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tokensampler.backends.gpu import edits
from tokensampler.backends.gpu.kernel import THREADS
from tokensampler.backends.gpu.launcher import Constant, Shape, float_bits
from tokensampler.backends.gpu.sequence import Needs, Schedule
from tokensampler.backends.gpu.thoughts import ThoughtLimit
from tokensampler.operations import Kind
from tokensampler.plan import VOCABULARY_LIMIT, Op, Plan, Step, sequences_in
from tokensampler.reference import arithmetic
from tokensampler.reference.philox import FIRST_COIN_WORD

SETTINGS = edits.SETTINGS | {
    Op.VOCAB_SIZE: "size",
    Op.TEMPERATURE: "value",
    Op.TOP_K: "k keep_ties",
    Op.TOP_P: "p min_tokens_to_keep keep_ties",
    Op.MIN_P: "p min_tokens_to_keep",
    Op.XTC: "probability threshold min_tokens_to_keep keep_ties coin",
}
"""The operations that the kernels have, and those of their settings that they follow."""

_PROGRAM_WORDS = 8  # as in row.h

# The bins of the histogram decide only how soon a cut is found, never where it is.
_TOP_K_SPAN = 64.0  # of scores below the top one
_USUAL_VOCABULARY = 2**18


class _CutRule(NamedTuple):
    """As in row.h."""

    temperature: float
    share: int = 0
    exponent: float = 0.0
    fewest: float = 1
    keep_ties: float = False

    def words(self) -> list[int]:
        scale = float_bits(arithmetic.scale_of(self.temperature))
        fewest = int(min(self.fewest, VOCABULARY_LIMIT))
        share = divmod(self.share, 1 << 32)
        return [scale, *share, float_bits(self.exponent), fewest, int(self.keep_ties)]

    def histogram_span(self) -> float | None:
        """As a first cut, how far below the top score it may lie; None if it needs no histogram."""
        if self.share:  # tokens further down hold less than the mass that is cut
            return self.temperature * math.log(_USUAL_VOCABULARY / (1 - self.share / 2**64))
        return _TOP_K_SPAN if self.fewest > THREADS and not self.exponent else None


@dataclass
class _RowPhase:
    """One row's part of a phase."""

    vocab_size: int
    temperature_before: float
    temperature: float
    edits: list[Step] = field(default_factory=list)
    rules: list[_CutRule] = field(default_factory=list)
    greedy: bool = False
    xtc: list[int] = field(default_factory=list)  # its words; it ends the phase

    def shape_by(self, op: Op, value: float, *options: float) -> None:
        if op == Op.TEMPERATURE and value:
            self.temperature = arithmetic.limit_factor(self.temperature * value)
        elif op == Op.TEMPERATURE or (op == Op.TOP_K and value == 1 and not options[0]):
            self.greedy = True
        elif op == Op.TOP_K and value > 0:
            self.rules.append(_CutRule(self.temperature, fewest=value, keep_ties=options[0]))
        elif op == Op.TOP_P and value < 1:
            # To the kernels a share of 0 means no top-p. The least share keeps the same one token.
            share = max(arithmetic.share_word(value), 1)
            self.rules.append(_CutRule(self.temperature, share, 0.0, options[0], options[1]))
        elif op == Op.MIN_P and value > 0:
            exponent = float(arithmetic.exponent_floor(arithmetic.log2(value)))
            self.rules.append(_CutRule(self.temperature, 0, exponent, options[0]))

    def exclude(self, step: Step) -> None:
        probability, threshold, fewest, keep_ties, coin = step.settings
        if probability and not self.greedy:
            log2_threshold = np.float64(arithmetic.log2(threshold)).view(np.uint64)
            spared = sorted(token for token in step.ids if token < VOCABULARY_LIMIT)
            self.xtc = [
                FIRST_COIN_WORD + int(coin),
                *divmod(math.ceil(probability * 2.0**53), 1 << 32),
                *divmod(int(log2_threshold), 1 << 32),
                int(min(fewest, VOCABULARY_LIMIT)),
                int(keep_ties),
                len(spared),
                *spared,
            ]

    def limits(self) -> list[ThoughtLimit]:
        budgets = [step for step in self.edits if step.op == Op.THINKING_BUDGET]
        return [ThoughtLimit(step.settings[0], *sequences_in(step.ids)) for step in budgets]

    def following(self) -> "_RowPhase":
        return _RowPhase(self.vocab_size, self.temperature, self.temperature)

    def histogram_span(self) -> float | None:
        return self.rules[0].histogram_span() if self.rules and not self.greedy else None

    def words(self, tempered: bool) -> list[int]:
        span = self.histogram_span()
        rules = [word for rule in self.rules for word in rule.words()]
        head = [
            self.vocab_size,
            self.greedy,
            float_bits(arithmetic.scale_of(self.temperature)),
            float_bits(self.temperature if tempered else 1.0),
            float_bits(THREADS / span if span else 0.0),
            len(self.rules),
            _PROGRAM_WORDS + len(rules) if self.xtc else 0,
        ]
        head += [0] * (_PROGRAM_WORDS - len(head))
        return head + rules + self.xtc


class Phase:
    """Edits, temperatures and cuts, and XTC. Its tables have a row for each row of settings."""

    def __init__(self, rows: Sequence[_RowPhase]) -> None:
        self.rows = rows
        self.edits = edits.Edits([(row.temperature_before, row.edits) for row in rows])
        self.temperatures = np.array([row.temperature for row in rows])
        self.needs = Needs(
            edits=self.edits.any,
            controls=self.edits.has_controls,
            histogram=any(row.histogram_span() for row in rows),
            cuts=any(row.rules and not row.greedy for row in rows),
            xtc=any(row.xtc for row in rows),
            greedy=all(row.greedy for row in rows),
        )
        self._tables: dict[bool, Constant] = {}

    def table(self, tempered: bool) -> Constant:
        """The programs of row.h. With `tempered`, the kernel `kept` divides by the temperature."""
        if tempered not in self._tables:
            self._tables[tempered] = Constant([row.words(tempered) for row in self.rows])
        return self._tables[tempered]


class Program:
    """Phases: one, unless an edit follows a temperature or a cut, or there is an XTC.

    Attributes:
        shape: that of the rows of settings.
        lacking: what the plan has and the kernels do not, if anything. Then there are no phases.
        windows: how many of the last tokens each row's edits look at. `window` is the most.
        limits: each row's thinking budgets. `most_limits` is the most that a row has.
        counts: whether the token depends on how many have been generated.
        is_random: whether the token depends on the key.
    """

    def __init__(
        self, shape: Shape, rows: Sequence[list[_RowPhase]], lacking: str | None = None
    ) -> None:
        self.shape, self.lacking = shape, lacking
        count = max(map(len, rows), default=0)  # a row with fewer passes through the rest
        padded = [row + [row[-1].following()] * (count - len(row)) for row in rows]
        self.phases = [Phase(phase) for phase in zip(*padded, strict=True)]
        self.windows = list(map(max, zip(*(x.edits.windows for x in self.phases), strict=True)))
        self.window = max(self.windows, default=0)
        self.limits = [[x for phase in row for x in phase.limits()] for row in rows]
        self.most_limits = max(map(len, self.limits), default=0)
        self.counts = any(phase.edits.counts for phase in self.phases)
        self.has_coins = any(phase.needs.xtc for phase in self.phases)
        self.is_random = self.has_coins or not any(phase.needs.greedy for phase in self.phases)

    def schedule(self, has_mask: bool, results: tuple[str, ...]) -> Schedule:
        first, *others = (phase.needs for phase in self.phases)
        first = first._replace(edits=True) if has_mask else first
        return Schedule((first, *others), has_mask, self.window > 0, results)

    def tables(self, schedule: Schedule, history_length: int, tempered: bool) -> Iterator[Constant]:
        """In the order in which `sequence.run` takes them."""
        for phase, needs in zip(self.phases, schedule.phases, strict=True):
            yield phase.table(tempered and phase is self.phases[-1])
            if needs.edits:
                yield phase.edits.table(history_length, schedule.has_mask)


def _lack(step: Step) -> str | None:
    name = step.op.name.lower().replace("_", "-")
    if step.op not in SETTINGS:
        return name
    for setting, values in zip(step.op.settings, step.settings, strict=False):
        if setting not in SETTINGS[step.op].split() and np.any(values):
            return f"{name} with {setting}"
    return edits.lack(step)


def _phases(steps: Sequence[Step]) -> Iterator[_RowPhase]:
    phase, shaped = _RowPhase(VOCABULARY_LIMIT, 1.0, 1.0), False
    places = itertools.count()
    for step in steps:
        if step.op == Op.THINKING_BUDGET:
            step = step._replace(settings=(*step.settings, next(places)))
        if step.op == Op.VOCAB_SIZE:
            phase.vocab_size = int(min(step.settings[0], VOCABULARY_LIMIT))
        elif step.op == Op.XTC:
            phase.exclude(step)
            shaped = not phase.xtc
            if phase.xtc:
                yield phase
                phase = phase.following()
        elif step.op.kind != Kind.EDIT:
            phase.shape_by(step.op, *step.settings)
            shaped = True
        else:
            if shaped:
                yield phase
                phase, shaped = phase.following(), False
            phase.edits.append(step)
    yield phase


_programs: weakref.WeakKeyDictionary[Plan, Program] = weakref.WeakKeyDictionary()


def _program_of(plan: Plan) -> Program:
    program = _programs.get(plan)
    if program is None:
        lacking = next(filter(None, map(_lack, plan.steps)), None)
        if sum(step.op == Op.MIN_TOKENS for step in plan.steps) > edits.MOST_MINIMUMS:
            lacking = f"more than {edits.MOST_MINIMUMS} minimum lengths"
        settings = plan.settings.reshape(math.prod(plan.shape), *plan.settings.shape[-2:])
        rows = [] if lacking else [list(_phases(plan.steps_with(row))) for row in settings.tolist()]
        program = _programs[plan] = Program(plan.shape, rows, lacking)
    return program


@functools.lru_cache(maxsize=16)
def _joined(plans: tuple[Plan, ...]) -> Program:
    programs = list(map(_program_of, plans))
    if lacking := next(filter(None, (program.lacking for program in programs)), None):
        return Program((), [], lacking)
    return Program((len(plans),), [[phase.rows[0] for phase in x.phases] for x in programs])


def program_for(plans: Sequence[Plan]) -> Program:
    """One plan's program, or one with a row from each, if none has per-row settings."""
    return _program_of(plans[0]) if len(plans) == 1 else _joined(tuple(plans))
