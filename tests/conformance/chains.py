"""Chains to run: the common ones, each stage alone, and random ones."""

import numpy as np

import tokensampler as ts

COMMON = {
    "plain": [],
    "greedy": [ts.Temperature(0)],
    "temperature": [ts.Temperature(0.8)],
    "top_k": [ts.TopK(50)],
    "wide_top_k": [ts.TopK(1000)],
    "top_p": [ts.TopP(0.95)],
    "hot_top_p": [ts.Temperature(1.5), ts.TopP(0.95)],
    "min_p": [ts.MinP(0.05)],
    "model_card": [ts.Temperature(0.7), ts.TopK(50), ts.TopP(0.9), ts.MinP(0.05)],
    "temperature_last": [ts.TopP(0.9), ts.MinP(0.02), ts.TopK(40), ts.Temperature(1.3)],
}

ALONE = [
    ts.LogitBias({0: 4.5, 3: -2, 130: 9, 299: -np.inf, 5000: 1}),
    ts.LogitBias({1: 1e39, 2: -1e39, 5: 1e-42}),
    ts.BannedTokens(range(0, 400, 2)),
    ts.AllowedTokens([1, 2, 127, 128, 298, 299, 300]),
    ts.RepetitionPenalty(1.3),
    ts.RepetitionPenalty(0.5, window=4),
    ts.RepetitionPenalty(1e30),
    ts.PresencePenalty(1.5),
    ts.PresencePenalty(-2, window=0),
    ts.FrequencyPenalty(0.4),
    ts.FrequencyPenalty(-0.7, window=9),
    ts.DRY(0.8),
    ts.DRY(2, base=1e30, allowed_length=1, window=16, breakers=[0, (1, 2), 299]),
    ts.RepetitionPenalty(1.3, normalized=True),
    ts.RepetitionPenalty(0.5, window=6, normalized=True),
    ts.PresencePenalty(1.5, penalize_prompt=False),
    ts.BannedSequences([[5], [0, 1], [1, 2], [2, 3], [1, 2, 4], [299, 0], [0, 7000]]),
    *map(ts.NoRepeatNGram, [0, 1, 2, 3, 10**6]),
    ts.NoRepeatNGram(2, window=9),
    ts.MinTokens(3, [0, 1, 128, 299, 7000]),
    ts.ThinkingBudget(0, start=[1], end=[8, 9]),
    *map(ts.Temperature, [0, 1e-40, 1e-5, 0.3, 1, 7, 1e30, 1e300]),
    ts.DynamicTemperature(0.5, 1.5),
    ts.DynamicTemperature(0, 2, exponent=0.4),
    ts.DynamicTemperature(0, 0, exponent=0),
    *map(ts.TopK, [-1, 1, 2, 40, 129, 299, 300, 301, 2**40]),
    ts.TopK(1, keep_ties=True),
    ts.TopK(40, keep_ties=True),
    *map(ts.TopP, [1e-300, 1e-3, 0.5, 0.9, 0.9999, 1 - 2**-53, 1]),
    ts.TopP(0.3, min_tokens_to_keep=20),
    ts.TopP(0.6, keep_ties=True),
    ts.TopP(0.1, min_tokens_to_keep=1000, keep_ties=True),
    *map(ts.MinP, [0, 1e-300, 1e-13, 1e-4, 0.1, 1]),
    ts.MinP(0.5, min_tokens_to_keep=20),
    *map(ts.Typical, [1e-9, 0.2, 0.9, 1]),
    ts.Typical(0.3, min_tokens_to_keep=20),
    ts.Typical(0.5, keep_ties=True),
    *map(ts.Epsilon, [0, 1e-15, 3e-3, 1]),
    ts.Epsilon(0.1, min_tokens_to_keep=20),
    *map(ts.Eta, [0, 1e-15, 3e-3, 1]),
    ts.Eta(0.5, min_tokens_to_keep=20),
    *map(ts.TopH, [None, 1e-6, 0.4, 1]),
    *map(ts.TopNSigma, [0, 1e-3, 1, 2.5, 1e30]),
    *map(ts.PLess, [False, True]),
    ts.XTC(0),
    ts.XTC(0.5, 0.05),
    ts.XTC(1, 1e-3, keep_ties=True),
    ts.XTC(1, 1e-20, min_tokens_to_keep=3),
    ts.XTC(1, 2e-3, special_tokens=[0, 1, 128, 299, 7000]),
    ts.Mirostat(),
    ts.Mirostat(0, 1),
    ts.Mirostat(30, 0.5),
    ts.AdaptiveP(0.3),
    ts.AdaptiveP(0, decay=0),
    ts.AdaptiveP(1, decay=0.5),
]


CUTS = ["temperature", "top_k", "top_p", "min_p"]
PENALTIES = ["repetition", "presence", "frequency", "banned"]
RARE_CUTS = ["dynamic", "typical", "epsilon", "eta", "top_h", "top_n_sigma", "p_less", "xtc"]
CONTROLS = ["sequences", "ngram", "min_tokens", "thinking", "normalized", "spared", "spared_dry"]
EVERY_KIND = [*CUTS, *PENALTIES, "bias", "allowed", "dry", *RARE_CUTS, *CONTROLS]


def random_chain(rng, size, rows=None, kinds=None, text=(0, 1, 2)):
    """One to five stages in any order. With `rows`, settings differ from row to row.

    `kinds` has to ask for the `CONTROLS`. Their ids come from `text`, so that they act on a history
    like it, of which up to a dozen tokens were generated.
    """

    def pick(*values):
        if rows and rng.random() < 0.7:
            return [values[i] for i in rng.integers(len(values), size=rows)]
        return values[rng.integers(len(values))]

    def ids(most):
        return rng.integers(0, size + 2, rng.integers(1, most + 1)).tolist()

    def fewest():
        return {"min_tokens_to_keep": pick(1, 1, 1, 2, 9, 200)}

    def ties():
        return {"keep_ties": bool(rng.random() < 0.3)}

    def window():
        return pick(None, None, 0, 1, 10)

    def phrase(most):
        length = rng.integers(1, most + 1)
        start = rng.integers(len(text))
        return [int(token) for token in text[start : start + length]]

    def thinking():
        start, end = phrase(2), phrase(2) + ids(2) * int(rng.integers(2))
        return ts.ThinkingBudget(pick(0, 1, 3, 8), start=start, end=end + [0] * (start == end))

    def spared():
        stage = [ts.RepetitionPenalty, ts.PresencePenalty, ts.FrequencyPenalty][rng.integers(3)]
        return stage(pick(0.7, 1.2, 9), window(), penalize_prompt=False)

    controls = {
        "sequences": lambda: ts.BannedSequences([phrase(4) for _ in range(rng.integers(1, 30))]),
        "ngram": lambda: ts.NoRepeatNGram(pick(0, 1, 2, 2, 3, 5), pick(None, None, 3, 10)),
        "min_tokens": lambda: ts.MinTokens(pick(0, 3, 8, 100), phrase(6)),
        "thinking": thinking,
        "normalized": lambda: ts.RepetitionPenalty(
            pick(1, 0.7, 1.2, 3), window(), penalize_prompt=bool(rng.integers(2)), normalized=True
        ),
        "spared": spared,
        "spared_dry": lambda: ts.DRY(pick(0.8, 3), 1.75, pick(1, 2), penalize_prompt=False),
    }
    makers = {
        "temperature": lambda: ts.Temperature(pick(0.6, 0.05, 1, 1.4, 3, 40, 0.8, 2, None, 0)),
        "top_k": lambda: ts.TopK(pick(0, 1, 3, 20, 50, 300, 1000, size // 2), **ties()),
        "top_p": lambda: ts.TopP(pick(0.2, 0.7, 0.9, 0.99, 0.99999, 1), **fewest(), **ties()),
        "min_p": lambda: ts.MinP(pick(0, 1e-7, 1e-3, 0.05, 0.5), **fewest()),
        "bias": lambda: ts.LogitBias({i: rng.choice([-np.inf, -3, 0.5, 12]) for i in ids(30)}),
        "banned": lambda: ts.BannedTokens(ids(size // 2 + 1)),
        "allowed": lambda: ts.AllowedTokens(ids(2 * size)),
        "repetition": lambda: ts.RepetitionPenalty(pick(1, 0.7, 1.2, 3), window()),
        "presence": lambda: ts.PresencePenalty(pick(0, -1, 0.5, 20), window()),
        "frequency": lambda: ts.FrequencyPenalty(pick(0, -0.3, 0.2, 2), window()),
        "dry": lambda: ts.DRY(
            pick(0, 0.8, 3), pick(1, 1.75), pick(1, 2), window(), breakers=ids(2)
        ),
        "dynamic": lambda: ts.DynamicTemperature(pick(0, 0.5), pick(0.5, 2), pick(0, 0.5, 1, 2)),
        "typical": lambda: ts.Typical(pick(0.2, 0.8, 0.98, 1), **fewest(), **ties()),
        "epsilon": lambda: ts.Epsilon(pick(0, 1e-6, 3e-4, 0.02), **fewest()),
        "eta": lambda: ts.Eta(pick(0, 1e-6, 3e-4, 0.02), **fewest()),
        "top_h": lambda: ts.TopH(pick(None, 0.4, 0.9, 1)),
        "top_n_sigma": lambda: ts.TopNSigma(pick(0, 0.5, 2, 4)),
        "p_less": lambda: ts.PLess(pick(True, True, False, None)),
        "xtc": lambda: ts.XTC(
            pick(0, 0.5, 1, 1), pick(1e-4, 0.01, 0.1), **fewest(), **ties(), special_tokens=ids(3)
        ),
    }
    chosen = rng.choice(kinds or list(makers), rng.integers(1, 6))
    chain = [(makers | controls)[kind]() for kind in chosen]
    if kinds in (None, EVERY_KIND) and rng.random() < 0.2:
        mirostat = ts.Mirostat(pick(1, 3, 8), pick(0.1, 1))
        chain.append(mirostat if rng.random() < 0.5 else ts.AdaptiveP(pick(0.1, 0.6), pick(0, 0.9)))
    return chain
