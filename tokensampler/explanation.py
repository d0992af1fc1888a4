"""Where the first release's pickles look for what is now in results/."""

from tokensampler.results.explanation import Candidate, Explanation, StageReport  # noqa: F401
