"""What a matcher allows, and texts written at random within it."""

import numpy as np

from tests.support.tiny_models import EOS

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^[a-c]{1,4}$"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["cat", "dög", True]}, "maxItems": 2},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}


def allowed(matcher):
    return np.flatnonzero(np.unpackbits(matcher.mask().view(np.uint8), bitorder="little")).tolist()


def random_tokens(grammar, seed):
    generator, matcher, tokens = np.random.default_rng(seed), grammar.matcher(), []
    while not matcher.finished:
        tokens.append(int(generator.choice(allowed(matcher))))
        matcher.append(tokens[-1:])
    return tokens


def random_texts(grammar, count=30):
    return {bytes(random_tokens(grammar, seed)[:-1]).decode() for seed in range(count)}


def accepts(grammar, text):
    try:
        grammar.matcher().append([*text.encode(), EOS])
    except ValueError:
        return False
    return True
