"""Random calls on wide rows, in which masks, penalties and controls meet the best tokens."""

import numpy as np

from tests.conformance import chains, rows

MIXES = {
    "deferred": [*chains.CUTS, *chains.PENALTIES, "top_p", "top_k", "bias"],
    "controls": [*chains.CONTROLS, "temperature", "top_k", "top_p"],
    "any_stage": chains.EVERY_KIND,
}


def tiny(rng, size):
    """Scores about the least normal number, some of which a penalty raises to zero."""
    scores = -rng.integers(1, 400, size) * 2.0**-133
    return np.where(rng.random(size) < rng.choice([0, 0.99]), -1, scores)


def scores_for(rng, size):
    """One float32 row, which now and then holds NaN or +inf."""
    common = [rows.KINDS[kind] for kind in ("peaked", "peaked", "peaked_ties", "flat")] + [tiny]
    makers = common if rng.random() < 0.6 else list(rows.KINDS.values())
    scores = rows.stored_as("float32", makers[rng.integers(len(makers))](rng, size))
    for fault in np.nan, np.inf:
        if rng.random() < 0.1:
            scores[rng.integers(0, size, rng.integers(1, 4))] = fault
    return scores


def text_for(rng, ranked):
    """A few or very many tokens, the best among them, and then repeats of a short phrase."""
    best = ranked[: rng.choice([0, 1, 3, 60, 700])]
    others = rng.integers(0, len(ranked) + 2, rng.choice([0, 5, 300, min(len(ranked), 4000)]))
    phrase = rng.choice(ranked[:6], rng.integers(2, 8))
    ending = np.where(rng.random(24) < 0.85, np.resize(phrase, 24), rng.choice(ranked[:9], 24))
    return np.concatenate([rng.permutation(np.concatenate([best, others])), ending]).tolist()


def mask_for(rng, ranked):
    """It may forbid the best tokens or whole blocks, and may end before the row does."""
    size = len(ranked)
    allowed = rng.random(size) < rng.choice([0.003, 0.1, 0.5, 0.99, 1])
    allowed[ranked[: rng.choice([0, 1, 5, 200])]] = False
    if rng.random() < 0.3:
        allowed &= np.repeat(rng.random(size // 64 + 1) < 0.5, 64)[:size]
    return rows.bitmask(allowed[: size if rng.random() < 0.8 else rng.integers(1, size)])


def random_case(rng, size, kinds):
    """Stages, one row of scores, and the other inputs of a draw."""
    scores = scores_for(rng, size)
    ranked = np.argsort(-scores, kind="stable")
    text = text_for(rng, ranked)
    stages = chains.random_chain(rng, size, kinds=kinds, text=text[-24:])
    inputs = {"tokens": text, "seed": int(rng.integers(2**63)), "position": int(rng.integers(13))}
    if rng.random() < 0.5:
        inputs["mask"] = mask_for(rng, ranked)
    if rng.random() < 0.15:
        inputs["vocab_size"] = int(rng.integers(size // 2, size + 3))
    if rng.random() < 0.7:
        inputs["generated"] = int(rng.integers(13))
    if rng.random() < 0.3:
        inputs["given"] = np.array(ranked[rng.choice([0, 1, 20, size // 2, size - 1])])
    dtype = rng.choice(rows.DTYPES, p=[0.7, 0.15, 0.15])
    return stages, rows.stored_as(dtype, scores), inputs
