"""The types of the public signatures. Importing them imports no framework."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import mlx.core as mx
    import torch

__all__ = [
    "Array",
    "ArrayT",
    "Constraint",
    "Hook",
    "Ids",
    "Key",
    "Mask",
    "Matcher",
    "Setting",
    "Tokenizer",
]


class Array(Protocol):
    """A NumPy, torch or MLX array."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> object: ...

    def tolist(self) -> object: ...


ArrayT = TypeVar("ArrayT", NDArray[Any], "torch.Tensor", "mx.array")
"""The kind of array that the scores are, in which results come back."""

Ids: TypeAlias = Sequence[int] | Sequence[Sequence[int] | Array] | Array
"""The token ids of one sequence, or of one for each row."""

Key: TypeAlias = int | Sequence["Key"] | Array
"""A seed, stream or position, or one for each row."""

Mask: TypeAlias = Array
"""An int32 bitmask [..., ceil(V / 32)]: bit i % 32 of word i // 32 allows token i."""

Setting: TypeAlias = float | Sequence["Setting"] | Array | None
"""A number, or one for each row. None turns a stage off for that row."""

Hook: TypeAlias = Callable[[Any, Any], Array]
"""(tokens, scores) -> scores. A hook may be written for the arrays of any one framework."""


class Tokenizer(Protocol):
    """What is asked of a transformers or an mlx-lm tokenizer."""

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]: ...

    def decode(self, ids: list[int], /) -> str: ...


class Matcher(Protocol):
    """Where one request stands in a grammar."""

    @property
    def finished(self) -> bool:
        """Whether the text is complete and its end token is written."""

    def mask(self) -> NDArray[np.int32] | None:
        """A bitmask of the tokens that may come next, or None for all. ValueError at a dead end."""

    def append(self, ids: list[int], /) -> None:
        """Move on, or raise ValueError and stay if the grammar does not allow these."""

    def rewind(self, count: int, /) -> None: ...

    def copy(self) -> "Matcher": ...


class Constraint(Protocol):
    """What `Sampler.start` takes as `grammar`, such as a `tokensampler.grammar.Grammar`."""

    def matcher(self, prompt: list[int], /) -> Matcher: ...
