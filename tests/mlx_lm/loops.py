"""The tokens that a request should get, and those that it gets from mlx-lm."""

import mlx.core as mx
import mlx_lm

import tokensampler as ts
from tests.support.tiny_models import EOS

PROMPT = list(b"The ferry left the harbour")
LENGTH = 24


def favour_history(tokens, scores):
    """A hook whose result depends on both ends of the history and on its length."""
    ids = mx.arange(scores.shape[-1])
    return scores + 3.0 * (ids == tokens[0]) + 3.0 * (ids == (tokens[-1] + tokens.size) % EOS)


CHAINS = {
    "plain": [ts.Temperature(0.9), ts.TopK(50), ts.TopP(0.95)],
    "coin": [ts.XTC(0.5, 0.05), ts.MinP(0.01)],
    "history": [ts.RepetitionPenalty(3), ts.FrequencyPenalty(-1), ts.DRY(1, allowed_length=1)],
    "memory": [ts.Mirostat(3, 0.5)],
    "hook": [ts.TopK(250), favour_history, ts.TopP(0.9)],
}


def expected(model, sampler, prompt=PROMPT, length=LENGTH, **keys):
    """The plainest loop: no cache, no batch, and the pure draw on raw scores."""
    tokens, state = list(prompt), None
    for position in range(length):
        scores = model(mx.array([tokens]))[:, -1]
        draw = sampler.draw(scores, position=position, tokens=tokens, state=state, **keys)
        if draw.token.item() == EOS:
            break
        tokens.append(draw.token.item())
        state = draw.state
    return tokens[len(prompt) :]


def responses(lm, prompt=PROMPT, length=LENGTH, **kwargs):
    return list(mlx_lm.stream_generate(*lm, prompt, max_tokens=length, **kwargs))


def streamed(lm, prompt=PROMPT, length=LENGTH, **kwargs):
    return [r.token for r in responses(lm, prompt, length, **kwargs) if r.token != EOS]


def text_of(tokenizer, tokens):
    """The text as mlx-lm streams it, which is not always what `decode` gives."""
    detokenizer = tokenizer.detokenizer
    for token in tokens:
        detokenizer.add_token(token)
    detokenizer.finalize()
    return detokenizer.text
