"""Which model a request names, which it may name, and the one that is loaded."""

import argparse
import contextlib
import functools
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import mlx.core as mx
from mlx_lm.tokenizer_utils import TokenizerWrapper
from mlx_lm.utils import DEFAULT_ALLOW_PATTERNS, hf_repo_to_path, load_config

from tokensampler.controls.spelling import spelling_of
from tokensampler.extras import model_source
from tokensampler.server.errors import ApiError
from tokensampler.server.model import stock
from tokensampler.server.schema.bodies import Body
from tokensampler.server.side import Turns
from tokensampler.server.worker import in_process
from tokensampler.settings import eos_tokens
from tokensampler.settings.config import read_config, server_defaults

DEFAULT = "default_model"  # in a request, the model or the draft model of the command's flags
# The flags that give a request's defaults, with their fields.
DEFAULT_FLAGS = {
    "temp": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "max_tokens": "max_tokens",
}
_WEIGHTS = "model*.safetensors"
_MODEL_FILES = {"config.json", "model.safetensors.index.json", "tokenizer_config.json"}
_downloads = Turns(4)
_idle_stream = mx.new_stream(mx.cpu)  # or MLX would make one for each side task, and keep it

log = logging.getLogger(__name__)


class ModelKey(NamedTuple):
    model: str
    adapter: str | None
    draft: str | None


def not_found(message: str) -> ApiError:
    return ApiError(404, message, param="model", code="model_not_found")


def own_key(flags: argparse.Namespace) -> ModelKey:
    """The model of the command's flags."""
    adapter = flags.adapter_path and os.path.expanduser(flags.adapter_path)
    draft = flags.draft_model and model_source(flags.draft_model)
    return ModelKey(model_source(flags.model), adapter, draft)


def key_for(body: Body, flags: argparse.Namespace) -> ModelKey:
    """What to load for a request."""
    name = DEFAULT if body.model is None else body.model
    draft = flags.draft_model if body.draft_model in (None, DEFAULT) else body.draft_model
    if flags.only_model:
        if name != DEFAULT and not _same(name, flags.model):
            raise not_found(f"this server has only the model {served_name(flags)!r}")
        if body.adapters and not _same(body.adapters, flags.adapter_path):
            raise body.error("adapters", "cannot be chosen: the server runs with --only-model")
        if draft != flags.draft_model and not _same(draft, flags.draft_model):
            raise body.error("draft_model", "cannot be chosen: the server runs with --only-model")
        return own_key(flags)

    adapter = body.adapters or (flags.adapter_path if name == DEFAULT else None)
    if body.adapters and not os.path.isdir(os.path.expanduser(body.adapters)):
        raise body.error("adapters", f"must be a folder, but {body.adapters!r:.200} is none")
    if name == DEFAULT or _same(name, flags.model):
        name = flags.model
    if name is None:
        raise not_found("the server was started without --model, so a request must name one")
    try:
        source = model_source(name)
    except (OSError, ValueError) as error:
        raise not_found(f"{error!s:.300}") from None
    with body.blaming("draft_model", (OSError, ValueError)):
        draft = None if body.without_draft or draft is None else model_source(draft)
    return ModelKey(source, adapter and os.path.expanduser(adapter), draft)


def _same(name: str, own: str | None) -> bool:
    """It looks at no file that `name` names, so an answer tells nothing about those."""
    return own is not None and name in (own, _listed_name(own))


def _listed_name(model: str) -> str:
    path = os.path.expanduser(model)
    return os.path.realpath(path) if os.path.exists(path) else model


def served_name(flags: argparse.Namespace) -> str:
    return _listed_name(flags.model)


def listed_names(flags: argparse.Namespace) -> list[str]:
    """The models in the Hugging Face cache that mlx-lm can probably load, and the one served."""
    names = []
    if not flags.only_model and os.path.isdir(cache := huggingface_hub.constants.HF_HUB_CACHE):
        for repo in huggingface_hub.scan_cache_dir(cache).repos:
            files = repo.refs["main"].files if "main" in repo.refs else ()
            if repo.repo_type == "model" and {f.file_path.name for f in files} >= _MODEL_FILES:
                names.append(repo.repo_id)
    if flags.model and served_name(flags) not in names:
        names.append(served_name(flags))
    return names


def is_offered(name: str | None, own: str | None, flags: argparse.Namespace) -> bool:
    """Whether a model or a draft model is the flags' own for that place, or is listed."""
    return name in (None, DEFAULT, own) or name in listed_names(flags)


def locate(key: ModelKey) -> bool:
    """Make sure that the key's files are on this machine, and say if its model takes images."""
    if key.adapter is not None:
        Path(key.adapter, "adapter_config.json").stat()
        _check_weights(Path(key.adapter), "adapters.safetensors")
    if key.draft is not None:
        stock.check_model_type(load_config(_folder(key.draft)))
    stock.check_model_type(config := load_config(_folder(key.model)))
    return stock.takes_images(config)


def _folder(model: str) -> Path:
    """A folder with the model's weights. A name that the cache lacks is downloaded."""
    if (folder := _local_folder(model)) is None:
        if huggingface_hub.constants.HF_HUB_OFFLINE:
            raise FileNotFoundError("it is not in the cache, and HF_HUB_OFFLINE is set")
        download = functools.partial(
            huggingface_hub.snapshot_download, model, allow_patterns=DEFAULT_ALLOW_PATTERNS
        )
        with _downloads.taken():
            folder = str(in_process(download))
    _check_weights(Path(folder), _WEIGHTS)
    return Path(folder)


def _local_folder(model: str) -> str | None:
    """The folder that is named, or the one in the cache if it has weights."""
    if os.path.isdir(model):
        return model
    with contextlib.suppress(OSError):
        if any((cached := Path(hf_repo_to_path(model))).glob(_WEIGHTS)):
            return str(cached)
    return None


def _check_weights(folder: Path, pattern: str) -> None:
    """MLX reads only a file's header at first, and checks the size against it."""
    if not (files := list(folder.glob(pattern))):
        raise FileNotFoundError(f"it has no {pattern}")
    for file in files:
        try:
            mx.load(file, stream=_idle_stream)
        except RuntimeError as error:
            raise ValueError(f"{file.name} is damaged: {error}") from None


@contextlib.contextmanager
def loading(key: ModelKey, body: Body) -> Iterator[None]:
    """Report a failure inside as a fault of the request: loaders raise all kinds of exception."""
    try:
        yield
    except Exception as error:
        reason = f"{type(error).__name__}: {error!s:.1000}"
        if body.adapters:
            raise body.error("adapters", f"or the model do not load ({reason})") from None
        raise not_found(f"cannot load the model {key.model!r:.200} ({reason})") from None


def flag_defaults(flags: argparse.Namespace, saved: dict[str, Any]) -> Body:
    """What a request leaves out comes from a flag that was given, then `saved`, then mlx-lm."""
    values = {field: getattr(flags, flag) for flag, field in DEFAULT_FLAGS.items()}
    given = {DEFAULT_FLAGS[flag] for flag in flags.given}
    return Body.read(values | {name: value for name, value in saved.items() if name not in given})


class Loaded:
    """The model that mlx-lm's provider holds now, with the defaults for its requests."""

    def __init__(
        self,
        provider: stock.Provider,
        key: ModelKey,
        flags: argparse.Namespace,
        *,
        may_ask_hub: bool = False,
    ) -> None:
        model, adapter, draft = key
        if not may_ask_hub:  # as mlx-lm does for a name, while every request waits
            model, draft = _local_folder(model) or model, draft and (_local_folder(draft) or draft)
        provider.load(model, adapter, draft)
        self.provider, self.key, self.flags = provider, key, flags
        self.tokenizer: TokenizerWrapper = provider.tokenizer
        self.takes_images = provider.processor is not None
        self.batches: bool = provider.is_batchable and flags.kv_bits is None
        self.uses_config: bool = flags.defaults == "model"
        eos_tokens(self.tokenizer)  # a bad one fails the load, and not each request
        # The first call turns off any padding or truncation that the tokenizer was saved with,
        # which it cannot do while another thread uses it.
        self.tokenizer.encode("")
        spelling_of(self.tokenizer)  # now, or each of the first requests would work it out
        self.defaults = flag_defaults(flags, _saved_fields(key.model) if self.uses_config else {})


def _saved_fields(model: str) -> dict[str, Any]:
    file = Path(_local_folder(model) or hf_repo_to_path(model), "generation_config.json")
    if not file.exists():
        log.warning("%s has no generation_config.json to take defaults from", model)
        return {}
    try:
        fields = server_defaults(read_config(file))
        Body.read(fields)
    except (TypeError, ValueError) as error:
        raise ValueError(f"--defaults model cannot follow {file}: {error}") from error
    log.info("Defaults from %s: %s", file, fields)
    return fields
