import dataclasses
import importlib
import pickle
import pkgutil

import numpy as np
import pytest
from mlx_lm import tool_parsers
from mlx_lm.tokenizer_utils import TokenizerWrapper

from tests.controls.vocabularies import END, START, Pieces, encoded, thinker, with_tokens
from tokensampler.controls.markers import Markers, markers_of
from tokensampler.controls.phases import Phases

THINKER = thinker()
HARMONY = ["<|start|>", "<|message|>", "<|end|>", "<|channel|>", "<|call|>"]


def after(reply, prompt="", tokenizer=THINKER, given=None):
    phases = Phases(markers_of(tokenizer, given), encoded(tokenizer, prompt))
    phases.append(encoded(tokenizer, reply))
    return phases


@pytest.mark.parametrize(
    "tokens",
    [
        ["<think>", "</think>"],
        ["<longcat_think>", "</longcat_think>"],
        ["<|think:start|>", "<|think:end|>"],
        ["<|channel>", "<channel|>"],
        ["<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"],
    ],
)
def test_a_plain_tokenizer_has_the_markers_that_mlx_lm_finds(tokens):
    tokenizer = with_tokens(special=tokens)
    wrapper = TokenizerWrapper(tokenizer)
    markers = markers_of(tokenizer)
    assert (markers.start, markers.end) == (wrapper.think_start_tokens, wrapper.think_end_tokens)
    assert markers_of(wrapper) == markers
    assert after("a", wrapper.think_start, tokenizer).phase == "thinking"
    assert after("a" + wrapper.think_end, wrapper.think_start, tokenizer).phase == "answer"


@pytest.mark.parametrize(
    "name", [each.name for each in pkgutil.iter_modules(tool_parsers.__path__)]
)
def test_the_calls_of_each_of_mlx_lm_s_parsers_are_found(name):
    parser, tokenizer = importlib.import_module(f"mlx_lm.tool_parsers.{name}"), with_tokens()
    tokenizer.chat_template = parser.tool_call_start
    markers = markers_of(tokenizer)
    assert bytes(markers.call_start).decode() == parser.tool_call_start
    assert bytes(markers.call_end).decode() == parser.tool_call_end


def test_gpt_oss_thinks_until_its_final_channel():
    tokenizer, prompt = with_tokens(special=HARMONY), "<|start|>assistant"
    thought = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
    final = "<|channel|>final<|message|>"
    assert after(thought, prompt, tokenizer).phase == "thinking"
    assert after(thought + final, prompt, tokenizer).phase == "answer"
    assert after(final, prompt, tokenizer).place.part == "answer"
    call = thought + "<|channel|>commentary to=f<|message|>{}<|call|><|start|>assistant"
    assert after("<|channel|>analysis<|message|>", prompt + call, tokenizer).phase == "thinking"


@pytest.mark.parametrize("are_texts", [True, False])
def test_gpt_oss_may_name_the_type_of_its_answer(are_texts):
    tokenizer = with_tokens(special=[*HARMONY, "<|constrain|>"])
    phases = Phases(dataclasses.replace(markers_of(tokenizer), are_texts=are_texts))
    header = "<|end|><|start|>assistant<|channel|>final <|constrain|>JSON"
    phases.append(encoded(tokenizer, f"<|channel|>analysis<|message|>hm{header}"))
    assert phases.phase == "thinking"
    phases.append(encoded(tokenizer, "<|message|>"))
    assert phases.phase == "answer"


@pytest.mark.parametrize(
    ("prompt", "phase"),
    [
        ("user: hi\nassistant:<think>", "thinking"),
        ("user: hi\nassistant: <think>\nLet me see", "thinking"),
        ("user: what is <think>?\nassistant:<think>", "thinking"),
        ("Q: 2 + 2 <think>", "thinking"),
        ("user: what is <think>?\nassistant:", "answer"),
        ("user: a\nassistant: <think>cut\nuser: b\nassistant:", "answer"),
        ("what is <think>?<end>model", "answer"),
        ("user: hi\nassistant:<think>\n</think>\n", "answer"),
        ("", "answer"),
    ],
)
def test_only_the_last_turn_of_a_prompt_opens_a_thought(prompt, phase):
    assert after("", prompt).phase == after("x", prompt).phase == phase


def test_a_reply_opens_a_thought_only_before_its_answer():
    assert after(" \n<think>a").phase == "thinking"
    assert after("a<think>b").phase == after("<think>a</think>b<think>").phase == "answer"
    assert after("a<think>b").thought == (0, 0)
    assert after("\n<think>a<think>", "abc").thought == (4, 7)
    assert after("b</think>cd", "a<think>a").thought == (1, 5)
    assert after("<think>a</think>\n<think>b</think>c").thought == (0, 7)


def test_texts_count_in_any_split_and_ids_only_as_they_are():
    tokenizer = Pieces(["<", "t", ">", "/", "a", ".", " <", ".</", ">\n", "\n"])
    texts, ids = ("<t>", "</t>"), ([0, 1, 2], [0, 3, 1, 2])
    assert after(" <t>\na", "a", tokenizer, texts).thought == (1, 5)
    assert after("a.</t>\na", "a <t>", tokenizer, texts).thought == (1, 8)
    assert after("t>a", "a<", tokenizer, texts).thought == (1, 5)
    assert after("<t>a", "a<", tokenizer, texts).thought == (2, 6)
    assert after("<t>a.</t>", "", tokenizer, ids).phase == "thinking"
    assert after("<t>a<</t>", "", tokenizer, ids).phase == "answer"


@pytest.mark.parametrize(
    ("reply", "is_open"),
    [
        ("<tool_call>", True),
        ('<tool_call>{"a": "b"}</tool_call>', False),
        ('<tool_call>\n{"a": "b</tool_call>', True),
        ('<tool_call>{"a": "\\"</tool_call>', True),
        ('<tool_call>{"a": "</tool_call>\\\\"}</tool_call>', False),
        ('<tool_call><value>5"</value></tool_call>', False),
        ("I could use <tool_call></think>", False),
        ("</think><tool_call>", True),
    ],
)
def test_a_call_is_open_until_its_end(reply, is_open):
    assert bool(after(reply, "<think>").place.call) == is_open


def test_a_character_is_open_until_its_last_byte():
    phases, missing = after(""), []
    for byte in "aé日😀".encode() + b"\xe6a\x80":
        phases.append([byte])
        missing.append(phases.place.missing)
    assert missing == [0, 1, 0, 2, 1, 0, 3, 2, 1, 0, 2, 0, 0]


@pytest.mark.parametrize("markers", [markers_of(THINKER), Markers((START, 32), (97, 97, END))])
def test_the_place_depends_only_on_the_ids(markers):
    generator, seen = np.random.default_rng(0), set()
    phases = Phases(markers, [97])
    for step in range(600):
        if generator.random() < 0.2:
            phases.rewind(int(generator.integers(len(phases.ids))))
        phases.append(generator.choice([32, 97, 0xC3, START, START, END, 259, 999], 2).tolist())
        original = phases
        phases = phases.copy() if step % 50 else pickle.loads(pickle.dumps(phases))
        original.rewind(2)
        fresh = Phases(markers, [97])
        fresh.append(phases.ids[1:])
        assert (phases.place, phases.thought) == (fresh.place, fresh.thought)
        seen.add(phases.phase)
    assert seen == {"thinking", "answer"}


@pytest.mark.parametrize(
    "given",
    ["ab", ("a",), ("a", "a"), ("", "b"), ([], [1]), ([-1], [1]), ("\ud800", "b"), (1.5, 2)],
)
def test_bad_markers_are_refused_by_name(given):
    with pytest.raises((TypeError, ValueError), match="markers"):
        markers_of(THINKER, given)
