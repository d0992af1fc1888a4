"""Where a pickle of `make_sampler` itself, as in a `functools.partial`, looks for it."""

from tokensampler.drop_in.sampler import make_sampler  # noqa: F401
