"""The tokenizers that turn a request's texts, such as DRY's breakers, into ids."""

from collections.abc import Collection

from tokensampler.vllm.interface import VllmConfig, cached_tokenizer_from_config


class ByteTokenizer:
    """Stands in where vLLM admits a request, since it shows a processor no model there.

    It has every id, and spends one on each byte, so it lets no phrase by that is too long.
    """

    eos_token_ids: Collection[int] = ((1 << 24) - 1,)

    def __len__(self) -> int:
        return 256

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(text.encode())

    def decode(self, token_ids: list[int], /) -> str:
        return bytes(token_ids).decode(errors="replace")


class ModelTokenizer:
    """The model's own, with the end tokens of its generation config too."""

    def __init__(self, config: VllmConfig) -> None:
        model = config.model_config
        self._inner = cached_tokenizer_from_config(model)
        self._size: int = model.get_vocab_size() if self._inner is None else len(self._inner)
        listed = model.try_get_generation_config().get("eos_token_id")
        ends = listed if isinstance(listed, list) else [listed]
        own = getattr(self._inner, "eos_token_id", None)
        self.eos_token_ids: Collection[int] = sorted({t for t in (own, *ends) if t is not None})

    def __len__(self) -> int:
        return self._size

    def __getattr__(self, name: str) -> object:
        """Pass all else on, since the controls read the vocabulary and the chat template."""
        return getattr(self._inner, name)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        self._require()
        return list(self._inner.encode(text, add_special_tokens=add_special_tokens))

    def decode(self, token_ids: list[int], /) -> str:
        self._require()
        return str(self._inner.decode(token_ids))

    def _require(self) -> None:
        if self._inner is None:
            raise ValueError("its settings need a tokenizer, but vLLM has skip_tokenizer_init")
