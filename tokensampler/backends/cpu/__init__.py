from tokensampler.reference import run as run
