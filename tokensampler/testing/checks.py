"""The checks. Each builds rows from one given row, and returns what it saw or raises Fault."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokensampler.testing.counts import LEVEL, p_value
from tokensampler.testing.report import Check
from tokensampler.testing.subject import Fault, Refusal, Subject

Row: TypeAlias = NDArray[np.float32]
Ids: TypeAlias = NDArray[np.bool_]  # a set of ids, as a flag for each

EDGE = 1 << 16
GAP = 60  # ids that share e^-60 of the mass are drawn less than once in 10^20 runs
SURE_DRAWS, DRAWS = 32, 400
TAIL_HITS = 24  # expected; so many that none at all is beyond chance
MOST_TAIL_DRAWS = 30_000
TAIL_CHANCE = 2.9e-8  # below 2^-25, so adding it to a float32 sum near 1 does nothing
LEADING_SHAPES: dict[int, list[tuple[int, ...]]] = {1: [()], 2: [(1,), (4,)], 3: [(1, 1), (2, 3)]}


def synthetic_rows(size: int) -> tuple[Row, Row, Ids]:
    """A row with half its mass on one id; a row with a faint tail; and that tail."""
    row = np.zeros(size)
    row[size // 3] = math.log(size - 1)
    chance = max(TAIL_CHANCE, TAIL_HITS / MOST_TAIL_DRAWS / size)
    peaked = np.full(size, math.log(chance), np.float32)
    peaked[0] = math.log1p(-chance * (size - 1))
    return normalized(row), peaked, np.arange(size) > 0


def run_checks(subject: Subject, row: Row, peaked: Row, tail: Ids) -> tuple[Check, ...]:
    size = len(row)
    subject.find_shape(row)
    checks: dict[str, Callable[[], str] | str] = {}  # a string says why one does not apply
    sure_ids = {f"id {token:,}": token for token in (0, EDGE - 1, EDGE, EDGE + 1)}
    for name, token in {**sure_ids, "the last id": size - 1}.items():
        absent = "beyond the vocabulary" if token >= size else None
        checks[f"all mass on {name}"] = absent or partial(_sure_id, subject, row, token)
    checks["mass shared across 65,536"] = (
        partial(_shared, subject, row) if size > EDGE + 2 else "beyond the vocabulary"
    )
    for rank, shapes in LEADING_SHAPES.items():
        checks[f"rank {rank}"] = partial(_shapes, subject, row, shapes)
    for dtype in "float32", "float16", "bfloat16":
        checks[f"{dtype} frequencies"] = (
            partial(_spread, subject, row, dtype)
            if subject.has(dtype)
            else f"{subject.framework} has no {dtype}"
        )
    checks["the tail's frequency"] = partial(_tail, subject, peaked, tail)
    checks["masked ids"] = partial(_masked, subject, row)
    for fault in "NaN", "+inf", "only -inf":
        checks[f"a row with {fault}"] = partial(_non_finite, subject, row, fault)
    return tuple(run_check(name, check) for name, check in checks.items())


def run_check(name: str, check: Callable[[], str] | str) -> Check:
    if isinstance(check, str):
        return Check(name, None, check)
    try:
        return Check(name, True, check())
    except Fault as fault:
        return Check(name, False, str(fault))


def softmax(scores: NDArray[Any]) -> NDArray[np.float64]:
    with np.errstate(under="ignore"):
        weights = np.exp(scores.astype(np.float64) - scores.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def normalized(scores: NDArray[Any]) -> Row:
    """Log-probabilities, which suit samplers that take logits as well."""
    with np.errstate(divide="ignore"):
        return np.log(softmax(scores)).astype(np.float32)


def _all_mass_on(row: Row, token: int) -> Row:
    sure = row - np.float32(GAP)
    sure[token] = 0
    return sure


def _draw(subject: Subject, row: Row, draws: int, dtype: str = "float32") -> NDArray[np.int64]:
    return subject.draw(np.broadcast_to(row, (draws, len(row))), dtype)


def _expect(tokens: NDArray[Any], expected: Any, where: str = "") -> None:
    expected = np.broadcast_to(expected, tokens.shape)
    if (wrong := tokens != expected).any():
        raise Fault(
            f"drew id {tokens[wrong][0]:,} for {expected[wrong][0]:,}{where}; "
            f"{wrong.sum()} of {wrong.size} draws were wrong"
        )


def _frequencies(
    subject: Subject, row: Row, draws: int, groups: dict[str, Ids], dtype: str = "float32"
) -> str:
    """Test each group's count. A pass describes the first group, and a failure the worst."""
    tokens, probs = _draw(subject, row, draws, dtype), softmax(subject.rounded(row, dtype))
    results = []
    for name, ids in groups.items():
        count, chance = int(ids[tokens].sum()), float(probs[ids].sum())
        seen = f"{name}: {count:,} of {draws:,} draws, expected {chance * draws:.1f}"
        results.append((p_value(count, draws, chance), seen))
    if min(results)[0] < LEVEL:
        raise Fault(min(results)[1])
    return results[0][1]


def _sure_id(subject: Subject, row: Row, token: int) -> str:
    _expect(_draw(subject, _all_mass_on(row, token), SURE_DRAWS), token)
    return f"drawn {SURE_DRAWS} times of {SURE_DRAWS}"


def _shared(subject: Subject, row: Row) -> str:
    ids, shares = np.arange(len(row)), {EDGE: 0.6, EDGE - 1: 0.2, EDGE + 1: 0.1, len(row) - 1: 0.1}
    shared = row - np.float32(GAP)
    shared[list(shares)] = np.log(list(shares.values()))
    groups = {f"id {token:,}": ids == token for token in shares}
    return _frequencies(subject, shared, DRAWS, {**groups, "others": ~np.isin(ids, list(shares))})


def _shapes(subject: Subject, row: Row, shapes: list[tuple[int, ...]]) -> str:
    names = [f"[{', '.join([*map(str, shape), 'V'])}]" for shape in shapes]
    for shape, name in zip(shapes, names, strict=True):
        expected = np.linspace(len(row) - 1, 1, math.prod(shape)).astype(np.int64)
        scores = np.stack([_all_mass_on(row, token) for token in expected]).reshape(*shape, -1)
        tokens = np.stack([subject.call(scores) for _ in range(4)])
        if tokens.shape[1:] != shape:
            raise Fault(f"gave shape {list(tokens.shape[1:])} for {name}")
        _expect(tokens, expected.reshape(shape), f" in {name}")
    return f"the right ids for {' and '.join(names)}"


def _spread(subject: Subject, row: Row, dtype: str) -> str:
    ids, size = np.arange(len(row)), len(row)
    others = ids != row.argmax()
    groups = {"the top id": ~others}
    for start, end in ((size * i // 4, size * (i + 1) // 4) for i in range(4)):
        groups[f"other ids from {start:,} to {end - 1:,}"] = others & (ids >= start) & (ids < end)
    # A float too narrow for an id rounds it to an even one, so count the odd ids.
    groups["other odd ids"] = others & (ids % 2 == 1)
    groups["ids from 65,536"] = ids >= EDGE
    return _frequencies(subject, row, DRAWS, groups, dtype)


def _tail(subject: Subject, row: Row, tail: Ids) -> str:
    draws = math.ceil(TAIL_HITS / max(softmax(row)[tail].sum(), TAIL_HITS / MOST_TAIL_DRAWS))
    # A search that runs off the end of its CDF is often clamped to the last id. The tail's total is
    # then right, so the last id is counted by itself.
    groups = {"the tail": tail, "the last id": np.arange(len(row)) == len(row) - 1}
    return _frequencies(subject, row, max(draws, DRAWS), groups)


def _masked(subject: Subject, row: Row) -> str:
    ids = np.arange(len(row))
    masked = (ids % 2 == 0) | (ids == row.argmax()) | (ids == len(row) - 1)
    groups = {"masked ids": masked, "the upper half": ids >= len(row) // 2}
    return _frequencies(subject, normalized(np.where(masked, -np.inf, row)), DRAWS, groups)


def _non_finite(subject: Subject, row: Row, fault: str) -> str:
    """An exception is a fair answer. A wrong id with no sign of trouble is not."""
    clean, bad = _all_mass_on(row, 7), _all_mass_on(row, 5)
    _expect(subject.draw(np.stack([clean, clean])), 7)
    expected = None
    if fault == "NaN":
        bad[3], expected = np.nan, 5
    elif fault == "+inf":
        bad[9], expected = np.inf, 9
    else:
        bad[:] = -np.inf
    try:
        tokens = subject.draw(np.stack([bad, clean] * 4))
    except Refusal as refusal:
        return f"refused: {refusal}"
    _expect(tokens[1::2], 7, " in the clean row beside it")
    if expected is not None:
        _expect(tokens[::2], expected)
    return f"drew {'an id in range' if expected is None else 'the best id'}; other rows unharmed"
