"""Exact, reproducible and fast token sampling for LLM generation loops."""

from tokensampler import aliases, stages  # noqa: F401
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
from tokensampler.stages.base import Stage
from tokensampler.stages.controls import *  # noqa: F403
from tokensampler.stages.cuts import *  # noqa: F403
from tokensampler.stages.edits import *  # noqa: F403
from tokensampler.stages.memory import *  # noqa: F403
from tokensampler.stages.temperature import *  # noqa: F403
from tokensampler.typing import Hook

__version__ = "0.1.0"

__all__ = [
    "Choice",
    "Draw",
    "Explanation",
    "Generation",
    "Hook",
    "InvalidScoresError",
    "InvalidScoresWarning",
    "Sampler",
    "Scored",
    "Stage",
    "Status",
    "categorical",
    "categorical_search",
    "fixed_point_cdf",
    "fresh_seed",
    "get_num_threads",
    "set_num_threads",
    "step",
]
__all__ += stages.__all__
