"""Where the first release's pickles look for what is now in results/."""

from tokensampler.results.draw import Draw  # noqa: F401
