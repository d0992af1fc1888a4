"""Replacing the make_sampler of mlx-lm and mlx-vlm, whether they are imported yet or not."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType

from tokensampler.caller import warn

_Maker = Callable[..., object]

_HOMES = ("mlx_lm.sample_utils", "mlx_vlm.sample_utils")
_MOST_GREEDY = 16
_greedy: dict[str, object] = {}  # greedy samplers, keyed by the arguments that they show
_stand_ins: dict[_Maker, _Maker] = {}  # by the original
_warned: set[str] = set()


def install() -> contextlib.AbstractContextManager[object]:
    """Make the `make_sampler` of mlx-lm and of mlx-vlm return our samplers.

    It is replaced under every name that a module has imported, and in packages imported later. A
    call with an argument that ours does not take goes to the original, with one warning.

    In a `with` statement, it lasts to the end of the block, unless it was installed already.
    """
    block = contextlib.ExitStack()
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
        block.callback(uninstall)
        for name in _HOMES:
            _replace_in(sys.modules.get(name))
        _rebind(_stand_ins)
    return block


def uninstall() -> None:
    """Put back what `install` replaced. Samplers that were made meanwhile go on working."""
    if _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)
    _rebind({stand_in: original for original, stand_in in _stand_ins.items()})
    _warned.clear()


def _replace_in(home: ModuleType | None) -> None:
    original = getattr(home, "make_sampler", None)
    is_ours = getattr(original, "__module__", None) == f"{__package__}.sampler"  # put there by hand
    if home and original and not is_ours:
        vars(home)["make_sampler"] = _stand_ins.setdefault(original, _stand_in(original, home))


def _rebind(replacements: dict[_Maker, _Maker]) -> None:
    """Replace these functions among the globals of all modules, whatever they are named there."""
    by_id = {id(old): new for old, new in replacements.items()}
    for module in list(sys.modules.values()) if by_id else ():
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # vars() would load a lazy module
            names.update({n: by_id[id(old)] for n, old in names.copy().items() if id(old) in by_id})


def _stand_in(original: _Maker, home: ModuleType) -> _Maker:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def make_sampler(*args: object, **kwargs: object) -> object:
        if _FINDER not in sys.meta_path:  # a reference to it has outlived `uninstall`
            return original(*args, **kwargs)
        try:
            return _our_sampler(home, signature, args, kwargs)
        except (TypeError, ValueError) as error:  # the program may well run on the original
            name = str(error).partition(" ")[0]  # a message starts with the argument at fault
            if name not in _warned:
                _warned.add(name)
                warn(f"tokensampler leaves this call to {home.__name__}.make_sampler: {error}")
        return original(*args, **kwargs)

    return make_sampler


def _our_sampler(
    home: ModuleType, original: inspect.Signature, args: Sequence[object], kwargs: dict[str, object]
) -> object:
    """For a call of the original, whose order of arguments and defaults depend on its package."""
    from tokensampler.drop_in.sampler import make_sampler  # NumPy and the core load only now

    ours, theirs = inspect.signature(make_sampler).parameters, original.parameters
    shared = {name: value for name, value in kwargs.items() if name in theirs}
    given = original.bind(*args, **shared).arguments | kwargs
    if unknown := [name for name in given if name not in ours]:
        raise TypeError(f"{', '.join(unknown)} is not an argument that it knows")
    arguments = {name: theirs[name].default for name in theirs if name in ours} | given
    if clamp := getattr(home, "clamp_temperature", None):  # mlx-vlm has a lowest temperature
        arguments["temp"] = clamp(arguments["temp"])
    sampler = make_sampler(**arguments)  # type: ignore[arg-type]
    if sampler.temp != 0 or sampler.seed is not None:
        return sampler
    # A batch of mlx-lm draws in one call only if its rows share a sampler, as its greedy rows do.
    if len(_greedy) >= _MOST_GREEDY:
        _greedy.clear()
    return _greedy.setdefault(repr(arguments), sampler)


class _Finder:
    """Finds the two modules as Python would, and gives them a loader that then patches them."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None, /
    ) -> ModuleSpec | None:
        if name not in _HOMES:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment, arg-type]
        return spec


class _Loader:
    def __init__(self, loader: SourceFileLoader) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        if _FINDER in sys.meta_path:
            _replace_in(module)


_FINDER = _Finder()
