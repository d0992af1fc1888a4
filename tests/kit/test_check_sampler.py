"""The kit passes sound samplers, and fails each broken one for the right reason."""

import math
import subprocess
import sys

import numpy as np
import pytest

import tokensampler as ts
from tests.kit import samplers
from tokensampler.testing import check_sampler, checks, counts

SMALL = 64


def failed(sampler, **options):
    return {check.name for check in check_sampler(sampler, **options).failures}


@pytest.mark.parametrize("framework", ["numpy", "torch", "mlx"])
def test_ours_passes(framework):
    pytest.importorskip(framework)
    report = check_sampler(ts.Sampler(seed=0), vocab_size=151_936, framework=framework)
    assert report.passed, report
    skipped = [check.name for check in report.checks if check.passed is None]
    assert skipped == (["bfloat16 frequencies"] if framework == "numpy" else [])


@pytest.mark.slow
def test_a_mask_that_stops_at_65536_is_caught():
    failures = failed(samplers.short_mask())
    assert {"all mass on id 65,537", "all mass on the last id", "rank 3"} <= failures
    assert "all mass on id 65,535" not in failures


@pytest.mark.slow
def test_a_16_bit_index_is_caught():
    failures = failed(samplers.sixteen_bit_index(), vocab_size=70_000)
    assert {"all mass on id 65,536", "mass shared across 65,536"} <= failures
    assert "all mass on id 65,535" not in failures


@pytest.mark.parametrize("broken", [samplers.float32_cdf, samplers.clamped_float32_cdf])
@pytest.mark.slow
def test_a_float32_cdf_is_caught(broken):
    assert "the tail's frequency" in failed(broken(), vocab_size=32_000)


@pytest.mark.slow
def test_a_float64_cdf_passes():
    assert not failed(samplers.inverse_cdf(), vocab_size=70_000)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.slow
def test_no_false_alarms(seed):
    assert not failed(samplers.inverse_cdf(seed=seed), vocab_size=16 + seed)


SOUND = samplers.inverse_cdf()
OURS = ts.Sampler(seed=0, on_invalid="ignore")


@pytest.mark.parametrize(
    ("broken", "check"),
    [
        (lambda s: s.argmax(-1), "float32 frequencies"),
        (ts.Sampler(temperature=0.7, seed=0), "float32 frequencies"),
        (ts.Sampler(top_p=0.99, seed=0), "the tail's frequency"),
        (lambda s: SOUND(s / 4 if s.dtype == np.float16 else s), "float16 frequencies"),
        (lambda s: SOUND(np.where(np.isneginf(s), -5, s)), "masked ids"),
        (lambda s: SOUND(s[..., :-1]), "all mass on the last id"),
        (lambda s: SOUND(s) + 1, "all mass on the last id"),
        (lambda s: SOUND(s[:, -1] if s.ndim == 3 else s), "rank 3"),
        (lambda s: SOUND(s)[..., None], "rank 2"),
        (lambda s: SOUND(s).astype(float), "rank 1"),
        (lambda s: None, "rank 1"),
        (lambda s: OURS(s - s.max(-1, keepdims=True)), "a row with NaN"),
        (lambda s: OURS(s - s.max(-1, keepdims=True)), "a row with +inf"),
        (lambda s: OURS(s + 0 * s.max(-1).min()), "a row with only -inf"),
    ],
)
def test_each_check_can_fail(broken, check):
    assert check in failed(broken, vocab_size=SMALL)


def test_a_sampler_for_one_shape_fails_only_the_ranks():
    def one_row(scores):
        scores *= 1  # writing to the scores is its own business
        return int(SOUND(scores.reshape(SMALL)))

    assert failed(one_row, vocab_size=SMALL) == {"rank 2", "rank 3"}


def test_the_report_is_a_table_of_plain_text():
    def broken(scores):
        raise RuntimeError("\x1b[2Jtwo\nlines")

    report = check_sampler(broken, vocab_size=SMALL)
    lines = str(report).splitlines()
    assert not report and len(lines) == len(report.checks) + 3
    assert lines[2].split("  ")[0] == "all mass on id 0"
    assert lines[2].endswith(r"FAIL    raised RuntimeError: \x1b[2Jtwo\nlines")
    assert lines[-1] == "FAILED 12 of 12 checks. False-alarm rate: at most 1e-06 a run."


def test_the_false_alarm_rate_covers_every_test_of_a_run(monkeypatch):
    tests = []
    monkeypatch.setattr(checks, "p_value", lambda *test: tests.append(test) or 1.0)
    pytest.importorskip("torch")
    report = check_sampler(lambda s: s[..., 0].long() * 0, vocab_size=100_000, framework="torch")
    assert 0 < len(tests) * counts.LEVEL <= report.false_alarm_rate


@pytest.mark.parametrize(("draws", "chance"), [(400, 0.5), (400, 0.01), (1000, 0.024)])
def test_a_test_rejects_no_more_often_than_its_level(draws, chance):
    rejected = [k for k in range(draws + 1) if counts.p_value(k, draws, chance) < counts.LEVEL]
    rate = sum(math.comb(draws, k) * chance**k * (1 - chance) ** (draws - k) for k in rejected)
    assert counts.LEVEL / 50 < rate <= counts.LEVEL


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sampler": 3}, "sampler must be a callable"),
        ({"vocab_size": 2**24}, "vocab_size must be a whole number from 16"),
        ({"vocab_size": 15}, "vocab_size must be a whole number from 16"),
        ({"vocab_size": [20]}, "vocab_size must be one number"),
        ({"framework": "jax"}, "framework must be one of 'numpy', 'torch', 'mlx'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check_sampler(**{"sampler": SOUND, **arguments})


def test_the_kit_imports_no_framework():
    code = "import sys, tokensampler.testing.models; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "mlx", "transformers"} & set(modules)
