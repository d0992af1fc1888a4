import itertools
import pickle

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import tokensampler as ts
from benchmarks.real_rows import SMOLLM
from tests.controls.vocabularies import END, allowed, encoded, thinker, with_tokens
from tests.support.tiny_models import EOS
from tokensampler import hf
from tokensampler.controls.combined import Controls

LETTERS = "abAsS éÉßẞσςΣ日旦😀K\u212a"
THINKER = thinker()


def cut_at_random(generator):
    """A tokenizer whose tokens start and end anywhere in a letter, and their bytes."""
    data = "".join(generator.choice(list(LETTERS), 300)).encode()
    cuts = zip(generator.integers(len(data), size=150), generator.integers(2, 7, 150), strict=True)
    pieces = sorted({*(data[at : at + n] for at, n in cuts), *(bytes([b]) for b in data)})
    letters = THINKER.convert_ids_to_tokens(list(range(256)))
    vocabulary = {"".join(letters[b] for b in piece): i for i, piece in enumerate(pieces)}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core), pieces


@pytest.mark.parametrize("ignore_case", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_it_masks_exactly_the_tokens_that_complete_a_phrase(seed, ignore_case):
    generator = np.random.default_rng(seed)
    tokenizer, pieces = cut_at_random(generator)
    phrases = ["".join(generator.choice(list(LETTERS), n)) for n in [1, *[2] * 25, *[3] * 40]]
    fold = str.casefold if ignore_case else str
    folded = set(map(fold, phrases))

    def holds_one(data):
        text = fold(data.decode(errors="replace"))
        return any(phrase in text for phrase in folded)

    stage = ts.BannedPhrases(phrases, tokenizer, ignore_case=ignore_case)
    controls, written, masks = Controls([stage], None, []), [], set()
    for _ in range(150):
        text = b"".join(written)[-24:]
        free = [token for token, piece in enumerate(pieces) if not holds_one(text + piece)]
        assert allowed(controls, len(pieces)) == free
        masks.add(tuple(free))
        whole = [
            t for t in free if "\ufffd" not in (text + pieces[t]).decode(errors="replace")[-4:-1]
        ]
        token = int(generator.choice(whole if whole and generator.random() < 0.9 else free))
        controls.append([token])
        written.append(pieces[token])
        if generator.random() < 0.1:
            controls.rewind(1)
            written.pop()
    assert len(masks) > 10


def banned(phrases, text, prompt="", tokenizer=THINKER, size=300):
    controls = Controls([ts.BannedPhrases(phrases, tokenizer)], None, encoded(tokenizer, prompt))
    controls.append(encoded(tokenizer, text))
    return sorted(set(range(size)) - set(allowed(controls, size)))


def test_only_generated_text_counts():
    assert banned(["cat"], "a ca") == list(b"Tt")
    assert banned(["cat"], "a", prompt="c") == []


def test_a_phrase_that_was_appended_bans_nothing_more():
    assert banned(["ab", "abc"], "ab") == list(b"Cc")


def test_special_tokens_and_markers_are_no_text_unless_they_are_named():
    assert banned(["end", "think", "tool"], "") == []
    assert banned(["cat"], "c<end>a") == list(b"Tt")
    assert banned(["</think>", "<END>"], "") == [EOS, END]


def test_a_marker_s_word_is_free_in_the_marker():
    tokenizer = with_tokens("thought", special=["<|channel>", "<channel|>"])
    assert banned(["thought"], "", tokenizer=tokenizer) == [257]
    assert banned(["thought"], "<|channel>", tokenizer=tokenizer) == []


def test_a_row_may_be_shorter_than_the_tokenizer_and_the_list_empty():
    assert banned(["1", "z"], "", size=50) == [ord("1")]
    assert banned([], "a") == []


def test_it_is_a_value():
    stage = ts.BannedPhrases(iter(["b", "a", "b"]), THINKER, ignore_case=False)
    assert repr(stage) == "BannedPhrases(['a', 'b'], ignore_case=False)"
    assert len({stage, pickle.loads(pickle.dumps(stage))}) == 1
    assert b"transformers" not in pickle.dumps(stage)
    assert stage != ts.BannedPhrases(["a", "b"], with_tokens(), ignore_case=False)
    assert ts.BannedPhrases.from_data(stage.as_data(), THINKER) == stage
    assert "and 92 more" in repr(ts.BannedPhrases(map(str, range(100)), THINKER))


@pytest.mark.parametrize(
    ("phrases", "message"),
    [
        ("cat", "list of texts"),
        (None, "list of texts"),
        ([[1, 2]], "list of texts"),
        ([""], "1 to 256 characters"),
        (["a" * 257], "one has 257"),
        (["\ud83d"], "surrogate"),
        (["\ufffd"], "FFFD"),
        (itertools.repeat("a"), "at most 10,000"),
    ],
)
def test_bad_phrases_are_refused_even_without_a_tokenizer(phrases, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ts.BannedPhrases.from_data({"phrases": phrases}, None)


@pytest.mark.model
def test_a_real_model_cannot_spell_its_way_round_a_phrase():
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM).float()
    prompt = "A story about a dragon.\nThe dragon woke. The dragon ate. The dragon flew. The"
    inputs = tokenizer([prompt] * 8, return_tensors="pt")

    def stories_with_a_dragon(stage):
        sampler = ts.Sampler(stages=[stage, ts.Temperature(0.7)], seed=0)
        output = hf.generate(model, sampler, **inputs, max_new_tokens=16)
        texts = tokenizer.batch_decode(output[:, inputs.input_ids.shape[1] :])
        return sum("dragon" in text.lower() for text in texts)

    assert stories_with_a_dragon(ts.BannedSequences.from_phrases(["dragon"], tokenizer)) > 0
    assert stories_with_a_dragon(ts.BannedPhrases(["dragon"], tokenizer)) == 0
