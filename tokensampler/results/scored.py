"""The result of Sampler.score."""

from dataclasses import dataclass
from typing import Generic

from tokensampler.typing import ArrayT


@dataclass(slots=True, eq=False)
class Scored(Generic[ArrayT]):
    """Arrays of the scores' framework and device, in the shape of the tokens. Padding gets 0.

    On torch and MLX scores, the first three are differentiable.

    Attributes:
        logprob: float32, under the distribution that was sampled; -inf if it cannot be drawn,
            because it was cut or is less than 2^-41 times as likely as the best token.
        model_logprob: float32, under the plain softmax of the scores.
        entropy: float32, in nats, of the distribution that was sampled.
        kept: int64, how many tokens survived the mask and the stages.
        drawn: int64, the token that the seed gives after the same history, and -1 at padding.
            None without a seed.
    """

    logprob: ArrayT
    model_logprob: ArrayT
    entropy: ArrayT
    kept: ArrayT
    drawn: ArrayT | None
