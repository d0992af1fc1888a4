"""One step of many generations: `draw_batch`, and `step`, which is all or nothing."""

import functools
from collections.abc import Sequence
from typing import Any

from tokensampler.arrays import Array, Framework, adopted, checked_framework, snapshot, tokens_like
from tokensampler.backends.request import Request
from tokensampler.backends.text import LazyIds
from tokensampler.engine import invalid
from tokensampler.engine.engine import plain_logprob
from tokensampler.engine.handles import eagerly, is_compiling
from tokensampler.engine.masks import masks_for_rows
from tokensampler.engine.rows import Rows
from tokensampler.engine.track import Track
from tokensampler.generation import Generation
from tokensampler.plan import Want
from tokensampler.results.draw import BatchDraw, filled, make_draw, want_for
from tokensampler.typing import ArrayT, Mask


def draw_batch(
    generations: Sequence[Generation],
    scores: ArrayT,
    *,
    mask: Mask | Sequence[Mask | None] | None = None,
    logprobs: int | None = None,
    probs: bool = False,
    model_logprob: bool = False,
) -> BatchDraw[ArrayT]:
    """`Generation.draw` for each row of scores [rows, V], in one native call or set of dispatches.

    The generations may belong to different samplers. A row that fails does not move, and the
    result's `errors` has its exception. On a GPU, no control waits for these scores.

    Args:
        mask: an int32 bitmask for all rows or for each, or a list that holds one or None for each.
    """
    if is_compiling():
        reports = {"logprobs": logprobs, "probs": probs, "model_logprob": model_logprob}
        return eagerly(draw_batch, generations, scores, mask=mask, **reports)
    scores = adopted(scores)
    want = want_for(logprobs, probs, scores)
    taken = _BatchStep(generations, scores, mask, want, all_or_nothing=False)
    return taken.result(logprobs, model_logprob)


def step(
    generations: Sequence[Generation],
    scores: ArrayT,
    *,
    mask: Mask | Sequence[Mask | None] | None = None,
) -> ArrayT:
    """The tokens [rows] of `draw_batch`. If a row fails, it raises, and no generation has moved.

    So on a GPU it waits for its rows if one of them can fail, as `Generation.step` does.
    """
    if is_compiling():
        return eagerly(step, generations, scores, mask=mask)
    scores = adopted(scores)
    if mask is None and type(generations) is list and len(generations) == 1:
        _check(generations, scores)
        return generations[0].step(scores)
    taken = _BatchStep(generations, scores, mask, None, all_or_nothing=True)
    return (
        taken.rows.joined("token")
        if taken.rows.lazy
        else tokens_like(taken.rows.host.token, scores)
    )


class _BatchStep:
    """Making one takes the step. If that raises, every generation is back where it was."""

    def __init__(
        self,
        generations: Sequence[Generation],
        scores: Array,
        mask: Array,
        want: Want | None,
        all_or_nothing: bool,
    ) -> None:
        self._framework = _check(generations, scores)
        self._generations, self._scores = generations, scores
        self._errors: dict[int, Exception] = {}
        self._verdicts: list[tuple[Track, invalid.Verdict]] = []
        requests = self._requests(mask)
        if all_or_nothing and self._errors:
            raise invalid.as_one(self._errors)
        self._engines = [generation._engine for generation in generations]
        self.rows = Rows(self._engines, requests, scores, self._framework, want)
        self._errors |= self.rows.errors
        try:
            self._keep(all_or_nothing)
        except BaseException:
            for row, request in requests.items():
                generations[row]._track.go_back_to(request.key().position)
            raise

    def _requests(self, mask: Array) -> dict[int, Request]:
        generations, scores = self._generations, self._scores
        masks: Sequence[Array] = [None] * len(generations)
        if mask is not None:
            masks = masks_for_rows(mask, len(masks), scores.shape[1], _reader_of_masks(generations))
        requests = {}
        for row, generation in enumerate(generations):
            try:
                requests[row] = generation._request(scores, self._framework, masks[row], row)
            except Exception as error:
                self._errors[row] = error
        return requests

    def _keep(self, all_or_nothing: bool) -> None:
        rows, errors = self.rows, self._errors
        on_host: Sequence[int] = range(len(self._engines))
        if rows.lazy:
            lazy = self._keep_lazy()
            on_host = [row for row in on_host if row not in lazy]
        has_faults = bool(on_host) and self._keep_from_host(on_host)
        if all_or_nothing and (errors or self._verdicts) and self._settle():
            raise invalid.as_one(errors)
        if has_faults:
            invalid.warn_of(rows.host.status, [engine.watch for engine in self._engines])
        for own, outcome in rows.lazy:
            invalid.warn_later(outcome, [self._engines[row].watch for row in own])

    def _keep_lazy(self) -> set[int]:
        """Append the tokens that GPUs drew, and give their rows."""
        lazy = set()
        for own, outcome in self.rows.lazy:
            lazy.update(own)
            tokens, statuses = LazyIds(outcome.token), None
            for place, row in enumerate(own):
                track, watch = self._generations[row]._track, self._engines[row].watch
                track.append_lazy(tokens, place)
                if watch.fatal:
                    statuses = statuses or invalid.to_be_read(outcome)
                    track.verdict = invalid.Verdict(statuses, place, row, watch, self._errors)
                    self._verdicts.append((track, track.verdict))
        return lazy

    def _keep_from_host(self, rows: Sequence[int]) -> bool:
        """Append the tokens of those rows that have not failed, and tell if any had bad scores."""
        host, errors, generations = self.rows.host, self._errors, self._generations
        tokens, statuses, states = host.token.tolist(), host.status.tolist(), host.state
        for row in rows:
            if statuses[row] and (error := self._engines[row].watch.error_in(row, statuses[row])):
                errors[row] = error
            if row not in errors:
                try:
                    generations[row]._keep(tokens[row], states, row)
                except Exception as refusal:
                    errors[row] = refusal
        if errors:
            host.token[list(errors)] = 0
        return any(statuses)

    def _settle(self) -> dict[int, Exception]:
        for track, verdict in self._verdicts:
            if track.verdict is verdict:
                track.settle()
            elif error := verdict.error():  # the generation has gone on or back since
                self._errors.setdefault(verdict.row, error)
        return dict(sorted(self._errors.items()))

    def result(self, logprobs: int | None, model_logprob: bool) -> BatchDraw[Any]:
        rows, scores = self.rows, self._scores
        result: BatchDraw[Any]
        if not rows.lazy:
            host = rows.host
            result = BatchDraw(host.token, host.status, host.state)
            filled(result, rows.best(), scores, logprobs)
        else:
            status = rows.joined("status")
            logprob = None if logprobs is None else rows.joined("logprob")
            result = BatchDraw(rows.token_with(status, logprob), status, rows.state(), logprob)
            if logprobs is not None:
                best = functools.cache(lambda: make_draw(rows.best(), scores, logprobs))
                result._defer("top_tokens", lambda: best().top_tokens)
                result._defer("top_logprobs", lambda: best().top_logprobs)
        if model_logprob:
            if rows.lazy:
                given = snapshot(scores), snapshot(result.token)
                result._defer("model_logprob", lambda: plain_logprob(*given))
            else:
                result.model_logprob = plain_logprob(scores, rows.host.token)
        if self._verdicts:
            result._defer("errors", self._settle)
        elif self._errors:
            result.errors = self._settle()
        return result


def _reader_of_masks(generations: Sequence[Generation]) -> str:
    """Controls need masks on the host, and a row's slice would queue behind the forward pass."""
    if any(x._track.controls for x in generations):
        return "cpu"
    return "cuda" if any(x._engine.backend == "cuda" for x in generations) else "auto"


def _check(generations: Sequence[Generation], scores: Array) -> Framework:
    is_list = type(generations) is list or isinstance(generations, Sequence)
    if not is_list or set(map(type, generations)) - {Generation}:
        raise TypeError(
            f"generations must be a list of what Sampler.start gives, but is {generations!r:.80}"
        )
    if len(set(generations)) < len(generations):
        raise ValueError("generations must hold each generation once: fork() makes another")
    framework, shape = checked_framework(scores), scores.shape
    if len(shape) != 2 or shape[0] != len(generations):
        raise ValueError(
            f"scores must be [rows, V] with a row for each of the {len(generations)} generations, "
            f"but their shape is {tuple(shape)}"
        )
    return framework
