"""One draw for each of several requests, which may differ in everything.

Rows are drawn together wherever they can be: those of a GPU in one set of dispatches, and those of
the CPU in one native call. A row with hooks, for the reference or with a forced token goes alone.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokensampler import _core
from tokensampler.arrays import Array, Framework, part_of, snapshot, to_numpy
from tokensampler.backends import GPUS
from tokensampler.backends.request import Request
from tokensampler.backends.text import Text
from tokensampler.engine import masks
from tokensampler.engine.choice import choice, shared_replay, stays_on_cpu
from tokensampler.engine.engine import Engine
from tokensampler.plan import Outcome, Plan, Want

_TOKEN_ONLY = Want()
_LOGPROB = Want(mass=True, logprob=True)  # all that a GPU can report without a wait
_NO_STEPS = Plan([])


class Part(NamedTuple):
    """Some of the rows, and their outcome."""

    rows: list[int]
    outcome: Outcome


class Rows:
    """The draws of a step. A row that has failed already has no request.

    Attributes:
        lazy: what GPUs drew.
        errors: what a row that went alone raised, by its index.
    """

    def __init__(
        self,
        engines: Sequence[Engine],
        requests: dict[int, Request],
        scores: Array,
        framework: Framework,
        want: Want | None,
    ) -> None:
        self._engines, self._scores, self._framework, self._want = engines, scores, framework, want
        self._requests = requests
        self.lazy: list[Part] = []
        self.errors: dict[int, Exception] = {}
        self._for_the_best: dict[int, Request] = {}

        together = {i: x for i, x in requests.items() if engines[i].plan and x.forced is None}
        on_cpu = together
        for name in {engine.backend for engine in engines}:
            if not stays_on_cpu(name, framework) and not (want and want.weights):
                taken = self._given_to_gpu([i for i in together if engines[i].backend == name])
                on_cpu = {i: request for i, request in on_cpu.items() if i not in taken}
        if on_cpu:
            self.host = self._natively(on_cpu)
        if len(on_cpu) < len(requests):
            self._finish([row for row in requests if row not in together])

    def _finish(self, alone: list[int]) -> None:
        """Draw the rows that go alone, and gather all that turns out to be on the host."""
        for row in alone:
            try:
                self._alone(row)
            except Exception as error:
                self.errors[row] = error
        parts, self.lazy = self.lazy, []
        for part in parts:
            if isinstance(part.outcome.token, np.ndarray):
                self._copy_to_host(part)
            else:
                self.lazy.append(part)

    @functools.cached_property
    def host(self) -> Outcome:
        """[rows]: what was drawn on the host. Each other row has token 0 and no probability."""
        outcome = Outcome.blank(_NO_STEPS, tuple(self._scores.shape), self._want or _TOKEN_ONLY)
        _clear(outcome, slice(None))
        return outcome

    def joined(self, name: str) -> Array:
        """The "token", "status" or "logprob" of all rows in the scores' framework, with no wait."""
        if self.lazy and len(self.lazy[0].rows) == len(self._engines):
            return getattr(self.lazy[0].outcome, name)
        framework, scores = self._framework, self._scores
        parts = [getattr(outcome, name) for _, outcome in self.lazy]
        own = _core.logprobs(self.host, 0)[0] if name == "logprob" else getattr(self.host, name)
        own = (
            framework.tokens(own, scores) if name == "token" else framework.from_numpy(own, scores)
        )
        if not parts:
            return own
        lazy = [row for rows, _ in self.lazy for row in rows]
        places = np.arange(len(own))
        places[lazy] = len(own) + np.arange(len(lazy))
        return framework.join([own, *parts])[framework.from_numpy(places, scores)]

    def token_with(self, status: Array, logprob: Array | None) -> Array:
        """The joined token, such that a GPU which computes it computes all else of the step."""
        token, (rows, first) = self.joined("token"), self.lazy[0]
        if len(rows) == len(self._engines) and first.receipt is not None and logprob is None:
            return token  # a replayed graph's token brings its status along
        reports = [status, logprob, *(outcome.status for _, outcome in self.lazy)]
        return self._framework.carrying(token, [x for x in reports if x is not None])

    def state(self) -> Array:
        """Each row's memory. No GPU has a stage with memory, so the host's rows hold all of it."""
        return self.host.state if "host" in vars(self) else None

    def best(self) -> Outcome:
        """`host` with the rows of GPUs drawn again on the CPU, since no kernel ranks the tokens."""
        if not self._for_the_best:
            return self.host
        chosen = np.isin(np.arange(len(self._engines)), list(self._for_the_best))
        return self.host.with_rows(chosen, self._natively(self._for_the_best))

    def _given_to_gpu(self, rows: list[int]) -> set[int]:
        """Those of these rows that their back end's GPU draws."""
        if rows and self._on_gpu(rows):
            return set(rows)
        own = [i for i in rows if self._gpu_for([i], self._joined([i])) in GPUS]
        return set(own) if own and self._on_gpu(own) else set()

    def _on_gpu(self, rows: list[int]) -> bool:
        scores, requests = self._scores, [self._requests[i] for i in rows]
        if len(rows) < len(self._engines):
            scores = part_of(scores, self._framework.from_numpy(np.array(rows), scores))
        want = _LOGPROB if self._want else None
        if len(rows) == 1:  # its engine keeps the graph, however many other requests there are
            (own,) = requests
            own = own if own.scores is scores else dataclasses.replace(own, scores=scores)
            outcome = self._engines[rows[0]].replayed(own, want)
        else:
            name = self._engines[rows[0]].backend
            replay = shared_replay(name, self._plans(rows), self._framework.name)
            outcome = replay.draw(scores, requests, want is not None) if replay else None
        if outcome is None:
            request = self._joined(rows)
            if (name := self._gpu_for(rows, request)) not in GPUS:
                return False
            request.scores, histories = scores, [own.history_as_it_is() for own in requests]
            request.tokens = histories if any(ids is not None for ids in histories) else None
            outcome = GPUS[name].run_rows(self._plans(rows), request, want or _TOKEN_ONLY)
        if self._want and self._want.top:
            self._scores = snapshot(self._scores)
            for row, plan, own in zip(rows, self._plans(rows), requests, strict=True):
                ids = own.history_as_it_is()
                # The row is drawn again later, when its history will have grown, so copy it.
                if isinstance(ids, _core.History):
                    ids = ids.array(max(len(ids) - plan.reach, 0))
                mask = snapshot(own.mask)  # a control refills its mask at the next step
                self._for_the_best[row] = dataclasses.replace(own, tokens=ids, mask=mask)
        self.lazy.append(Part(rows, outcome))
        return True

    def _plans(self, rows: list[int]) -> tuple[Plan, ...]:
        return tuple([self._engines[i].chain.plans[0] for i in rows])

    def _joined(self, rows: list[int]) -> Request:
        """One request as `Gpu.run_rows` takes it, but for its scores and histories."""
        requests = [self._requests[i] for i in rows]
        inputs = [(x.seed, x.stream, x.position, x.generated, x.mask) for x in requests]
        seeds, streams, positions, generated, own = map(list, zip(*inputs, strict=True))
        mask = own if any(mask is not None for mask in own) else None
        return Request(
            self._scores, self._framework, seeds, streams, positions, None, mask, None, generated
        )

    def _gpu_for(self, rows: list[int], request: Request) -> str:
        want = _LOGPROB if self._want else _TOKEN_ONLY
        return choice(self._engines[rows[0]].backend, self._plans(rows), request, want).name

    def _natively(self, requests: dict[int, Request]) -> Outcome:
        """[rows] from one native call, which leaves out the rows that have no request."""
        count, size = self._scores.shape
        columns: list[tuple[object, ...]] = [(None, 0, 0, 0, 0, None, None, None)] * count
        for i, x in requests.items():
            tokens: object = x.tokens
            mask = x.mask
            if type(tokens) is Text:
                tokens = tokens.history() if tokens.pending else tokens.known
            elif tokens is not None:
                tokens = to_numpy(tokens)
            if mask is not None and type(mask) is not np.ndarray:
                mask = masks.on_host(mask, size)
            plan = self._engines[i].native
            columns[i] = plan, x.seed, x.stream, x.position, x.generated, tokens, mask, x.state
        plans, seeds, streams, positions, generated, texts, bits, states = zip(
            *columns, strict=True
        )
        outcome = _core.run(
            plans, self._framework.read(self._scores), seeds, streams, positions, generated, texts,
            bits, states, self._want, None,
        )  # fmt: skip
        assert outcome, "the inputs of generations always fit"
        if len(requests) < count:
            _clear(outcome, [i for i in range(count) if i not in requests])
        return outcome

    def _alone(self, row: int) -> None:
        scores = part_of(self._scores, np.s_[row : row + 1])
        request = dataclasses.replace(self._requests[row], scores=scores)
        engine, want = self._engines[row], self._want
        if want and not want.logprob:  # ranking the tokens later would call the hooks again
            engine = engine.on_host()
        self.lazy.append(Part([row], engine.outcome(request, want)))

    def _copy_to_host(self, part: Part) -> None:
        if part.outcome.state is not None and self.host.state is None:
            self.host.state = np.full(len(self._engines), np.nan)
        for name, values in vars(part.outcome).items():
            if values is not None and getattr(self.host, name) is not None:
                getattr(self.host, name)[part.rows] = values


def _clear(outcome: Outcome, rows: slice | list[int]) -> None:
    """Fill in rows that the host has not drawn."""
    for name, values in vars(outcome).items():
        if values is not None:
            values[rows] = {"mass": 1, "top_ids": -1, "state": np.nan}.get(name, 0)
