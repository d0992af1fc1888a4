"""Exact, reproducible and fast token sampling for LLM generation loops."""

from tokensampler import aliases  # noqa: F401
from tokensampler.arrays import fresh_seed
from tokensampler.backends.cpu import get_num_threads, set_num_threads
from tokensampler.cdf import categorical, categorical_search, fixed_point_cdf
from tokensampler.engine.choice import Choice
from tokensampler.engine.invalid import InvalidScoresError, InvalidScoresWarning
from tokensampler.generation import Generation, step
from tokensampler.plan import Status
from tokensampler.results.draw import Draw
from tokensampler.results.explanation import Explanation
from tokensampler.results.scored import Scored
from tokensampler.sampler import Sampler
from tokensampler.stages import (
    DRY,
    XTC,
    AdaptiveP,
    AllowedTokens,
    BannedSequences,
    BannedTokens,
    DynamicTemperature,
    Epsilon,
    Eta,
    FrequencyPenalty,
    LogitBias,
    MinP,
    MinTokens,
    Mirostat,
    NoRepeatNGram,
    PresencePenalty,
    RepetitionPenalty,
    Temperature,
    ThinkingBudget,
    TopH,
    TopK,
    TopNSigma,
    TopP,
    Typical,
)
from tokensampler.stages.base import Stage
from tokensampler.typing import Hook

__version__ = "0.1.0"

__all__ = [
    "DRY",
    "XTC",
    "AdaptiveP",
    "AllowedTokens",
    "BannedSequences",
    "BannedTokens",
    "Choice",
    "Draw",
    "DynamicTemperature",
    "Epsilon",
    "Eta",
    "Explanation",
    "FrequencyPenalty",
    "Generation",
    "Hook",
    "InvalidScoresError",
    "InvalidScoresWarning",
    "LogitBias",
    "MinP",
    "MinTokens",
    "Mirostat",
    "NoRepeatNGram",
    "PresencePenalty",
    "RepetitionPenalty",
    "Sampler",
    "Scored",
    "Stage",
    "Status",
    "Temperature",
    "ThinkingBudget",
    "TopH",
    "TopK",
    "TopNSigma",
    "TopP",
    "Typical",
    "categorical",
    "categorical_search",
    "fixed_point_cdf",
    "fresh_seed",
    "get_num_threads",
    "set_num_threads",
    "step",
]
