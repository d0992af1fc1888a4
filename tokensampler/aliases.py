"""Module names that stored pickles use, for classes that now live elsewhere."""

import sys

from tokensampler.results import draw, explanation

sys.modules["tokensampler.draw"] = draw
sys.modules["tokensampler.explanation"] = explanation
