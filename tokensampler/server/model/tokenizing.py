"""Makes a side task's tokenizing end with its request, and moves that of long texts to a process.

A tokenizer takes about 250 bytes for each token, keeps the GIL while it hands them over, and leaves
much of that memory with its process. mlx-lm and the library's stages call it in several ways, which
all lead to one private method of transformers. Other threads get that method as it was.
"""

import functools
import pickle
import threading
from collections.abc import Callable
from typing import cast

from transformers import BatchEncoding, PreTrainedTokenizerFast

from tokensampler.server.side import SideTask, end_if_stopped
from tokensampler.server.worker import in_process

LONG_TEXT = 1 << 20  # characters

_METHOD = "_encode_plus"
_encode_here = cast(Callable[..., BatchEncoding], getattr(PreTrainedTokenizerFast, _METHOD, None))
_pickled = functools.lru_cache(maxsize=1)(pickle.dumps)


def install() -> None:
    """With a transformers that lacks the method, a long text only keeps the others waiting."""
    if hasattr(PreTrainedTokenizerFast, _METHOD):
        setattr(PreTrainedTokenizerFast, _METHOD, _encode)


def _encode(
    tokenizer: PreTrainedTokenizerFast, text: object, *pair: object, **options: object
) -> object:
    end_if_stopped()
    # A process could not import the class of a tokenizer that came with a model.
    is_stock = type(tokenizer).__module__.startswith("transformers.")
    is_long = isinstance(text, str) and len(text) >= LONG_TEXT
    if is_long and is_stock and isinstance(threading.current_thread(), SideTask):
        ids = in_process(functools.partial(_ids, _pickled(tokenizer), text, *pair, **options))
        return BatchEncoding({"input_ids": ids})
    return _encode_here(tokenizer, text, *pair, **options)


def _ids(tokenizer: bytes, *texts: object, **options: object) -> object:
    return _encode_here(pickle.loads(tokenizer), *texts, **options)["input_ids"]
