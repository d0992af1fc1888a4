"""Exact, reproducible and fast token sampling for LLM generation loops."""

from tokensampler import aliases  # noqa: F401
from tokensampler.backends.cpu import get_num_threads, set_num_threads
from tokensampler.cdf import categorical, categorical_search, fixed_point_cdf
from tokensampler.engine.invalid import InvalidScoresError, InvalidScoresWarning
from tokensampler.plan import Status
from tokensampler.results.draw import Draw
from tokensampler.results.explanation import Explanation
from tokensampler.sampler import Sampler
from tokensampler.stages import (
    DRY,
    XTC,
    AdaptiveP,
    AllowedTokens,
    BannedTokens,
    DynamicTemperature,
    Epsilon,
    Eta,
    FrequencyPenalty,
    LogitBias,
    MinP,
    Mirostat,
    PresencePenalty,
    RepetitionPenalty,
    Temperature,
    TopH,
    TopK,
    TopNSigma,
    TopP,
    Typical,
)

__version__ = "0.1.0"

__all__ = [
    "DRY",
    "XTC",
    "AdaptiveP",
    "AllowedTokens",
    "BannedTokens",
    "Draw",
    "DynamicTemperature",
    "Epsilon",
    "Eta",
    "Explanation",
    "FrequencyPenalty",
    "InvalidScoresError",
    "InvalidScoresWarning",
    "LogitBias",
    "MinP",
    "Mirostat",
    "PresencePenalty",
    "RepetitionPenalty",
    "Sampler",
    "Status",
    "Temperature",
    "TopH",
    "TopK",
    "TopNSigma",
    "TopP",
    "Typical",
    "categorical",
    "categorical_search",
    "fixed_point_cdf",
    "get_num_threads",
    "set_num_threads",
]
