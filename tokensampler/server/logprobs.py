"""The log-probability of a token that was written, and those of the best alternatives."""

import functools
import re

import mlx.core as mx
import numpy as np
from mlx_lm.tokenizer_utils import TokenizerWrapper
from transformers.convert_slow_tokenizer import bytes_to_unicode

import tokensampler as ts
from tokensampler.server.jobs import Entry

LOWEST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}


@functools.lru_cache(maxsize=1 << 16)
def spelling(tokenizer: TokenizerWrapper, token: int) -> bytes:
    """A token's bytes. `decode` loses those of part of a character, and a leading space."""
    piece = tokenizer.convert_ids_to_tokens(token) or ""
    if byte := _BYTE_TOKEN.fullmatch(piece):
        return bytes.fromhex(byte[1])
    text: str = tokenizer.decode([token], clean_up_tokenization_spaces=False)
    if "\ufffd" in text and all(letter in _BYTE_OF for letter in piece):
        return bytes(_BYTE_OF[letter] for letter in piece)
    if piece.startswith("\u2581") and text != piece:
        text = piece.replace("\u2581", " ")
    return text.encode()


def of_draw(tokenizer: TokenizerWrapper, token: int, draw: "ts.Draw[mx.array]") -> Entry:
    """In the distribution that was sampled."""
    ids, logprobs = (np.array(top)[0].tolist() for top in (draw.top_tokens, draw.top_logprobs))
    best = list(zip(ids, logprobs, strict=True))
    return _entry(tokenizer, token, np.array(draw.logprob).item(), best)


def of_scores(
    tokenizer: TokenizerWrapper, token: int, scores: mx.array, count: int, vocab_size: int
) -> Entry:
    """In the softmax of scores [1, V]. As in a draw, NaN is masked and the first +inf wins.

    A draw's weights end near e^-20, so a plain Sampler could not report a less likely token.
    """
    row = np.array(scores[0].astype(mx.float32))
    row[np.isnan(row)] = -np.inf
    top = row.argmax()
    with np.errstate(over="ignore", invalid="ignore"):
        row = row - row[top] if np.isfinite(row[top]) else np.full_like(row, -np.inf)
    row[top] = 0
    row -= np.log(np.exp(row).sum(dtype=np.float64))
    known = row[:vocab_size]
    ids = np.empty(0, int)
    if count := min(count, known.size):
        ids = np.flatnonzero(known >= np.partition(known, -count)[-count])
        ids = ids[np.argsort(-known[ids], kind="stable")[:count]]
    best = zip(ids.tolist(), known[ids].tolist(), strict=True)
    return _entry(tokenizer, token, float(row[token]), list(best))


def _entry(
    tokenizer: TokenizerWrapper, token: int, logprob: float, best: list[tuple[int, float]]
) -> Entry:
    """A token that cannot be drawn is no alternative."""
    alternatives = [
        Entry(other, spelling(tokenizer, other), max(value, LOWEST), [])
        for other, value in best
        if value > -np.inf
    ]
    return Entry(token, spelling(tokenizer, token), max(logprob, LOWEST), alternatives)
