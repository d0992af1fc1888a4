"""The stages of a chain: frozen dataclasses that print, compare, pickle and check themselves."""

from tokensampler.stages import controls, cuts, edits, memory, temperature
from tokensampler.stages.controls import *  # noqa: F403
from tokensampler.stages.cuts import *  # noqa: F403
from tokensampler.stages.edits import *  # noqa: F403
from tokensampler.stages.memory import *  # noqa: F403
from tokensampler.stages.temperature import *  # noqa: F403

__all__: list[str] = []
__all__ += controls.__all__
__all__ += cuts.__all__
__all__ += edits.__all__
__all__ += memory.__all__
__all__ += temperature.__all__
