"""The flags of `tokensampler generate` beyond the common cuts."""

import inspect
import io
import json
import re
import sys

import jsonschema
import pytest

import tokensampler as ts
from tests.grammar.texts import PERSON
from tests.mlx_lm.loops import expected, text_of
from tests.mlx_lm.test_cli import CHAT, assert_one_line, run  # noqa: F401
from tests.support.tiny_models import EOS, save_tiny_llama, tiny_llama, tiny_tokenizer
from tokensampler import backends
from tokensampler.terminal import escape_controls

LENGTH = 12


@pytest.fixture
def generate(run, model_folder):  # noqa: F811
    options = ["--model", model_folder, f"--max-tokens={LENGTH}"]
    return lambda *flags: run("generate", *options, *flags)


@pytest.fixture
def text(lm):
    def text(sampler, prompt=CHAT, length=LENGTH):
        tokens = expected(lm[0], sampler, prompt, length, seed=3)
        return escape_controls(text_of(lm[1], tokens)) + "\n"

    return text


@pytest.fixture
def schema_flag(tmp_path):
    def write(schema, encoding="utf-8"):
        (tmp_path / "schema.json").write_bytes(json.dumps(schema, indent=2).encode(encoding))
        return f"--json-schema={tmp_path / 'schema.json'}"

    return write


def test_every_keyword_has_a_flag(run):  # noqa: F811
    keywords = set(inspect.signature(ts.Sampler).parameters) - {"stages", "thinking"}
    keywords |= {"thinking_budget", "thinking_message"}
    flags = set(re.findall(r"--[a-z-]+", run("generate", "--help")[1]))
    assert {f"--{name.replace('_', '-')}" for name in keywords} <= flags


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        (["--allowed-tokens=97, 98 99"], {"allowed_tokens": [97, 98, 99]}),
        (
            ["--allowed-tokens=[97,98]", "--banned-sequences=[[97,97],[98,98,98]]"],
            {"allowed_tokens": [97, 98], "banned_sequences": [[97, 97], [98, 98, 98]]},
        ),
        (
            ['--logit-bias={"256": 99}', "--min-tokens=4"],
            {"logit_bias": {EOS: 99}, "min_tokens": 4, "end_tokens": [EOS]},
        ),
        (
            ["--presence-penalty=-5", "--no-penalize-prompt"],
            {"presence_penalty": -5, "penalize_prompt": False},
        ),
        (
            ["--order=mlx-lm", "--top-p=0.5", "--vocab-size=128", "--backend=reference"],
            {"order": "mlx-lm", "top_p": 0.5, "vocab_size": 128},
        ),
    ],
)
def test_each_kind_of_flag(generate, text, flags, keywords):
    wanted = text(ts.Sampler(temperature=0.7, **keywords))
    assert generate("hello", "--seed=3", *flags)[:2] == (0, wanted)


@pytest.mark.parametrize(
    "flags",
    [
        "--banned-tokens=a",
        "--banned-tokens=-1",
        "--banned-sequences=[[]]",
        "--logit-bias={97:1}",
        "--backend=abacus",
        "--thinking-budget=-1",
        "--thinking-message=\udce9",
        "--banned-phrase=",
        "--repetition-limit=1",
        "--repetition-longest=0",
        "--dry-base=0.5",
        '--dry-sequence-breakers=[""]',
        "--system=\udce9",
        "--order=vllm --defaults=model",
        "--json-schema=nowhere.json",
    ],
)
def test_a_bad_flag_is_named_before_the_model_is_loaded(generate, tmp_path, flags):
    assert_one_line(generate("hello", "--model", tmp_path, *flags.split()), flags.split("=")[0])


def test_a_back_end_that_the_machine_lacks_is_one_line(generate, monkeypatch):
    monkeypatch.setattr(backends.CUDA, "available", lambda: False)
    assert_one_line(generate("hello", "--backend=cuda"), "--backend", "NVIDIA")


def test_flags_for_dry_and_the_controls(generate, text, lm):
    few = ts.AllowedTokens([*b"aAb", EOS])
    common = [
        "hello",
        "--seed=3",
        f"--allowed-tokens=97,65,98,{EOS}",
        f'--logit-bias={{"{EOS}":-99}}',
    ]
    base = [ts.LogitBias({EOS: -99}), few, ts.Temperature(0.7)]
    dry = ["--dry-multiplier=9", "--dry-allowed-length=1", '--dry-sequence-breakers=["b"]']
    for flags, stage in [
        (dry, ts.DRY(9, allowed_length=1, breakers=[98])),
        (["--banned-phrase=aa", "--banned-phrase=BB"], ts.BannedPhrases(["aa", "BB"], lm[1])),
        (
            ["--repetition-limit=2", "--repetition-longest=3"],
            ts.RepetitionLimit(2, [EOS], longest=3),
        ),
    ]:
        wanted = text(ts.Sampler(stages=[stage, *base]))
        assert generate(*common, *flags)[:2] == (0, wanted)
        assert wanted != text(ts.Sampler(stages=base))


def test_the_printed_seed_repeats_the_run(generate):
    _, out, err = generate("hello", f"--banned-tokens={EOS}")
    seed = re.fullmatch(rf"seed (\d+), {LENGTH} tokens, [\d.]+ tokens a second\n", err)[1]
    assert generate("hello", f"--banned-tokens={EOS}", "--seed", seed)[1] == out


def test_a_system_message_and_a_prompt_from_standard_input(generate, text, monkeypatch):
    wanted = text(ts.Sampler(temperature=0.7), b"system: Be brief.\nuser: a\nb\nassistant:")
    for argument, piped in ([], "a\nb\n"), (["-"], "\ufeffa\r\nb\r\n"), (["a\nb"], "unread"):
        monkeypatch.setattr(sys, "stdin", io.StringIO(piped))
        assert generate(*argument, "--seed=3", "--system=Be brief.")[:2] == (0, wanted)
    for argument, piped in ([], ""), (["-"], ""), (["-"], "\ufeff\r\n"), (["-"], None):
        monkeypatch.setattr(sys, "stdin", None if piped is None else io.StringIO(piped))
        assert_one_line(generate(*argument), "give a prompt")


def test_what_a_model_lacks_is_named(generate, tmp_path):
    folder = save_tiny_llama(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    for flag, lack in [
        ("--system=x", "chat template"),
        ("--thinking-budget=3", "that thinks"),
        ("--defaults=model", "no generation_config.json"),
    ]:
        assert_one_line(generate("hello", "--model", folder, flag), flag.split("=")[0], lack)


def test_defaults_from_the_model(run, text, tmp_path):  # noqa: F811
    def generate(config, *flags):
        (tmp_path / "generation_config.json").write_text(json.dumps(config), encoding="utf-8")
        return run("generate", "hello", "--model", folder, "--defaults=model", "--seed=3", *flags)

    folder = save_tiny_llama(tmp_path)
    config = {"do_sample": True, "temperature": 2, "top_k": 9, "max_new_tokens": LENGTH}
    assert generate(config)[1] == text(ts.Sampler(temperature=2, top_k=9))
    flagged = text(ts.Sampler(temperature=0.7, top_k=9), length=7)
    assert generate(config, "--temp=0.7", "--max-tokens=7")[1] == flagged
    assert generate({}, f"--max-tokens={LENGTH}")[1] == text(ts.Sampler(temperature=0))
    assert generate({}, f"--max-tokens={LENGTH}", "--top-k=9")[1] == text(ts.Sampler(top_k=9))
    _, out, err = generate({"top_k": 9, "max_new_tokens": LENGTH})
    assert (out, "top_k would do nothing" in err) == (text(ts.Sampler(temperature=0)), True)
    assert generate(config | {"max_new_tokens": 7.0}, "--temp=0.7")[1] == flagged
    assert generate(config | {"eos_token_id": [float(EOS)]})[1] == generate(config)[1]
    assert_one_line(generate({"eos_token_id": [str(EOS)]}), "eos_token_id must hold integer")
    assert_one_line(run("generate", "hello", "--model", folder), "eos_token_id must hold integer")
    assert_one_line(generate({"num_beams": 4}), "--defaults model", "num_beams=4")


def test_json_under_a_schema(generate, schema_flag):
    flags = ["hello", "--seed=1", "--max-tokens=99"]
    status, out, _ = generate(*flags, schema_flag(PERSON))
    jsonschema.validate(json.loads(out), PERSON)
    assert status == 0
    for encoding in "utf-8-sig", "utf-16":
        assert generate(*flags, schema_flag(PERSON, encoding))[1] == out
    explained = generate(*flags, schema_flag(PERSON), "--explain")[1]
    assert explained.endswith(out)
    assert explained.count("\npicked") == len(out.encode())  # the end token, for the line's end

    status, _, err = generate("hello", schema_flag(PERSON))
    assert (status, "cut short" in err) == (1, True)
    assert_one_line(generate("hello", schema_flag({"type": "text"})), "--json-schema", "text")
    assert_one_line(generate("hello", schema_flag(PERSON), "--banned-tokens=123"), "grammar")


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_escaped_json_is_still_the_same_json(generate, schema_flag, monkeypatch, encoding):
    value = "é😀\x85\u202e"
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding))
    generate("hello", schema_flag({"const": value}), "--max-tokens=99")
    out = sys.stdout.buffer.getvalue().decode()
    assert json.loads(out) == value
    assert "\x85" not in out
    assert ("é" in out) == (encoding == "utf-8")


def test_a_thinking_budget_and_then_json(generate, schema_flag, tmp_path):
    folder, tokenizer = save_tiny_llama(tmp_path, tiny_llama(vocab_size=259)), tiny_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(folder)
    flags = [
        "hello",
        "--model",
        folder,
        "--temp=0",
        '--logit-bias={"257": 20}',
        "--thinking-budget=3",
        "--presence-penalty=40",
    ]
    status, out, err = generate(*flags, schema_flag({"const": 7}))
    assert (status, out) == (0, "7\n")
    assert re.match("<think>.+</think>seed", err, re.DOTALL)
    err = generate(*flags, "--thinking-message= So.", schema_flag({"const": 7}))[2]
    assert re.match(r"<think>.+ So\.</think>seed", err, re.DOTALL)
