from html.parser import HTMLParser

import numpy as np
import pytest

import tokensampler as ts
from tokensampler.terminal import escape_controls

FALLING = np.log(np.float32([0.4, 0.3, 0.2, 0.1]))
AWKWARD = ["\x1b[2J\x9b0m\x07", "</code><b>&amp;", "a\r\nb\u202e\ud800", " 字$"]


class Words:
    def __init__(self, words):
        self.words = words

    def decode(self, ids):
        return "".join(self.words[i] for i in ids)


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_the_terminal_view():
    sampler = ts.Sampler(top_k=3, top_p=0.4, banned_tokens=[0], seed=1)
    explanation = sampler.explain(FALLING, tokenizer=Words([" the", " a", "\n", "字"]))
    assert str(explanation).splitlines() == [
        "stage               tokens     mass    entropy",
        "scores                   4  100.00%  1.85 bits",
        "BannedTokens((0,))       3   60.00%  1.46 bits",
        "TopK(3)                  3   60.00%  1.46 bits",
        "TopP(0.4)                1   30.00%  0.00 bits",
        "",
        "   id          before           after",
        "    0  ' the'  40.00%  #####        0",
        ">   1  ' a'    30.00%  ####   100.00%  ############",
        "    2  '\\n'    20.00%  ##           0",
        "    3  '字'    10.00%  #            0",
        "",
        "picked 1 ' a' with probability 100.00%",
    ]


def test_token_text_is_escaped_in_a_terminal():
    text = str(ts.Sampler(seed=1).explain(FALLING, tokenizer=Words(AWKWARD)))
    assert all(line.isprintable() for line in text.split("\n"))
    assert all(repr(word) in text for word in AWKWARD)


def test_token_text_and_hook_names_are_escaped_in_a_notebook():
    def hook(tokens, scores):
        return scores

    hook.__name__ = "<i>"
    explanation = ts.Sampler(stages=[hook], seed=1).explain(FALLING, tokenizer=Words(AWKWARD))
    page = Page(explanation._repr_html_())
    assert page.tags == {"div", "table", "tr", "th", "td", "code", "p"}
    assert {"<i>", *map(repr, AWKWARD)} <= set(page.texts)


def test_running_text_keeps_all_that_is_harmless():
    harmless = "a\tb\n字 \\ 👩\u200d🔬 می\u200cروم"
    assert escape_controls(harmless) == harmless
    assert escape_controls("\x1b[2J\r\x9b\u202e\ud800") == r"\x1b[2J\r\x9b\u202e\ud800"


@pytest.mark.parametrize("last_stage", [ts.Temperature(2), ts.Mirostat(2), ts.AdaptiveP(0.2)])
def test_it_shows_the_draw_that_is_made(array, last_stage):
    scores = array(np.random.default_rng(0).normal(0, 1, (3, 2, 64)).astype(np.float32))
    sampler = ts.Sampler(stages=[ts.PresencePenalty(1), ts.XTC(0.5, 0.05), last_stage], seed=1)
    inputs = dict(
        position=7, tokens=[[1], [2], [3]], mask=np.int32([-4, -1]), state=np.full(3, 4.0)
    )
    draw, probs = sampler.draw(scores, **inputs), sampler.probs(scores, **inputs).reshape(6, 64)
    for row, token in enumerate(np.ravel(draw.token.tolist())):
        explanation = sampler.explain(scores, row=row, top=2, **inputs)
        assert explanation.token == token
        assert [(s.name, s.tokens) for s in explanation.stages[:2]] == [
            ("scores", 64),
            ("mask", 62),
        ]
        assert explanation.stages[-1].tokens == np.count_nonzero(probs[row])
        assert all(c.after == probs[row, c.token] for c in explanation.candidates)
        assert {token, probs[row].argmax()} <= {c.token for c in explanation.candidates}
        np.testing.assert_array_equal(explanation.state, draw.state)
    assert sampler.position == 0


def test_an_unseeded_explanation_flips_each_coin_once():
    np.random.seed(0)
    sampler = ts.Sampler(stages=[ts.XTC(0.5, 0.2), ts.Temperature(2)])
    left = {tuple(s.tokens for s in sampler.explain(FALLING).stages) for _ in range(20)}
    assert left == {(4, 4, 4), (4, 2, 2)}


def test_a_hook_is_called_once():
    calls = []

    def ban_next(tokens, scores):
        scores[len(calls)] = -np.inf
        calls.append(1)
        return scores

    explanation = ts.Sampler(stages=[ban_next, ts.TopK(2), ts.TopK(1)]).explain(FALLING)
    assert (len(calls), explanation.token, explanation.stages[1].name) == (1, 1, "ban_next")
    assert [stage.mass for stage in explanation.stages] == pytest.approx([1, 0.6, 0.5, 0.3])


@pytest.mark.parametrize(
    ("scores", "token", "left", "flag"),
    [
        ([1, np.nan, 30], 2, 2, "NAN"),
        ([1, np.inf, 3], 1, 1, "INFINITE"),
        ([-np.inf], 0, 0, "EMPTY"),
    ],
)
def test_an_invalid_row_is_shown_and_not_refused(scores, token, left, flag):
    explanation = ts.Sampler(seed=1, on_invalid="raise").explain(np.array(scores))
    assert (explanation.token, explanation.stages[-1].tokens) == (token, left)
    assert f"flagged {flag}" in str(explanation)


def test_ids_that_the_tokenizer_lacks_have_no_text():
    explanation = ts.Sampler(seed=1).explain(FALLING, tokenizer=Words(["a", "b"]))
    assert [c.text for c in explanation.candidates] == ["a", "b", None, None]


@pytest.mark.parametrize(
    "bad", [dict(row=None), dict(row=2), dict(row=-1), dict(top=0), dict(tokenizer="gpt2")], ids=str
)
def test_bad_arguments_are_refused_by_name(bad):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(bad))} must"):
        ts.Sampler(seed=1).explain(np.zeros((2, 4)), **{"row": 0, **bad})
