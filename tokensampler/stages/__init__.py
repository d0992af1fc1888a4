"""The stages of a chain: frozen dataclasses that print, compare, pickle and check themselves."""

from tokensampler.stages.controls import BannedSequences, MinTokens, NoRepeatNGram, ThinkingBudget
from tokensampler.stages.cuts import XTC, Epsilon, Eta, MinP, TopH, TopK, TopNSigma, TopP, Typical
from tokensampler.stages.edits import (
    DRY,
    AllowedTokens,
    BannedTokens,
    FrequencyPenalty,
    LogitBias,
    PresencePenalty,
    RepetitionPenalty,
)
from tokensampler.stages.memory import AdaptiveP, Mirostat
from tokensampler.stages.temperature import DynamicTemperature, Temperature

__all__ = [
    "DRY",
    "XTC",
    "AdaptiveP",
    "AllowedTokens",
    "BannedSequences",
    "BannedTokens",
    "DynamicTemperature",
    "Epsilon",
    "Eta",
    "FrequencyPenalty",
    "LogitBias",
    "MinP",
    "MinTokens",
    "Mirostat",
    "NoRepeatNGram",
    "PresencePenalty",
    "RepetitionPenalty",
    "Temperature",
    "ThinkingBudget",
    "TopH",
    "TopK",
    "TopNSigma",
    "TopP",
    "Typical",
]
