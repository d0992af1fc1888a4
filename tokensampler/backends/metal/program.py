"""A plan as the words that the kernels read. All that needs float64 is worked out here."""

import math
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tokensampler.arrays import Array
from tokensampler.backends.metal import edits
from tokensampler.backends.metal.kernel import THREADS
from tokensampler.backends.metal.tables import float_bits, word_table
from tokensampler.plan import VOCABULARY_LIMIT, Op, Plan, Step
from tokensampler.reference import arithmetic

SHAPERS = frozenset({Op.TEMPERATURE, Op.TOP_K, Op.TOP_P, Op.MIN_P})

_PROGRAM_WORDS = 8  # as in row.h

# The bins of the histogram decide only how soon a cut is found, never where it is.
_TOP_K_SPAN = 64.0  # of scores below the top one
_USUAL_VOCABULARY = 2**18


class _Rule(NamedTuple):
    """As in cuts.h."""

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
    rules: list[_Rule] = field(default_factory=list)
    greedy: bool = False

    def shape_by(self, op: Op, value: float, *options: float) -> None:
        if op == Op.TEMPERATURE and value:
            self.temperature = arithmetic.limit_factor(self.temperature * value)
        elif op == Op.TEMPERATURE or (op == Op.TOP_K and value == 1 and not options[0]):
            self.greedy = True
        elif op == Op.TOP_K and value > 0:
            self.rules.append(_Rule(self.temperature, fewest=value, keep_ties=options[0]))
        elif op == Op.TOP_P and value < 1:
            share = max(arithmetic.share_word(value), 1)  # 0 and 1 both keep the top token
            self.rules.append(_Rule(self.temperature, share, 0.0, options[0], options[1]))
        elif op == Op.MIN_P and value > 0:
            exponent = float(arithmetic.exponent_floor(arithmetic.log2(value)))
            self.rules.append(_Rule(self.temperature, 0, exponent, options[0]))

    def histogram_span(self) -> float | None:
        return self.rules[0].histogram_span() if self.rules and not self.greedy else None

    def words(self, tempered: bool) -> list[int]:
        span = self.histogram_span()
        head = [
            self.vocab_size,
            self.greedy,
            float_bits(arithmetic.scale_of(self.temperature)),
            float_bits(self.temperature if tempered else 1.0),
            float_bits(THREADS / span if span else 0.0),
            len(self.rules),
        ]
        head += [0] * (_PROGRAM_WORDS - len(head))
        return head + [word for rule in self.rules for word in rule.words()]


class Phase:
    """Edits, and then temperatures and cuts. Its tables have a row for each row of settings."""

    def __init__(self, rows: Sequence[_RowPhase]) -> None:
        self.edits = edits.Edits([(r.vocab_size, r.temperature_before, r.edits) for r in rows])
        self.temperatures = np.array([row.temperature for row in rows])
        self.greedy = all(row.greedy for row in rows)
        self.has_cuts = any(row.rules and not row.greedy for row in rows)
        self.has_histogram = any(row.histogram_span() for row in rows)
        self._rows = rows
        self._tables: dict[bool, Array] = {}

    def table(self, tempered: bool = False) -> Array:
        """The programs of row.h. With `tempered`, the kernel `kept` divides by the temperature."""
        if tempered not in self._tables:
            self._tables[tempered] = word_table([row.words(tempered) for row in self._rows])
        return self._tables[tempered]


class Program:
    """The phases of a plan: one, unless an edit follows a temperature or a cut.

    Attributes:
        lacking: what the plan has and the kernels do not, if anything. Then there are no phases.
    """

    def __init__(self, plan: Plan) -> None:
        self.shape = plan.shape
        self.phases: list[Phase] = []
        self.lacking = next(filter(None, map(_lack, plan.steps)), None)
        if not self.lacking:
            settings = plan.settings.reshape(math.prod(plan.shape), *plan.settings.shape[-2:])
            rows = [list(_phases(plan.steps, values)) for values in settings.tolist()]
            self.phases = [Phase(phase) for phase in zip(*rows, strict=True)]


def _lack(step: Step) -> str | None:
    if step.op == Op.VOCAB_SIZE or step.op in SHAPERS:
        return None
    if step.op in edits.OPS:
        return edits.lack(step)
    return step.op.name.lower().replace("_", "-")


def _phases(steps: Sequence[Step], settings: list[list[float]]) -> Iterator[_RowPhase]:
    """Every row gets the same number of phases, whichever of its steps are off."""
    phase, shaped = _RowPhase(VOCABULARY_LIMIT, 1.0, 1.0), False
    for step, values in zip(steps, settings, strict=True):
        if step.op == Op.VOCAB_SIZE:
            phase.vocab_size = int(min(values[0], VOCABULARY_LIMIT))
        elif step.op in SHAPERS:
            phase.shape_by(step.op, *values)
            shaped = True
        else:
            if shaped:
                yield phase
                phase = _RowPhase(phase.vocab_size, phase.temperature, phase.temperature)
                shaped = False
            phase.edits.append(step._replace(settings=tuple(values[: len(step.settings)])))
    yield phase


_programs: weakref.WeakKeyDictionary[Plan, Program] = weakref.WeakKeyDictionary()


def program_of(plan: Plan) -> Program:
    program = _programs.get(plan)
    if program is None:
        program = _programs[plan] = Program(plan)
    return program
