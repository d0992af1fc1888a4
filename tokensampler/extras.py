"""What comes from outside the package: the extras' libraries, their processors, and models."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TypeVar

_Array = TypeVar("_Array")


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Say how to install a module that the imports inside do not find."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs the {extra} extra: pip install 'tokensampler[{extra}]' ({error})",
            name=error.name,
        ) from error


def call_processor(
    processor: Callable[[_Array, _Array], _Array], ids: _Array, scores: _Array
) -> _Array:
    """Call a user's logits processor. If one of transformers fails, say that it needs wrapping."""
    try:
        return processor(ids, scores)
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        if not type(processor).__module__.startswith("transformers."):
            raise
        raise TypeError(
            f"{type(processor).__name__} failed ({error}). It takes only torch ids [rows, length] "
            "and scores [rows, V]: tokensampler.hf.wrap(processor) gives it those"
        ) from error


def model_source(model: str) -> str:
    """The name or folder to load. Loaders take a mistyped path for a name, and blame its form."""
    source = os.path.expanduser(model)
    is_path = not source or source.startswith(("/", ".", "~")) or source.count("/") > 1
    if (is_path or os.path.exists(source)) and not os.path.isdir(source):
        raise FileNotFoundError(f"the model must be a name or a folder, but {model!r} is neither")
    return source
