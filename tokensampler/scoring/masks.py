"""The masks that a grammar gave along tokens that are already written."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokensampler.engine.masks import under_grammar
from tokensampler.typing import Constraint

_ALL = -1  # a word that allows each of its tokens


def grammar_masks(
    grammar: Constraint | Sequence[Constraint | None],
    prompts: NDArray[np.int64],
    tokens: NDArray[np.int64],
    masks: NDArray[np.int32] | None,
    size: int,
) -> NDArray[np.int32]:
    """[sequences, positions, words]: what the grammar and the caller's masks both allow."""
    grammars = grammar if isinstance(grammar, Sequence) else [grammar] * len(tokens)
    if len(grammars) != len(tokens) or not all(
        g is None or hasattr(g, "matcher") for g in grammars
    ):
        raise TypeError(
            f"grammar must be a Grammar, or one or None for each of {len(tokens)} sequences, "
            f"but is {grammar!r:.60}"
        )
    result = np.zeros((*tokens.shape, -(-size // 32)), np.int32)
    for b, (own, prompt) in enumerate(zip(grammars, prompts, strict=True)):
        matcher = None if own is None else own.matcher(prompt[prompt >= 0].tolist())
        real = np.flatnonzero(tokens[b] >= 0)
        for t in real:
            words = None if masks is None else masks[b, t]
            if matcher:
                words = under_grammar(matcher, words, size, b)
                if t != real[-1]:
                    matcher.append([int(tokens[b, t])])
            if words is None:
                result[b, t] = _ALL
            else:
                result[b, t, : len(words)] = words[: result.shape[-1]]
    return result
