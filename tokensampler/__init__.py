"""Exact, reproducible and fast token sampling for LLM generation loops.

The names, which public.py lists, are imported when the first is used. `tokensampler run` must start
a program at once, and must not load NumPy before that program has set its environment for it.
"""

from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec
from sys import _getframe
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# Python looks in the current folder first, so there a clone's source hides the installed package.
if _find_spec("tokensampler._core") is None:
    raise ImportError(
        f"{__path__[0]} is tokensampler's source, without its compiled core. To use an installed "
        "tokensampler, run Python in another folder. To use this source, run `pip install -e .` "
        "in the clone."
    )

if TYPE_CHECKING:
    from tokensampler.public import *  # noqa: F403
else:

    def _loaded() -> dict[str, object]:
        if "__all__" not in globals():
            public = vars(_import_module("tokensampler.public"))
            names = sorted(name for name in public if not name.startswith("_"))
            globals().update({name: public[name] for name in names}, __all__=names)
        return globals()

    def __getattr__(name: str) -> object:
        # For `from tokensampler import stages`, importlib asks here first, in the middle of another
        # of our modules' import. Loading everything then would be circular, so it is told to import
        # that module by itself.
        is_importing = _getframe(1).f_globals.get("__name__") == "importlib._bootstrap"
        if (is_importing and _find_spec(f"{__name__}.{name}")) or name not in _loaded():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return list(_loaded())
