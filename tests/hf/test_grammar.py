"""grammar= on hf.generate."""

import json

import pytest

import tokensampler as ts
from tests.hf.models import abc_model, tiny_model, with_fixed_scores
from tests.support.tiny_models import EOS, tiny_tokenizer

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("llguidance")

from tokensampler import hf  # noqa: E402
from tokensampler.grammar import Grammar  # noqa: E402

STEPS = 40
SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": ["ab", "ba"]}, "b": {"type": "boolean"}},
    "required": ["a", "b"],
    "additionalProperties": False,
}
PROMPT = '{"a": "ab", "b": true}'


def alone(model, sampler, prompt, grammar, steps=STEPS, **keys):
    """The oracle: one Generation, with no cache, no padding and no generate()."""
    generation = sampler.start(list(prompt.encode()), grammar=grammar, **keys)
    while generation.position < steps and not generation.finished:
        with torch.no_grad():
            generation.step(
                model(torch.tensor([generation.prompt + generation.tokens])).logits[0, -1]
            )
    return generation.tokens


def run(model, sampler, inputs, steps=STEPS, **kwargs):
    options = {"max_new_tokens": steps, "return_details": True, **kwargs}
    output, details = hf.generate(model, sampler, inputs, **options)
    rows = output[:, inputs["input_ids"].shape[1] :].tolist()
    return rows, [each.finished for each in details]


@pytest.mark.parametrize("eos", [None, EOS])
def test_each_prompt_has_its_own_grammar_or_none(model, tokenizer, encode, eos):
    sampler = ts.Sampler(temperature=1.2, top_p=0.95, presence_penalty=0.5, banned_tokens=[0])
    grammars = [Grammar.json_schema(SCHEMA, tokenizer), None, Grammar.regex("[ab]{3}", tokenizer)]
    prompts, seeds = ["a", "The longest prompt", "bcd"], [1, 2, 3]
    rows, finished = run(
        model, sampler, encode(*prompts), seeds=seeds, grammar=grammars, eos_token_id=eos
    )
    for row, prompt, grammar, seed in zip(rows, prompts, grammars, seeds, strict=True):
        expected = alone(model, sampler, prompt, grammar, seed=seed)
        assert row == expected + [EOS] * (STEPS - len(expected))
    assert finished == [True, False, True]
    assert json.loads(tokenizer.decode(rows[0], skip_special_tokens=True)).keys() == {"a", "b"}


def test_a_grammars_end_token_ends_only_its_own_row(tokenizer, encode):
    grammar = Grammar.regex("c", tokenizer, end_tokens=ord("a"))
    rows, finished = run(
        abc_model(),
        ts.Sampler(temperature=0),
        encode("x", "y"),
        4,
        grammar=[grammar, None],
        eos_token_id=EOS,
    )
    assert rows == [[*b"ca", EOS, EOS], [*b"aaaa"]] and finished == [True, False]


@pytest.mark.parametrize("kind", ["assistant", "twin", "lookup", "another tokenizer"])
@pytest.mark.parametrize("steps", [9, STEPS])
def test_drafts_change_no_token(model, tokenizer, encode, kind, steps):
    other = tiny_tokenizer()
    other.add_tokens(["abc"])
    drafts = {
        "assistant": lambda: {"assistant_model": tiny_model(1)},
        "twin": lambda: {"assistant_model": tiny_model(0)},
        "lookup": lambda: {"prompt_lookup_num_tokens": 4},
        "another tokenizer": lambda: {
            "assistant_model": tiny_model(1, len(other)),
            "assistant_tokenizer": other,
            "tokenizer": tokenizer,
        },
    }[kind]()
    sampler, grammar = ts.Sampler(seed=4), Grammar.json_schema(SCHEMA, tokenizer)
    rows, finished = run(model, sampler, encode(PROMPT), steps, grammar=grammar, **drafts)
    assert rows == [alone(model, sampler, PROMPT, grammar, steps)]
    assert finished == [steps == STEPS]


def test_copies_hooks_scores_and_resuming(model, tokenizer, encode):
    no_repeats = hf.wrap(transformers.NoRepeatNGramLogitsProcessor(1))
    sampler, grammar = ts.Sampler(stages=[no_repeats], seed=5), Grammar.regex("[a-h]{5}", tokenizer)
    options = {"grammar": grammar, "return_dict_in_generate": True, "output_scores": True}
    output = hf.generate(
        model, sampler, encode("a"), num_return_sequences=2, max_new_tokens=9, **options
    )
    rows = output.sequences[:, 1:].tolist()
    assert rows == [alone(model, sampler, "a", grammar, stream=n) for n in range(2)]
    assert output.scores[0][0].isfinite().nonzero()[:, 0].tolist() == [*b"bcdefgh"]
    resumed = run(model, sampler, encode("a"), grammar=grammar, stream=1, generated=rows[1][:2])
    assert resumed == (rows[1:], [True])


def test_a_pipeline_hands_the_grammars_out_in_order(model, tokenizer):
    pipe = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")
    texts = ["one", "two", "three"]
    grammars = [Grammar.choice([text], tokenizer) for text in texts]
    options = {"batch_size": 2, "max_new_tokens": 9, "return_full_text": False}
    outputs = hf.generate(pipe, ts.Sampler(), ["a", "b", "c"], grammar=grammars, **options)
    assert [output["generated_text"] for (output,) in outputs] == texts


def test_a_text_that_another_end_token_cut_short_is_not_finished(model, tokenizer, encode):
    options = {"grammar": Grammar.choice(["a.b"], tokenizer), "eos_token_id": [EOS, ord(".")]}
    assert run(model, ts.Sampler(), encode("x"), **options) == ([[*b"a."]], [False])


@pytest.mark.parametrize(("pattern", "text"), [("a", b"a"), ("a+", b"aaa")])
def test_a_minimum_length_gives_way_to_a_finished_grammar(model, tokenizer, encode, pattern, text):
    options = {"grammar": Grammar.regex(pattern, tokenizer), "eos_token_id": EOS}
    sampler = ts.Sampler(logit_bias={EOS: 50})
    assert run(model, sampler, encode("x"), min_new_tokens=3, **options) == ([[*text, EOS]], [True])


@pytest.mark.parametrize("options", [{}, {"output_scores": True, "return_dict_in_generate": True}])
def test_nothing_left_to_draw_raises_with_the_cause(model, tokenizer, encode, options):
    sampler = ts.Sampler(banned_tokens=[ord("b")], on_invalid="ignore")
    grammars = [None, Grammar.choice(["ab"], tokenizer)]
    with pytest.raises(ts.InvalidScoresError, match=r"row 1 .*grammar") as caught:
        run(model, sampler, encode("x", "y"), grammar=grammars, **options)
    assert list(caught.value.rows) == [1]


def test_a_draft_that_leads_to_a_dead_end_does_no_harm(tokenizer, encode):
    assistant = with_fixed_scores(tiny_model(), {ord("c"): 3})
    sampler = ts.Sampler(temperature=0, banned_tokens=[ord("x")])
    options = {"grammar": Grammar.choice(["ab", "cx"], tokenizer), "assistant_model": assistant}
    assert run(abc_model(), sampler, encode("y"), **options) == ([[*b"ab", EOS]], [True])


def test_bad_grammars(model, tokenizer, encode):
    with pytest.raises(TypeError, match="grammar must be a Grammar"):
        run(model, ts.Sampler(), encode("a"), grammar=SCHEMA)
    with pytest.raises(ValueError, match="grammar must have one for each of the 2 prompts"):
        run(model, ts.Sampler(), encode("a", "b"), grammar=[Grammar.regex("a", tokenizer)])


def test_a_tool_call(model, tokenizer, encode):
    tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
    grammar = Grammar.tools(tools, tokenizer, required=True, parallel=False, format="mistral_args")
    (row,), finished = run(model, ts.Sampler(seed=1), encode("a"), 50, grammar=grammar)
    assert finished == [True]
    assert grammar.read(row).calls[0].arguments.keys() == {"a", "b"}
