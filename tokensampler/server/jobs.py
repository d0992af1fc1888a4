"""What passes between the thread that speaks HTTP and the thread that generates."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tokensampler.server.errors import ApiError
from tokensampler.server.model.models import ModelKey
from tokensampler.server.schema.bodies import ChatBody, CompletionBody, Json


class Job(NamedTuple):
    """A checked request. It pickles, so every rank gets the same, seed included."""

    id: int
    key: ModelKey
    body: ChatBody | CompletionBody
    seed: int
    size: int = 0  # of its body, in bytes


class Prepared(NamedTuple):
    """Rank 0 has the job's prompts and sampler, or has failed to make them."""

    id: int
    error: ApiError | None


class Cancel(NamedTuple):
    id: int


class Stop(NamedTuple):
    """Ends the generation thread of every rank."""


Order: TypeAlias = Job | Prepared | Cancel | Stop


class Accepted(NamedTuple):
    """The model can serve the request, so a stream may start."""


class Progress(NamedTuple):
    """How many tokens of a long prompt have been read."""

    done: int
    total: int


@dataclass(slots=True)
class Logprob:
    """A token with its log-probability. `offset` is where its text starts, in characters."""

    id: int
    spelling: bytes
    logprob: float
    alternatives: "list[Logprob]"
    offset: int = 0


class Delta(NamedTuple):
    """The next part of one choice. Unless the request is streamed, it is all of the choice."""

    choice: int
    text: str
    reasoning: str
    calls: list[Json]
    entries: list[Logprob] | None
    finish_reason: str | None


class Usage(NamedTuple):
    """Counts of tokens. It is the last event of a request that succeeds."""

    prompt: int
    cached: int
    completion: int
    reasoning: int  # of the completion's


Event: TypeAlias = Job | Accepted | Progress | Delta | Usage | ApiError
