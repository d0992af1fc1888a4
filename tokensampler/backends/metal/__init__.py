"""The Metal back end. Importing it imports no framework."""

from tokensampler.backends.metal.device import available

__all__ = ["available"]
