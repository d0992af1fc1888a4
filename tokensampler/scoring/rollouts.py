"""Sequences taken through a chain again, one position at a time."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from tokensampler.arrays import Array, Tensor, checked_framework, dtype_name, part_of
from tokensampler.backends.request import Request, bitmask, check_spans, history, key_part, table
from tokensampler.engine import controlled
from tokensampler.engine.controlled import Share
from tokensampler.engine.engine import PLAIN, Engine
from tokensampler.engine.track import Track
from tokensampler.plan import VOCABULARY_LIMIT, Outcome, Want
from tokensampler.scoring.kept import KeptIds, on_host, without_cuts
from tokensampler.typing import Constraint

_NO_TOKEN = VOCABULARY_LIMIT  # stands for padding: no row has this id, so no stage learns from it


class Rollouts:
    """The checked arguments of `Sampler.score`, as [sequences, positions, ...].

    Only one position's scores are ever copied, and only if they have to be cast or read back.
    """

    def __init__(
        self,
        engines: Sequence[Engine],
        scores: Array,
        tokens: object,
        prompt: object,
        seed: object,
        stream: object,
        position: object,
        mask: object,
        grammar: Constraint | Sequence[Constraint | None] | None,
        kept: object = None,
    ) -> None:
        if kept is not None:
            if mask is not None or grammar is not None:
                raise ValueError("kept= already holds what mask= and grammar= left: pass it alone")
            engines = without_cuts(engines)
        self.engines, self.framework = [x.on_host() for x in engines], checked_framework(scores)
        self._plain = self.engines[0].with_parts(chain=PLAIN)
        self.given_scores, self.shape = scores, tuple(scores.shape[:-1])
        self._read(scores, tokens is not None)
        rows = tuple(self.scores.shape[:2])
        ids = self._ids(tokens, grammar).reshape(rows)
        self.real = ids >= 0
        self._given = np.where(self.real, ids, _NO_TOKEN)

        try:
            before = table("prompt", history([] if prompt is None else prompt), rows[:1], 1)
        except TypeError:
            raise TypeError(
                f"prompt must be token ids, for all sequences or for each, but is {prompt!r:.60}"
            ) from None
        before = np.broadcast_to(before, (rows[0], before.shape[1]))
        self._prompts, self._grammars = before, _grammars(grammar, rows[0])
        self._mask = None
        if mask is not None:  # a copy, since a backward pass may come after it has been refilled
            words = table("mask", bitmask(mask), self.shape, 1)
            words = np.repeat(words, ids.size // max(len(words), 1), axis=0)
            self._mask = words.reshape(*rows, words.shape[1])
        self.kept = None
        if kept is not None:
            sequences = [on_host(kept)] if len(self.shape) == 1 else on_host(kept)
            self.kept = KeptIds(sequences, self.real, self.scores.shape[-1])
        self._set_keys(seed, stream, position)
        self._ids_by_place = np.concatenate([before, ids], axis=1)
        self._states: list[list[Array]] = [[None] for _ in engines]

    def positions(self) -> Iterator[tuple[int, list[Share]]]:
        """Each position, with a share for each chain. A later walk has the first one's memory."""
        chain, (count, length) = self.engines[0].chain, self.real.shape
        is_controlled = bool(chain.controls) or any(x is not None for x in self._grammars)
        follows = is_controlled or any(engine.reads_history for engine in self.engines)
        tracks = [self._track(row) for row in range(count)] if follows else []
        last = np.max(self.real * np.arange(length), axis=1, initial=0).tolist()
        for t in range(length):
            request = self._request(t)
            request.seed, request.stream, request.position = (part[:, t] for part in self._keys)
            request.mask = None if self._mask is None else self._mask[:, t]
            if self.kept:
                request.mask = self.kept.mask_at(t)
            request.generated, real = request.position, self.real[:, t].tolist()
            if chain.hooks and len(self.engines) == 1:  # they see the ids with their padding
                request.tokens = self._ids_by_place[:, : t - length]
            elif follows:
                request.tokens = [track.text for track in tracks]
            if is_controlled:
                live = [x if is_real else None for x, is_real in zip(tracks, real, strict=True)]
                found = controlled.shares(self.engines, live, request)
            else:
                found = [Share(self.engines[0], np.ones(count, bool), request)]
            for share, states in zip(found, self._states, strict=False):
                share.request.state = states[t]
                if len(found) > 1:  # a chain's memory learns nothing from the other's tokens
                    share.request.given = np.where(share.rows, self.tokens_at(t), _NO_TOKEN)
            yield t, found
            for row, track in enumerate(tracks):
                if real[row] and t < last[row]:
                    track.append([int(self._given[row, t])])

    def walk(self, want: Want) -> Iterator[tuple[int, Outcome]]:
        """The outcome at each position. At the end, bad rows meet the sampler's policy."""
        status = np.zeros(self.real.shape, np.uint8)
        for t, found in self.positions():
            outcomes = [(share, share.engine.outcome(share.request, want)) for share in found]
            for (_, own), states in zip(outcomes, self._states, strict=False):
                states.append(own.state)
            outcome = controlled.merged(outcomes)
            status[:, t] = outcome.status
            yield t, outcome
        self.engines[0].watch.see((status * self.real).reshape(self.shape))

    def _track(self, row: int) -> Track:
        """A sequence that starts at a later position has that many generated ids in its prompt."""
        ids, grammar = self._prompts[row], self._grammars[row]
        ids = np.minimum(ids[ids >= 0], _NO_TOKEN - 1).tolist()
        positions = self._keys[2][row, self.real[row]]
        generated = int(positions[0]) if grammar is None and len(positions) else 0
        start = max(len(ids) - generated, 0)
        track = Track(ids[:start], self.engines[0].chain, grammar)
        track.append(ids[start:])
        return track

    def plain(self, t: int, want: Want) -> Outcome:
        """One position under the plain softmax."""
        return self._plain.outcome(self._request(t), want)

    def tokens_at(self, t: int) -> NDArray[np.int64]:
        return self._given[:, t]

    def _request(self, t: int) -> Request:
        host = None if self._host is None else self._host[:, t]
        scores = part_of(self.scores, np.s_[:, t])
        return Request(scores, self.framework, 0, given=self.tokens_at(t), host=host)

    def _read(self, scores: Array, has_tokens: bool) -> None:
        rank = len(scores.shape)
        if rank > 3 or (has_tokens and rank < 2):
            raise ValueError(
                "scores must be [sequences, positions, V] or [positions, V], "
                f"but their shape is {tuple(scores.shape)}"
            )
        in_place = dtype_name(scores) in ("float32", "float16", "bfloat16")
        if self.framework.name == "torch":
            tensor: Tensor = scores
            scores, in_place = tensor.detach(), in_place and tensor.is_cpu
        # Without tokens, the rows of [rows, V] are sequences at one position, as in a draw.
        axes = ((None, None), (None,) if has_tokens else (slice(None), None), ())[rank - 1]
        self.scores = part_of(scores, axes) if axes else scores
        self._host = self.framework.read(scores)[axes] if in_place else None

    def _ids(self, tokens: object, grammar: object) -> NDArray[np.int64]:
        if tokens is None:
            chain = self.engines[0].chain
            stage = grammar or chain.follows_text or chain.memory or next(iter(chain.hooks), None)
            if stage and self.scores.shape[1] > 1:
                raise ValueError(f"{stage!r} follows the text, so give the tokens that were drawn")
            return np.zeros(self.shape, np.int64)
        if isinstance(tokens, list | tuple) and len({np.shape(row) for row in tokens}) > 1:
            raise ValueError(
                "tokens must be of one length: pad the shorter ones with -1 at the end"
            )
        ids = history(tokens)
        if ids.shape != self.shape:
            raise ValueError(
                f"tokens must have one id for each row of scores, {self.shape}, but have shape "
                f"{ids.shape}: scores[:, t] are those that tokens[:, t] was drawn from, and the "
                "history before them is prompt="
            )
        if ids.size and ids.max() >= self.scores.shape[-1]:
            raise ValueError(
                f"tokens must be below V, which is {self.scores.shape[-1]}, but hold {ids.max()}"
            )
        return ids

    def _set_keys(self, seed: object, stream: object, position: object) -> None:
        chains, rows = [engine.chain for engine in self.engines], self.real.shape
        self.is_seeded = seed is not None
        if seed is None and any(chain.has_coins for chain in chains):
            raise ValueError(
                "XTC's coins come from the seed, so give the seed that was sampled with"
            )
        seeds = self._key("seed", 0 if seed is None else seed)
        positions = self._key("position", 0 if position is None else position)
        if stream is None:
            told_apart = len(seeds) > 1 or len(positions) > 1
            stream = 0 if told_apart else np.arange(rows[0])[:, None]
        streams = self._key("stream", stream)
        if (memory := chains[0].memory or chains[-1].memory) and positions[:, :1].any():
            raise ValueError(f"{memory} has memory, so the tokens must start at position 0")
        if positions.shape[1] == 1:  # that of the first token
            positions = positions + (np.cumsum(self.real, axis=1) - self.real).astype(np.uint64)
        self._keys = [np.broadcast_to(part, rows) for part in (seeds, streams, positions)]

    def _key(self, name: str, value: object) -> NDArray[np.uint64]:
        part, rows = key_part(name, value), self.real.shape
        if part.shape == rows[:1] and name != "position":
            part = part[:, None]  # one for each sequence
        return part.reshape(check_spans(name, part.shape, rows))


def _grammars(
    given: Constraint | Sequence[Constraint | None] | None, count: int
) -> Sequence[Constraint | None]:
    grammars = given if isinstance(given, Sequence) else [given] * count
    if len(grammars) != count or not all(x is None or hasattr(x, "matcher") for x in grammars):
        raise TypeError(
            f"grammar must be a Grammar, or one or None for each of {count} sequences, "
            f"but is {given!r:.60}"
        )
    return grammars
