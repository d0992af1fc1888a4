"""Real clients on loopback, against random models that call tools in each format."""

from typing import Literal

import instructor
import openai
import pydantic
import pytest

from tests.grammar.tools import tokenizer_for
from tests.server.models import _save
from tests.server.recording import HELLO
from tests.support.tiny_models import CONFIG, tiny_llama


class Trip(pydantic.BaseModel, extra="forbid"):
    city: str = pydantic.Field(max_length=4)
    days: int | None = pydantic.Field(ge=1, le=14)
    by: list[Literal["rail", "sea"]] = pydantic.Field(max_length=2)


@pytest.fixture(scope="module", params=["json_tools", "qwen3_coder", "gemma4"])
def request_fields(request, tmp_path_factory):
    """The model leans to opening a call, and makes only one."""
    tokenizer, folder = tokenizer_for(request.param), tmp_path_factory.mktemp("caller") / "model"
    config = {**CONFIG, "vocab_size": len(tokenizer)}
    (start,) = tokenizer.encode("<|tool_call>" if request.param == "gemma4" else "<tool_call>")
    return {
        "model": _save(folder, tiny_llama(vocab_size=len(tokenizer)), config, tokenizer),
        "messages": HELLO,
        "logit_bias": {str(start): 100},
        "parallel_tool_calls": False,
        "temperature": 1,
        "seed": 1,
    }


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_openai_parses_a_strict_call_whole_and_streamed(client, request_fields, choice):
    fields = {"tools": [openai.pydantic_function_tool(Trip)], "tool_choice": choice}
    chats = client.openai.chat.completions
    whole = chats.parse(**fields, **request_fields).choices[0]
    with chats.stream(**fields, **request_fields) as stream:
        streamed = stream.get_final_completion().choices[0]
    ((first,), (second,)) = (each.message.tool_calls for each in (whole, streamed))
    assert isinstance(first.function.parsed_arguments, Trip)
    assert first.function.parsed_arguments == second.function.parsed_arguments
    assert whole.finish_reason == streamed.finish_reason == "tool_calls"


def test_instructor_gets_its_model_at_the_first_try(client, request_fields):
    chats = instructor.from_openai(client.openai).chat.completions
    assert isinstance(chats.create(response_model=Trip, max_retries=0, **request_fields), Trip)


@pytest.mark.parametrize("off", [{"reasoning_effort": "none"}, {"enable_thinking": False}])
def test_thinking_is_counted_and_can_be_turned_off_without_the_template(client, off):
    fields = {"model": "@agent", "temperature": 1, "seed": 1, "n": 2}
    answer = client.chat(**fields)
    count = answer.usage.completion_tokens_details.reasoning_tokens
    assert count == sum(len(choice.message.reasoning) for choice in answer.choices) > 0
    assert client.chat(**fields, **off).usage.completion_tokens_details.reasoning_tokens == 0
