"""With every control on, the server writes the text that a Generation does."""

import mlx.core as mx
import mlx_lm
import pytest

import tokensampler as ts
from tests.server.models import CALL
from tests.support.tiny_models import EOS

CHAT = [{"role": "user", "content": "what is <think>?"}]
FIELDS = {
    "model": "@agent",
    "temperature": 1,
    "max_tokens": 40,
    "banned_tokens": [EOS, CALL],
    "thinking_budget": 5,
    "reasoning_budget_message": "yy",
    "banned_strings": ["XYX", "bc"],
    "repetition_detection": {"min_count": 3, "max_pattern_size": 4},
}


@pytest.mark.parametrize("loop", [{}, {"draft_model": "@agent"}], ids=["batch", "draft"])
def test_one_text_for_a_seed(client, folders, loop):
    model, tokenizer = mlx_lm.load(folders["agent"])
    stages = [
        ts.Thinking(tokenizer, budget=5, message="yy"),
        ts.BannedPhrases(["XYX", "bc"], tokenizer),
        ts.RepetitionLimit(3, [EOS], longest=4),
        ts.BannedTokens([EOS, CALL]),
    ]
    prompt, looped = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True), set()
    for choice in client.chat(CHAT, seed=3, n=16, **FIELDS, **loop).choices:
        generation, token = ts.Sampler(stages=stages).start(prompt, seed=3, stream=choice.index), 0
        while generation.position < 40 and token != EOS:
            token = generation.step(model(mx.array([prompt + generation.tokens]))[0, -1]).item()
        text = f"<think>{choice.message.reasoning}</think>{choice.message.content}"
        assert text == tokenizer.decode(generation.tokens, skip_special_tokens=True)
        looped.update(generation.looped)
    assert looped == {"thinking", "answer"}
