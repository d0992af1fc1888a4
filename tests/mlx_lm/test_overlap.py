"""On a GPU, each loop builds a step while the last one runs, and gets the tokens of the CPU."""

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm.generate import BatchGenerator

import tokensampler as ts
from tests.emulator import metal_device
from tests.emulator.overlap import watched
from tests.grammar.texts import PERSON
from tests.mlx_lm.controls import LENGTH, OPENED, STAGES, WITHOUT_CONTROLS, on_the_cpu, request
from tests.mlx_lm.loops import streamed
from tests.mlx_lm.test_cli import run  # noqa: F401
from tests.mlx_lm.test_generate_flags import generate, schema_flag  # noqa: F401
from tests.support.tiny_models import EOS
from tokensampler.grammar import Grammar
from tokensampler.mlx_lm import batch_generate, bridge, generation_kwargs

pytestmark = pytest.mark.slow


def pair(sampler, grammar):
    return generation_kwargs(sampler, prompt=OPENED, grammar=grammar)


def steps(queue):
    return queue.passes - 3  # those whose waits are counted


def batch_of_all(lm):
    samplers, grammars = zip(*(request(name, lm[1]) for name in STAGES), strict=True)
    wanted = [on_the_cpu(lm[0], *each) for each in zip(samplers, grammars, strict=True)]
    options = {"max_tokens": LENGTH, "return_token_ids": True, "return_logprobs": True}
    options |= {"grammar": grammars, "prefill_batch_size": len(STAGES)}
    with metal_device(), watched(lm[0]) as queue:
        result = batch_generate(*lm, [OPENED] * len(STAGES), samplers, **options)
    assert result.token_ids == wanted
    return queue


@pytest.mark.parametrize("name", STAGES)
def test_on_a_gpu_a_pair_stays_one_token_behind(lm, name):
    asked = request(name, lm[1])
    with metal_device(), watched(lm[0]) as queue:
        got = streamed(lm, OPENED, LENGTH, **pair(*asked))
    assert got == on_the_cpu(lm[0], *asked)
    assert queue.stalls() == []
    assert len(queue.waits()) <= steps(queue)  # as many as mlx-lm's own


def test_on_a_gpu_a_batch_stays_one_token_behind(lm):
    queue = batch_of_all(lm)
    # When a row leaves, mlx-lm's cache waits to learn how much padding it can drop.
    waits = [wait for wait in queue.waits() if not wait.where.startswith("filter")]
    assert not any(wait.stalls for wait in waits)
    assert len(waits) <= steps(queue) + 1  # the step after rows have joined has one more


def test_on_a_gpu_a_planted_readback_is_seen(lm, monkeypatch):
    def reading(lanes, draw=bridge.draw_together):
        tokens = draw(lanes)
        tokens.tolist()
        return tokens

    monkeypatch.setattr(bridge, "draw_together", reading)
    assert len(batch_of_all(lm).stalls()) >= LENGTH - 3
    kwargs = pair(*request("grammar", lm[1]))
    kwargs["logits_processors"].append(lambda _, scores: mx.eval(scores) or scores)
    with metal_device(), watched(lm[0]) as queue:
        streamed(lm, OPENED, LENGTH, **kwargs)
    assert len({wait.passes for wait in queue.stalls()}) == steps(queue)


def test_on_a_gpu_pairs_in_a_user_s_batch_stay_one_token_behind(lm):
    asked = [request(name, lm[1]) for name in ("Thinking", "BannedPhrases", "penalty")]
    pairs, got = [pair(*each) for each in asked], [[], [], []]
    with metal_device(), watched(lm[0]) as queue:
        generator = BatchGenerator(lm[0], max_tokens=LENGTH)
        generator.insert(
            [OPENED] * 3,
            samplers=[each["sampler"] for each in pairs],
            logits_processors=[each["logits_processors"] for each in pairs],
        )
        while responses := generator.next_generated():
            for response in responses:
                got[response.uid].append(response.token)
    assert got == [on_the_cpu(lm[0], *each) for each in asked]
    assert queue.stalls() == []


@pytest.mark.parametrize("name", STAGES)
def test_on_a_gpu_a_draft_adds_waits_only_for_controls(lm, draft, name):
    asked, drafted = request(name, lm[1]), 3
    with metal_device(), watched(lm[0], draft) as queue:
        options = {"draft_model": draft, "num_draft_tokens": drafted}
        got = streamed(lm, OPENED, LENGTH, **options, **pair(*asked))
    assert got == on_the_cpu(lm[0], *asked)
    # The first round is left out. In it, the sampler has yet to see that this loop drafts.
    waits = queue.waits(warm_up=drafted + 3)
    own = [wait for wait in waits if not wait.where.startswith("speculative_generate_step")]
    rounds = queue.passes // (drafted + 1)
    assert len(own) <= (0 if name in WITHOUT_CONTROLS else (2 * drafted + 1) * rounds)


@pytest.mark.parametrize("drafted", [None, 0, 1, 2, 3])
@pytest.mark.parametrize("good", [0, 3])
def test_on_a_gpu_an_error_comes_before_its_token_is_written(lm, drafted, good):
    sampler = ts.Sampler(banned_tokens=[ord("!")], seed=1)
    kwargs = pair(sampler, Grammar.choice(["abc"[:good] + "!"], lm[1]))
    if drafted is not None:
        kwargs |= {"draft_model": lm[0], "num_draft_tokens": drafted}
    written = []
    with metal_device(), pytest.raises(ts.InvalidScoresError, match="grammar"):
        for response in mlx_lm.stream_generate(*lm, OPENED, **kwargs):
            written.append(response.token)
    assert b"abc"[:good].startswith(bytes(written))
    assert drafted is not None or len(written) == good


def test_on_a_gpu_an_error_fails_only_its_prompt(lm):
    sampler = ts.Sampler(banned_tokens=[ord("!")], seed=1)
    grammars = [Grammar.choice([text], lm[1]) for text in ("ab!", "abcde", "abcdef!")]
    with metal_device(), pytest.raises(ts.InvalidScoresError, match="after 2 tokens") as caught:
        batch_generate(*lm, [OPENED] * 3, sampler, grammar=grammars, max_tokens=[9, 9, 7])
    assert caught.value.rows == (0, 2)
    assert caught.value.result.texts == ["ab", "abcde", "abcdef"]


def test_on_a_gpu_the_command_stays_one_token_behind(lm, generate, schema_flag, monkeypatch):  # noqa: F811
    flags = "hi", "--seed=1", schema_flag(PERSON), "--min-tokens=5", f"--end-tokens={EOS}"
    monkeypatch.setattr(mlx_lm, "load", lambda _: lm)
    wanted = generate(*flags, "--backend=cpu")[1]
    with metal_device(), watched(lm[0]) as queue:
        assert generate(*flags)[1] == wanted
    assert queue.stalls() == []
