"""Which part of a reply a text belongs to."""

from tests.controls.vocabularies import encoded, with_tokens
from tokensampler.controls.markers import markers_of
from tokensampler.controls.phases import Phases
from tokensampler.grammar import Grammar
from tokensampler.replies.parts import PartSorter

START = "<|channel|>analysis<|message|>"
END = "<|end|><|start|>assistant<|channel|>final<|message|>"
CALL = "<|end|><|start|>assistant<|channel|>commentary to=f<|message|>{}"
HARMONY = with_tokens(special=["<|start|>", "<|message|>", "<|end|>", "<|channel|>", "<|call|>"])


def test_a_call_of_gpt_oss_is_no_part_of_its_thought():
    sorter = PartSorter(Phases(markers_of(HARMONY)), START, END)
    texts = dict.fromkeys(["thinking", "marker", "answer"], "")
    for token in encoded(HARMONY, f"{START}hm{CALL}"):
        for part, text in sorter.add(token, HARMONY.decode([token])):
            texts[part] += text
    assert texts == {"thinking": "hm", "marker": START, "answer": CALL}
    assert sorter.thought_tokens == 2


def test_a_grammar_s_text_starts_only_in_the_final_channel():
    matcher = Grammar.regex("x", HARMONY, thinking=True).matcher()
    matcher.append(encoded(HARMONY, f"{START}hm{CALL}{END}x<end>"))
    assert matcher.finished
