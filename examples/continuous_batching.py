"""Continuous batching: requests join and leave a batch, and each gets the tokens it gets alone.

The model is a table that scores the next token by the last one, so only NumPy is needed.
"""

import numpy as np

import tokensampler as ts

VOCAB_SIZE, END, BATCH_SIZE, MAX_TOKENS = 50, 0, 3, 12
TABLE = np.random.default_rng(0).normal(0, 2, (VOCAB_SIZE, VOCAB_SIZE)).astype(np.float32)
TABLE[-1] = -np.inf  # nothing can follow the last id, so one request below fails
TABLE[:, -1] = -np.inf

REQUESTS = [
    (ts.Sampler(temperature=0.8, top_p=0.9, seed=1, on_invalid="raise"), [5, 6]),
    (ts.Sampler(temperature=0, no_repeat_ngram_size=2, on_invalid="raise"), [7]),
    (ts.Sampler(seed=3, on_invalid="raise"), [VOCAB_SIZE - 1]),
    (ts.Sampler(stages=[ts.Mirostat(tau=3)], seed=4, on_invalid="raise"), [8, 9, 10]),
    (ts.Sampler(presence_penalty=1.5, logit_bias={END: 3}, seed=5, on_invalid="raise"), [11]),
]


def model(generations):
    """Scores [rows, V] for the next token of each generation."""
    return TABLE[[(each.prompt + each.tokens)[-1] for each in generations]]


def serve(requests, batch_size):
    """The tokens of each request, or None if it failed."""
    generations = [sampler.start(prompt) for sampler, prompt in requests]
    waiting, running, failed = generations.copy(), [], set()
    while waiting or running:
        while waiting and len(running) < batch_size:
            running.append(waiting.pop(0))
        result = ts.draw_batch(running, model(running))
        failed.update(running[row] for row in result.errors)  # the other rows have moved on
        running = [
            each
            for each, token in zip(running, result.token, strict=True)
            if each not in failed and token != END and each.position < MAX_TOKENS
        ]
    return [None if each in failed else each.tokens for each in generations]


batched = serve(REQUESTS, BATCH_SIZE)
for number, tokens in enumerate(batched):
    print(f"request {number}: {'failed' if tokens is None else tokens}")
assert [tokens is None for tokens in batched] == [False, False, True, False, False]
assert batched == serve(REQUESTS, batch_size=1)
