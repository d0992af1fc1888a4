"""The names of `tokensampler` itself: every one that is imported here."""

from tokensampler.arrays import fresh_seed as fresh_seed
from tokensampler.backends.cpu import get_num_threads as get_num_threads
from tokensampler.backends.cpu import set_num_threads as set_num_threads
from tokensampler.cdf import categorical as categorical
from tokensampler.cdf import categorical_search as categorical_search
from tokensampler.cdf import fixed_point_cdf as fixed_point_cdf
from tokensampler.controls.loops import RepetitionLimit as RepetitionLimit
from tokensampler.controls.phrases import BannedPhrases as BannedPhrases
from tokensampler.controls.thinking import Thinking as Thinking
from tokensampler.engine.choice import Choice as Choice
from tokensampler.engine.invalid import InvalidScoresError as InvalidScoresError
from tokensampler.engine.invalid import InvalidScoresWarning as InvalidScoresWarning
from tokensampler.generation import Generation as Generation
from tokensampler.plan import Status as Status
from tokensampler.results.draw import BatchDraw as BatchDraw
from tokensampler.results.draw import Draw as Draw
from tokensampler.results.explanation import Explanation as Explanation
from tokensampler.results.scored import Scored as Scored
from tokensampler.sampler import Sampler as Sampler
from tokensampler.stages.base import Stage as Stage
from tokensampler.stages.controls import *  # noqa: F403
from tokensampler.stages.cuts import *  # noqa: F403
from tokensampler.stages.edits import *  # noqa: F403
from tokensampler.stages.memory import *  # noqa: F403
from tokensampler.stages.temperature import *  # noqa: F403
from tokensampler.stepping import draw_batch as draw_batch
from tokensampler.stepping import step as step
from tokensampler.typing import Hook as Hook
