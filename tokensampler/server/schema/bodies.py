"""The bodies of the two kinds of request, from bytes to checked fields."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, TypeVar

from pydantic import Field

from tokensampler.server.schema import sillytavern
from tokensampler.server.schema.fields import Id, SamplingFields, Text, field, flag
from tokensampler.server.schema.parsing import parse_json
from tokensampler.settings.dialects import SERVER

MOST_STOPS, MOST_STOP_CHARACTERS = 512, 16_384
MOST_N, MOST_CHOICES = 128, 2048  # for one prompt, and for all of a request's
MOST_PROMPT = 1 << 23  # characters or ids; a tokenizer takes many times their size in memory
MOST_ALTERNATIVES = 20
MOST_DRAFT_TOKENS = 256
_TOKEN_LIMIT = "a whole number, 1 or more, or -1 for no limit"

Json: TypeAlias = dict[str, Any]
Objects: TypeAlias = Annotated[list[Json], Field(fail_fast=True)]
PromptIds: TypeAlias = Annotated[list[Id], Field(min_length=1, fail_fast=True)]
_IMAGE_TYPES = ("image_url", "input_image", "image")
_B = TypeVar("_B", bound="Body")
_Several = Field(min_length=1, max_length=MOST_CHOICES)


def _length(value: object) -> int:
    """The characters of a JSON value's strings, and 1 for each other value."""
    if isinstance(value, dict):
        return 1 + sum(map(len, value)) + sum(map(_length, value.values()))
    if isinstance(value, list):
        return 1 + sum(map(_length, value))
    return len(value) if isinstance(value, str) else 1


def _alternatives(lowest: int) -> Any:
    allowed = f"a whole number from 0 to {MOST_ALTERNATIVES}"
    return field(allowed, ge=lowest, le=MOST_ALTERNATIVES)


class Body(SamplingFields):
    """What chats and completions have in common."""

    SPELLINGS: ClassVar[dict[str, str]] = SamplingFields.SPELLINGS | {
        "n_predict": "max_tokens",
        "n_cmpl": "n",
        "speculative.n_max": "num_draft_tokens",
        "guided_json": "json_schema",
    }
    UNSUPPORTED: ClassVar[dict[str, tuple[object, ...]]] = SamplingFields.UNSUPPORTED | {
        "suffix": ("",),
        "prompt_embeds": (),
        "prompt_logprobs": (),
        "logprob_token_ids": ([],),
        "truncate_prompt_tokens": (),
        "grammar": ("",),
        "grammar_lazy": (False,),
        "grammar_triggers": ([],),
        "guided_grammar": ("",),
        "guided_whitespace_pattern": (),
        "structural_tag": (),
        "function_call": ("none", "auto"),
        "lora": ([],),
        "n_indent": (0,),
        "t_max_predict_ms": (0, -1),
    }

    model: Text | None = field("a string")
    adapters: Text | None = field("a string")
    draft_model: Text | None = field("a string")
    num_draft_tokens: int | None = field(
        f"a whole number from 0 to {MOST_DRAFT_TOKENS}", ge=0, le=MOST_DRAFT_TOKENS
    )

    n: int | None = field(f"a whole number from 1 to {MOST_N}", ge=1, le=MOST_N)
    best_of: int | None = field("1, or equal to n", ge=1)
    max_tokens: int | None = field(_TOKEN_LIMIT, ge=-1)
    max_completion_tokens: int | None = field(_TOKEN_LIMIT, ge=-1)
    stop: Text | Annotated[list[Text], Field(max_length=MOST_STOPS)] | None = field(
        f"a string, or a list of at most {MOST_STOPS} strings"
    )
    include_stop_str_in_output: bool | None = flag()
    skip_special_tokens: bool | None = flag()
    echo: bool | None = flag()
    stream: bool | None = flag()
    stream_options: Json | None = field("an object")
    chat_template_kwargs: Json | None = field("an object")

    logprobs: bool | Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)] | None = field(
        f"true or false, or a whole number from 0 to {MOST_ALTERNATIVES}"
    )
    top_logprobs: int | None = _alternatives(-1)
    n_probs: int | None = _alternatives(0)
    logprobs_mode: Literal["model", "sampled", "raw_logprobs", "processed_logprobs"] | None = field(
        '"model" or "sampled"'
    )
    post_sampling_probs: bool | None = flag()

    response_format: Json | None = field("an object with a type")
    json_schema: Json | Text | None = field("a JSON schema")
    guided_regex: Text | None = field("a string")
    guided_choice: list[Text] | None = field("a list of strings", fail_fast=True)
    structured_outputs: Json | None = field("an object")
    max_digits: int | None = field("a whole number from 1 to 15", ge=1, le=15)

    _without_draft = False

    @classmethod
    def parse(cls: type[_B], data: bytes) -> _B:
        names = {*cls.model_fields, *cls.SPELLINGS, *cls.UNSUPPORTED, *SERVER.names}
        return cls.read(parse_json(data, names | sillytavern.MARKS))

    @classmethod
    def read(cls: type[_B], body: Mapping[str, object]) -> _B:
        fields = super().read(body)
        fields._without_draft = body.get("draft_model", "") is None
        return fields

    @property
    def without_draft(self) -> bool:
        """As in mlx-lm, a draft_model of null turns off the server's. The text is the same."""
        return self._without_draft

    def check(self) -> None:
        super().check()
        for name in "max_tokens", "max_completion_tokens":
            if getattr(self, name) == 0:
                raise self.error(name, "must be 1 or more, or -1 for no limit, but is 0")
        if self.best_of not in (None, 1, self.n):
            raise self.error("best_of", "is not supported by this server unless it equals n")
        if sum(map(len, self.stops)) > MOST_STOP_CHARACTERS:
            raise self.error("stop", f"must hold at most {MOST_STOP_CHARACTERS:,} characters")
        if self.post_sampling_probs and self.logprobs_mode in ("model", "raw_logprobs"):
            raise self.error("post_sampling_probs", "and logprobs_mode contradict each other")

    @property
    def stops(self) -> list[str]:
        given = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return [stop for stop in given if stop]

    @property
    def alternatives(self) -> int | None:
        """How many to report beside each token's log-probability, or None to report nothing."""
        count = 0 if isinstance(self.logprobs, bool) else self.logprobs or 0
        count = max(count, self.top_logprobs or 0, self.n_probs or 0)
        is_asked = self.logprobs is not None and self.logprobs is not False  # 0 asks for them
        return count if count or is_asked else None

    @property
    def reports_sampled(self) -> bool:
        sampled = self.logprobs_mode in ("sampled", "processed_logprobs")
        return sampled or bool(self.post_sampling_probs)


class CompletionBody(Body):
    prompt: (
        Text | PromptIds | Annotated[list[Text], _Several] | Annotated[list[PromptIds], _Several]
    ) = Field(description=f"a string or a list of token ids, or up to {MOST_CHOICES:,} of either")
    tool_choice: Literal["none", "auto"] | None = field("left out of a completion")

    def check(self) -> None:
        if self.echo and self.alternatives is not None:
            raise self.error("echo", "is not supported with logprobs, as prompts are not scored")
        super().check()
        if len(self.prompts) * (self.n or 1) > MOST_CHOICES:
            raise self.error("n", f"times the number of prompts must be at most {MOST_CHOICES:,}")
        if sum(map(len, self.prompts)) > MOST_PROMPT:
            raise self.error("prompt", f"must hold at most {MOST_PROMPT:,} characters or ids")

    @property
    def prompts(self) -> list[str | list[int]]:
        prompt: Any = self.prompt
        return [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt


class ChatBody(Body):
    messages: Objects = Field(description="a list of objects, each with a role and content")
    role_mapping: Json | None = field("an object")
    tools: Objects | None = field("a list of objects")
    tool_choice: Literal["none", "auto", "required"] | Json | None = field(
        '"none", "auto", "required" or an object that names a function'
    )
    parallel_tool_calls: bool | None = flag()
    reasoning_effort: object = field('"none", or an effort for the chat template')
    enable_thinking: object = flag()

    def check(self) -> None:
        super().check()
        if self.echo:
            raise self.error("echo", "is not supported in a chat")
        given = [self.messages, self.tools, self.role_mapping, self.chat_template_kwargs]
        if _length(given) - sum(_length(url) for _, url in self.images()) > MOST_PROMPT:
            problem = f"and tools must hold at most {MOST_PROMPT:,} characters besides images"
            raise self.error("messages", problem)

    @property
    def thinks(self) -> bool | None:
        """Whether the model is to think, if a field says so and chat_template_kwargs does not."""
        if "enable_thinking" in (self.chat_template_kwargs or {}):
            return None
        if isinstance(self.enable_thinking, bool):
            return self.enable_thinking
        return self.reasoning_effort != "none" if isinstance(self.reasoning_effort, str) else None

    def functions(self) -> dict[str, Json]:
        """The functions among the tools, by name."""
        offered = [tool.get("function") for tool in self.tools or ()]
        return {
            f["name"]: f for f in offered if isinstance(f, dict) and isinstance(f.get("name"), str)
        }

    def images(self) -> list[tuple[Json, object]]:
        """Each part of the messages that mlx-lm takes for an image, with its URL."""
        found = []
        for message in self.messages:
            content = message.get("content")
            for part in content if isinstance(content, list) else ():
                if isinstance(part, dict) and part.get("type") in _IMAGE_TYPES:
                    url = part.get("image_url", part.get("image"))
                    found.append((part, url.get("url") if isinstance(url, dict) else url))
        return found

    def linked_images(self) -> list[tuple[Json, str]]:
        """Those that are yet to be fetched."""
        urls = ((part, url) for part, url in self.images() if isinstance(url, str))
        return [(part, url) for part, url in urls if url.startswith(("http://", "https://"))]
