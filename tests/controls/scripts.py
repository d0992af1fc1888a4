"""A stand-in for a model that tries to write a given text, and a loop that runs it."""

import numpy as np

from tests.controls.vocabularies import encoded, thinker
from tests.support.tiny_models import EOS

THINKER = thinker()
SIZE = 300  # padded, as a model's rows are
OPEN = "user: hi\nassistant:<think>"


def favouring(token, lead=30.0):
    scores = np.zeros(SIZE, np.float32)
    scores[token] = lead
    return scores


def run(sampler, thought, answer="", prompt=OPEN, limit=100, tokenizer=THINKER, **options):
    """Once its thought has been ended, it goes on to the answer, and then to the end token."""
    generation = sampler.start(encoded(tokenizer, prompt), seed=0, **options)
    thought, answer = (
        encoded(tokenizer, x) if isinstance(x, str) else x for x in (thought, answer)
    )
    has_thought = False
    while generation.position < limit:
        has_thought |= generation.phase == "thinking"
        script = (
            thought if thought and (generation.phase == "thinking" or not has_thought) else answer
        )
        token = generation.step(favouring(script[0] if script else EOS))
        if script and token == script[0]:
            del script[0]
        if token == EOS:
            break
    return generation


def written(*arguments, tokenizer=THINKER, **options):
    return tokenizer.decode(run(*arguments, tokenizer=tokenizer, **options).tokens)
