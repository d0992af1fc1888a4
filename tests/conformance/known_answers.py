"""The inputs of known_answers.json, which pins the token that each seed gives.

Users rely on these tokens, so an answer in the file never changes. After adding a case here, add
its answer with `python -m tests.conformance.known_answers`, which leaves the others alone.
"""

import hashlib
import json
from pathlib import Path

import numpy as np

import tokensampler as ts
from tests.conformance import rows, subjects
from tokensampler.plan import Want
from tokensampler.reference.arithmetic import to_float32

PATH = Path(__file__).with_suffix(".json")
DRAWS = 8

CHAINS = {
    "plain": [],
    "greedy": [ts.Temperature(0)],
    "temperature": [ts.Temperature(1.7)],
    "top_k": [ts.TopK(50)],
    "top_k_ties": [ts.TopK(50, keep_ties=True)],
    "top_p": [ts.TopP(0.9)],
    "hot_top_p": [ts.Temperature(1.5), ts.TopP(0.95, keep_ties=True)],
    "min_p": [ts.MinP(0.05)],
    "fewest": [ts.MinP(0.9, min_tokens_to_keep=6)],
    "model_card": [ts.Temperature(0.7), ts.TopK(50), ts.TopP(0.9), ts.MinP(0.05)],
    "temperature_last": [ts.TopP(0.9), ts.MinP(0.02), ts.TopK(40), ts.Temperature(1.3)],
    "bias": [ts.Temperature(0.7), ts.LogitBias({1: 12.3, 2: -np.inf, 500: 9.1})],
    "banned": [ts.BannedTokens(range(0, 1000, 2))],
    "allowed": [ts.AllowedTokens(range(1, 1000, 7))],
    "repetition_penalty": [ts.RepetitionPenalty(1.3, window=5)],
    "presence_penalty": [ts.PresencePenalty(0.6)],
    "frequency_penalty": [ts.FrequencyPenalty(0.35)],
    "dry": [ts.DRY(0.8, breakers=[4])],
    "normalized_repetition": [ts.Temperature(0.8), ts.RepetitionPenalty(1.3, normalized=True)],
    "generated_only": [ts.TopK(4), ts.FrequencyPenalty(0.9, penalize_prompt=False)],
    "banned_sequences": [ts.TopK(9), ts.BannedSequences([[i] for i in range(1, 70_001, 2)])],
    "no_repeat_ngram": [ts.TopK(4), ts.NoRepeatNGram(3)],
    "min_tokens": [ts.MinTokens(2, range(0, 70_001, 3))],
    "thinking_budget": [ts.ThinkingBudget(2, start=[1], end=[7, 8])],
    "dynamic_temperature": [ts.DynamicTemperature(0.4, 1.9, 0.8)],
    "typical": [ts.Typical(0.7)],
    "epsilon": [ts.Epsilon(3e-3)],
    "eta": [ts.Eta(3e-3)],
    "top_h": [ts.TopH(0.6)],
    "top_n_sigma": [ts.TopNSigma(1.2)],
    "p_less": [ts.PLess()],
    "hot_p_less": [ts.Temperature(2.5), ts.PLess()],
    "xtc": [ts.XTC(0.5, 0.01), ts.XTC(0.9, 0.004)],
    "mirostat": [ts.Mirostat(4, 0.2)],
    "adaptive_p": [ts.MinP(0.01), ts.AdaptiveP(0.05, 0.8)],
}
ROWS = {"float32": 1000, "float16": 300, "bfloat16": 70_001}
CASES = [f"{chain} {dtype}" for chain in CHAINS for dtype in ROWS]


def scores_of(dtype):
    """Bell-shaped scores from SHAKE-128 and IEEE arithmetic, which no library can change."""
    size = ROWS[dtype]
    stream = hashlib.shake_128(dtype.encode()).digest(size * 8)
    sums = np.frombuffer(stream, "<u2").reshape(size, 4).sum(axis=1, dtype=np.int64)
    return rows.stored_as(dtype, ((sums - 2**17) / 17_000).astype(np.float32))


def values_of(dtype):
    return to_float32(scores_of(dtype))


def answer(backend, case):
    """Weights, cut and total at position 0, then the tokens of a few keys."""
    chain, dtype = case.split()
    stages, scores = CHAINS[chain], scores_of(dtype)
    a, b, c = np.argsort(-values_of(dtype), kind="stable")[:3].tolist()
    inputs = {"seed": 42, "tokens": [4, a, b, c, a, b, c, 1, a, b]}
    first = backend.run(stages, scores, Want(mass=True, top=3, weights=True), **inputs)
    inputs["seed"] = [42] * (DRAWS - 2) + [0, 2**64 - 1]
    inputs["position"] = [*range(DRAWS - 3), 2**32 + 1, 0, 2**64 - 1]
    inputs["stream"] = [0] * (DRAWS - 4) + [1, 0, 0, 2**32 - 1]
    later = backend.run(stages, np.broadcast_to(scores, (DRAWS, len(scores))), **inputs)
    return {
        "tokens": later.token.tolist(),
        "cut": int(first.cut),
        "mass": int(first.mass),
        "top_ids": first.top_ids.tolist(),
        "top_weights": first.top_weights.tolist(),
        "weights_sha256": hashlib.sha256(first.weights.astype("<u8").tobytes()).hexdigest()[:16],
        **({} if first.state is None else {"state": float(first.state)}),
    }


def committed():
    return json.loads(PATH.read_text(encoding="utf-8"))


if __name__ == "__main__":
    answers = committed()
    answers |= {case: answer(subjects.REFERENCE, case) for case in CASES if case not in answers}
    lines = ",\n".join(f"{json.dumps(case)}: {json.dumps(it)}" for case, it in answers.items())
    PATH.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")
